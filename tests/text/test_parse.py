import functools
import random
import re

import jax
import numpy as np
import pytest

from ragen_jax.text.parse import match, opening_tag, parse_reply, split_actions
from ragen_jax.text.span import stack_rows

PATTERNS = {
    True: rb"<think>(.*?)</think>\s*<answer>(.*?)</answer>",
    False: rb"()<answer>(.*?)</answer>",
}
FRAGMENTS = [
    *("</think>", "<answer>", "</answer>", "</think><answer>", "</think> \n<answer>", "<think>"),
    *("</", "think>", "answer>", "<", ">", " ", "\n", "\t", "\x0b", "\x1c", "Up", "√", "||"),
]


def texts(strings):
    return stack_rows([string.encode() for string in strings], np.uint8)


def rows(text):
    data, lengths = np.asarray(text.data), np.asarray(text.length)
    assert not data[~np.asarray(text.mask)].any()
    data = data.reshape(-1, text.capacity)
    return [bytes(row[:length]) for row, length in zip(data, lengths.ravel(), strict=True)]


def random_strings(fragments, count, longest):
    rng = random.Random(0)
    return ["".join(rng.choices(fragments, k=rng.randint(0, longest))) for _ in range(count)]


@pytest.mark.parametrize("enable_think", [True, False])
def test_parser_equals_the_regular_expression(enable_think):
    replies = random_strings(FRAGMENTS, 3000, 14)
    # The longest rows fill the capacity, so their last tag touches the end of the array.
    replies += ["x" * 200 + end for end in ("</think><answer></answer>", " " * 17 + "</think>")]
    parsed = jax.jit(jax.vmap(lambda text: parse_reply(text, enable_think)))(texts(replies))
    tagged = [(opening_tag(enable_think) + reply).encode() for reply in replies]
    expected = [re.match(PATTERNS[enable_think], reply, re.DOTALL) for reply in tagged]
    assert 200 < sum(map(bool, expected)) < 2800
    assert parsed.well_formed.tolist() == [bool(found) for found in expected]
    assert parsed.think_length.tolist() == [len(found[1]) if found else 0 for found in expected]
    assert rows(parsed.answer) == [found[2] if found else b"" for found in expected]


@pytest.mark.parametrize("separator", ["||", ",", None])
def test_actions_equal_python_split(separator):
    answers = random_strings(["Up", "a b", "|", "||", ",", " ", "\n", "√"], 1000, 12)
    split = functools.partial(split_actions, separator=separator, limit=3, capacity=6)
    expected = []
    for answer in map(str.encode, answers):
        pieces = answer.split(separator.encode()) if separator else [answer]
        kept = [*filter(None, map(bytes.strip, pieces)), b"", b"", b""][:3]
        expected += [piece if len(piece) <= 6 else piece[:5] + b"\xff" for piece in kept]
    assert rows(jax.jit(jax.vmap(split))(texts(answers))) == expected


def test_an_overlong_action_is_not_its_own_prefix():
    def first_action(answer):
        actions = split_actions(answer, "||", limit=1, capacity=5)
        return jax.vmap(lambda action: match(action, ["Right"]))(actions)[0]

    assert jax.jit(jax.vmap(first_action))(texts(["Rightly", " right "])).tolist() == [-1, 0]


def test_match_folds_only_ascii_letters():
    cases = {"uP": 0, "LEFT": 1, "U": -1, "Upp": -1, "": -1, "[√": 2, "{√": -1, "Leftmost": -1}
    found = jax.jit(jax.vmap(lambda text: match(text, ["Up", "Left", "[√"])))(texts(cases))
    assert found.tolist() == list(cases.values())
