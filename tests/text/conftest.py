"""Small tokenizers of every supported family, trained on the spot."""

import functools
import inspect
import random

import jax
import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from ragen_jax.envs.config import EpisodeConfig
from ragen_jax.envs.device_vector import DeviceVectorEnv
from ragen_jax.envs.spec import EnvSpec
from ragen_jax.text.builtin import train_tokenizer
from ragen_jax.text.codec import Codec, build_codec
from ragen_jax.text.span import resize, stack_rows
from ragen_jax.text.tokenizer import Tokenizer, byte_symbols
from tests.envs.helpers import TAGS
from tests.text.gemma import gemma_like

ALPHABET = "√é²٣\u00a0\u2028中🙂ſ"
FRAGMENTS = [
    *ALPHABET,
    *"aabstdSTM0123'''#_OXP.,;|()-<>\t\r\n\n\n     \x00\x04\x0b\x1c\x7f",
    *("'s", "'re", "'LL", "'ve", "'l", "the", " box", "Player", " at ", "####", "___", "2024"),
    *("aaaa", "  ", "\n\n", " || ", "<think>", "</think>", "</answer>", "<|im_end|>", "<|end|>"),
]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Every batch is padded to one shape, so that each tokenizer compiles once.
ROWS, CAPACITY = 512, 320


def _random_texts(seed, count=ROWS):
    rng = random.Random(seed)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randint(0, 60))) for _ in range(count)]


def _pre_tokenizer(family):
    """The patterns are transformers' own, so a wrong one of ours is not recognised."""
    of_llama3 = inspect.signature(TikTokenConverter).parameters["pattern"].default
    by_pattern = {"qwen": PRETOKENIZE_REGEX, "llama3": of_llama3}
    steps = []
    if family == "digits":
        steps = [pre_tokenizers.Digits(individual_digits=True)]
    elif family in by_pattern:
        steps = [pre_tokenizers.Split(tokenizers.Regex(by_pattern[family]), "isolated")]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=family not in by_pattern)
    return pre_tokenizers.Sequence([*steps, last]) if steps else last


def _finish(backend, family):
    """Gives a bare BPE model the rest of its family's tokenizer.json."""
    backend.pre_tokenizer, backend.decoder = _pre_tokenizer(family), decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", "<s>", "</s>"])
    if family == "qwen":
        backend.normalizer = normalizers.NFC()
        backend.add_tokens(["<think>", "</think>"])
    if family == "llama3":
        backend.model.ignore_merges = True
        bos = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    return Tokenizer(backend, {"chat_template": CHATML, "bos_token": "<s>", "eos_token": "</s>"})


@functools.cache
def _small_tokenizer(family):
    corpus = _random_texts(seed=0)
    if family == "phrase":
        return train_tokenizer(corpus, 1500)
    if family == "gemma":
        return gemma_like(corpus)
    # Trained without any split, so that a merge waits at every boundary that the device misses.
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if family == "digits":  # like SmolLM2, it lacks a byte
        corpus = [text.replace("\x04", "") for text in corpus]
        alphabet.remove(byte_symbols()[4])
    trainer = trainers.BpeTrainer(vocab_size=2500, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(corpus, trainer)
    return _finish(backend, family)


def _rows(span):
    data, lengths = np.asarray(span.data), np.asarray(span.length)
    assert not data[np.arange(span.capacity) >= lengths[:, None]].any()
    return [row[:length].tolist() for row, length in zip(data, lengths, strict=True)]


@functools.cache
def _codec(tokenizer):
    return build_codec(tokenizer, instructions=["Play."], alphabet=ALPHABET, enable_think=True)


def _device_ids(tokenizer, texts):
    padded = [text.encode() for text in texts] + [b""] * (ROWS - len(texts))
    text = stack_rows(padded, np.uint8)
    text = resize(text, max(CAPACITY, text.capacity))
    return _rows(jax.jit(Codec.encode)(_codec(tokenizer), text))[: len(texts)]


@pytest.fixture(params=["gpt2", "digits", "qwen", "llama3", "phrase", "gemma"])
def tokenizer(request):
    return _small_tokenizer(request.param)


@pytest.fixture(scope="session")
def environment_texts():
    """Messages of every tag, with and without a reward and a warning."""
    specs = tuple(EnvSpec(tag, env, groups=8) for tag, env in TAGS.items())
    envs = DeviceVectorEnv(specs, group_size=2, config=EpisodeConfig(), split="train")
    assert set(envs.alphabet) <= set(ALPHABET)
    row = np.arange(envs.rows, dtype=np.int32)

    def messages(key):
        episodes = envs.reset(key)[0]._replace(
            num_turns=row % 2, last_invalid=row % 4 == 1, last_reward=row / 10 - 3
        )
        return envs.observe(episodes)

    return [bytes(message).decode() for message in _rows(jax.jit(messages)(jax.random.key(0)))]


def _as_fixture(name, value):
    return pytest.fixture(name=name, scope="session")(lambda: value)


small_tokenizer = _as_fixture("small_tokenizer", _small_tokenizer)
finish_tokenizer = _as_fixture("finish_tokenizer", _finish)
random_texts = _as_fixture("random_texts", _random_texts)
codec_of = _as_fixture("codec_of", _codec)
device_ids = _as_fixture("device_ids", _device_ids)
rows = _as_fixture("rows", _rows)
