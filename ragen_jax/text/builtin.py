"""The built-in model's tokenizer: a byte-level BPE whose tokens can be whole phrases."""

import re
from collections.abc import Iterable

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from ragen_jax.errors import InputError
from ragen_jax.names import CALL, END_CALL
from ragen_jax.text.conversation import ChatEncoder
from ragen_jax.text.messages import unpack
from ragen_jax.text.parse import ANSWER, END_THINK, STOP, THINK
from ragen_jax.text.split import PHRASE_PATTERN
from ragen_jax.text.tokenizer import OWN_TEMPLATE, Tokenizer

END = "<|end|>"
SPECIAL_TOKENS = ("<|system|>", "<|user|>", "<|assistant|>", END)
TAGS = (THINK, END_THINK, ANSWER, STOP)
_WORDS = r"[\p{L}_]+|\p{N}+|[^\p{L}\p{N}_]+"
CHAT_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def train_tokenizer(
    texts: Iterable[str], vocab_size: int, more_tags: tuple[str, ...] = (), phrases: bool = True
) -> Tokenizer:
    """A tokenizer of at most `vocab_size` ids. The same texts always give the same one.

    Without `phrases` a token is at most a word, so that a model can copy it to another place.
    """
    tags = TAGS + more_tags
    if vocab_size < (smallest := 256 + len(SPECIAL_TOKENS) + len(tags)):
        raise InputError(
            f"A vocabulary of {vocab_size} cannot hold every byte, role and tag. "
            f"Use at least {smallest}."
        )
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(
                tokenizers.Regex(PHRASE_PATTERN if phrases else _WORDS), "isolated"
            ),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - len(tags),
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    # These get tokens of their own, so a merge learnt on them would be wasted.
    reserved = re.compile("|".join(map(re.escape, SPECIAL_TOKENS + tags)))
    backend.train_from_iterator([part for text in texts for part in reserved.split(text)], trainer)
    backend.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in tags])
    return Tokenizer(backend, {"chat_template": CHAT_TEMPLATE, "eos_token": END, "pad_token": END})


def train_chat_tokenizer(
    turns: Iterable[str], replies: Iterable[str], size: int, more_tags: tuple[str, ...] = ()
) -> Tokenizer:
    """For messages of any role. `turns` are as `messages.pack` gives them."""

    def trained(texts: Iterable[str]) -> Tokenizer:
        tokenizer = train_tokenizer(texts, size, (CALL, END_CALL, *more_tags), phrases=False)
        tokenizer.settings["bos_token"] = SPECIAL_TOKENS[0]
        return tokenizer.with_template(OWN_TEMPLATE)

    render = ChatEncoder(trained([]), thinks=False).render
    return trained([*(render(*said) for said in map(unpack, turns) if said[0]), *replies])
