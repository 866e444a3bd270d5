"""The reward functions and the tool that need no file of the user's."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

from ragen_jax.envs.host.maths import is_right
from ragen_jax.envs.host.rows import as_text
from ragen_jax.envs.host.sandbox import PYTHON, PYTHON_FILES, Sandbox
from ragen_jax.errors import InputError
from ragen_jax.text.messages import read_calls, split_reasoning

_PYTHON_MEGABYTES = 1024
_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_MARKED = re.compile(r"(?i:\banswer(?: is)?\s*:|\banswer is\b|\\boxed)")
_LETTER = re.compile(r"(?<![\w'])[A-Z](?![\w'])")
_OPTION = re.compile(r"(?:^|\s)\(?([A-Z])[).]\s+(?=\S)")
_ALTERNATIVE = re.compile(r"\b(?:or|and|maybe|also)\s+\(?[A-Z](?![\w'])|\s\(?[A-Z]\)\W*$")
_AS_A_WORD = re.compile(r"(^|[.!?]\s+)A (?!or\b|and\b|is\b)[a-z]|\bI (?!or\b|and\b)[a-z]")


def exact_match(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """Case, spacing and a final full stop do not count. A label may be a list of several."""

    def plain(text: str) -> str:
        return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")

    return _each(completions, answer, lambda label, said: plain(label) == plain(said))


def maths(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """A label may be a worked solution that ends in `#### 18`, as GSM8K's do."""
    return _each(
        completions, answer, lambda x, said: is_right(x.rpartition("####")[2].strip(), said)
    )


def multiple_choice(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """A label is a letter, or its number from 0. A reply that offers two letters earns nothing."""

    def is_chosen(label: str, said: str) -> bool:
        letter = chr(ord("A") + int(label)) if label.isdecimal() else label.strip("(). ").upper()
        if not _LETTER.fullmatch(letter):
            raise InputError(
                f"multiple_choice needs a letter as the answer, and has {label!r:.60}."
            )
        claims = _MARKED.split(said)[1:] or [said]
        offered = {x for claim in claims for x in _letters_in(claim)}
        return offered == {letter} or said.strip("(). ").upper() == letter

    return _each(completions, answer, is_chosen)


REWARDS = {x.__name__: x for x in (exact_match, maths, multiple_choice)}


def final_answer(completion: Any) -> str:
    """The last reply, less its reasoning. One that still calls a tool has given none."""
    last = {"content": completion} if isinstance(completion, str) else completion[-1]
    text, calls = read_calls(split_reasoning(last["content"])[1])
    if calls or last.get("tool_calls"):
        return ""
    return " or ".join(dict.fromkeys(x.strip() for x in _TAGGED.findall(text))) or text


def _letters_in(claim: str) -> list[str]:
    """After "B)" or "B." comes that option's text, in which a bare capital is no choice."""
    if _OPTION.match(claim) and not _ALTERNATIVE.search(claim):
        return _OPTION.findall(claim)
    return _LETTER.findall(_AS_A_WORD.sub("", claim))


def _each(
    completions: list[Any], labels: list[Any], matches: Callable[[str, str], bool]
) -> list[float | None]:
    def reward(said: str, label: Any) -> float | None:
        if isinstance(label, dict):
            raise InputError(f"the column answer must be text or a list, and is {label!r:.60}.")
        allowed = [str(as_text(x)) for x in (label if isinstance(label, list) else [label])]
        if label is None or not any(map(str.strip, allowed)):
            return None
        return float(bool(said) and any(matches(x, said) for x in allowed))

    return list(map(reward, map(final_answer, completions), labels))


def python_tool(seconds: float, unsafe: bool) -> Callable[[str], str]:
    """Each call is a new interpreter in the sandbox."""
    sandbox = Sandbox(PYTHON_FILES, _PYTHON_MEGABYTES, disabled=unsafe)
    sandbox.check()

    def python(code: str) -> str:
        """Runs a Python program that uses only the standard library, and gives what it prints.

        Args:
            code: The whole program. Nothing is kept from earlier calls.
        """
        ran = sandbox.run([*PYTHON, "program.py"], {"program.py": code}, seconds)
        if ran.status != 0:
            raise RuntimeError(f"{ran.output}{ran.errors}".strip() or "the program was stopped")
        return ran.output.rstrip() or "The program printed nothing."

    return python
