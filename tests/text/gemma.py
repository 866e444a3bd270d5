"""A small tokenizer of Gemma's kind, since the real one is gated."""

import json

import tokenizers
from tokenizers import AddedToken, models, trainers
from transformers import GemmaTokenizer

from ragen_jax.text.tokenizer import END_IDS_KEY, Tokenizer

# As Gemma 2's, it refuses a system message, trims the rest and calls the assistant `model`.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('There is no system role.') }}{% endif %}"
    "<start_of_turn>{{ {'assistant': 'model'}.get(m.role, m.role) }}\n"
    "{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
RUNS = [blank * count for blank in "\n\t▁" for count in range(1 + (blank == "▁"), 32)]
TAGS = ["<table>", "</table>", "<b>", "[multimodal]"]


def gemma_like(corpus, size=2500, unused=100):
    """It has no token for "🙂" or \\x04, and its last special token is beyond the model's table."""
    learner = tokenizers.Tokenizer(models.BPE())
    marked = [text.translate({32: "▁", ord("🙂"): None, 4: None}) for text in corpus]
    learner.train_from_iterator(marked, trainers.BpeTrainer(vocab_size=size, show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    return in_gemmas_format(learnt["vocab"], list(map(tuple, learnt["merges"])), unused)


def in_gemmas_format(learnt, merges, unused):
    added = [*RUNS, *TAGS, *(f"<unused{n}>" for n in range(unused))]
    turns = ["<start_of_turn>", "<end_of_turn>"]
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *turns, *added]
    pieces += [*(f"<0x{byte:02X}>" for byte in range(256)), *learnt]
    vocab = {piece: id_ for id_, piece in enumerate(dict.fromkeys(pieces))}
    # transformers adds the normalizer, the pre-tokenizer, the decoder and the model's options.
    backend = GemmaTokenizer(vocab, merges).backend_tokenizer
    backend.add_tokens([AddedToken(token, normalized=False) for token in added])
    backend.add_special_tokens([*turns, "<image_soft_token>"])
    named = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
    ends = [vocab["<eos>"], vocab["<end_of_turn>"]]
    return Tokenizer(backend, named | {"chat_template": TEMPLATE, END_IDS_KEY: ends})
