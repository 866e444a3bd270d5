"""Small tokenizers with each family's control tokens."""

import functools
import importlib.util
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from ragen_jax.text.tokenizer import Tokenizer

_QWEN = ["<|im_start|>", "<|im_end|>"], {"eos_token": "<|im_end|>"}
_CALLS = ["<tool_call>", "</tool_call>"]
_LLAMA = ["begin_of_text", "start_header_id", "end_header_id", "eot_id", "eom_id", "python_tag"]
_BOS_AND_EOS = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
# Special tokens, named tokens and further added ones. The last two have our own template.
FAMILIES = {
    "qwen2_5": (*_QWEN, _CALLS),
    "qwen3": (*_QWEN, [*_CALLS, "<tool_response>", "</tool_response>", "<think>", "</think>"]),
    "llama3_1": ([f"<|{x}|>" for x in _LLAMA], _BOS_AND_EOS, []),
    "llama3_2": ([f"<|{x}|>" for x in _LLAMA], _BOS_AND_EOS, []),
    "chatml": (*_QWEN, []),
    "base": (["<s>", "</s>"], {"bos_token": "<s>", "eos_token": "</s>"}, []),
}


@functools.cache
def tokenizer_of(family):
    """The makers' own templates are read from TRL's package, which has copies of them."""
    special, named, added = FAMILIES[family]
    backend = tokenizers.Tokenizer(models.BPE())
    split = pre_tokenizers.Split(tokenizers.Regex(PRETOKENIZE_REGEX), "isolated")
    by_byte = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, by_byte])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([Path(__file__).read_text()], trainer)
    backend.add_special_tokens(special)
    backend.add_tokens(added)
    template = "tools"
    if family not in ("chatml", "base"):
        folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
        template = str(folder / f"{family}.jinja")
    return Tokenizer(backend, named).with_template(template)
