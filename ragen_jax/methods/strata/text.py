"""What StraTA says to the model, and how its strategies and judgments are read."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from ragen_jax.names import METHOD_TAGS
from ragen_jax.text.format import join, literal, lookup
from ragen_jax.text.parse import ANSWER, END_THINK, STOP, THINK, first_true, is_space, occurrences
from ragen_jax.text.span import Text, cut, flatten, resize, when

TAGS = STRATEGY, END_STRATEGY, JUDGMENT, END_JUDGMENT = METHOD_TAGS

BEFORE_STRATEGY, AFTER_STRATEGY = f"Follow your strategy.\n{STRATEGY}", "\n"

_NOUN = {False: "game", True: "task"}
_REASONING = f"{THINK}your reasoning{END_THINK}"
_START, _OPENED, _NUMBER, _AFTER_NUMBER, _AFTER_COMMA, _CLOSED, _BAD = range(7)
_BYTES_A_TURN, _SPARE_BYTES = 8, 64


def strategy_request(reasons: bool, is_chat: bool = False) -> str:
    """It follows the first message."""
    return (
        f"\nDo not act yet. First write a short strategy for the whole {_NOUN[is_chat]}, in this "
        f"form:\n{_REASONING * reasons}{STRATEGY}your plan{END_STRATEGY}"
    )


def judgment_request(reasons: bool, is_chat: bool = False, is_over: bool = True) -> str:
    """It follows the last message that the judge reads."""
    return (
        f"\nThe {_NOUN[is_chat]} {'is over' if is_over else 'goes on'}. Count your replies from 1, "
        "and list those that neither followed your strategy nor advanced the task, in this form:\n"
        f"{_REASONING * reasons}{JUDGMENT}[2, 5]{END_JUDGMENT}"
    )


def without_closing(text: Text) -> Text:
    """A strategy's own words."""
    return cut(text, 0, first_true(occurrences(text, END_STRATEGY)))


def is_strategy(text: Text) -> Bool[Array, ""]:
    """Whether what follows the opening tag says something, holds no other tag, and is closed."""
    end = first_true(occurrences(text, END_STRATEGY))
    within = jnp.arange(text.capacity) < end
    tags = jnp.stack([occurrences(text, tag) for tag in (*TAGS, THINK, END_THINK, ANSWER, STOP)])
    return (end < text.capacity) & jnp.any(~is_space(text.data) & within) & ~jnp.any(tags & within)


def read_judgment(text: Text, turns: int) -> tuple[Bool[Array, ""], Bool[Array, " turns"]]:
    """Whether `text` is like `[2, 5]</judgment>`, and the turns that it lists, counted from 1.

    An unreadable one lists nothing. A number that is no turn is passed over.
    """
    text = resize(text, min(text.capacity, _SPARE_BYTES + _BYTES_A_TURN * turns))
    end, moves = first_true(occurrences(text, END_JUDGMENT)), jnp.asarray(_list_automaton())

    def read(so_far: tuple, byte: Array) -> tuple[tuple, None]:
        state, number, listed = so_far
        after = moves[state, byte]
        listed |= (after != _NUMBER) & (jnp.arange(1, turns + 1) == number)
        longer = jnp.minimum(10 * number + byte - ord("0"), turns + 1)
        return (after, jnp.where(after == _NUMBER, longer, 0), listed), None

    data = jnp.where(jnp.arange(text.capacity) < end, text.data, ord(" ")).astype(jnp.int32)
    start: tuple = jnp.int32(_START), jnp.int32(0), jnp.zeros(turns, bool)
    (state, _, listed), _ = jax.lax.scan(read, start, data)
    readable = (end < text.capacity) & (state == _CLOSED)
    return readable, listed & readable


def write_judgment(listed: Bool[Array, "*batch turns"]) -> Text:
    """The text that `read_judgment` reads as these turns."""
    turns = listed.shape[-1]
    numbers = lookup([str(turn + 1) for turn in range(turns)], np.arange(turns))
    commas = when(jnp.cumsum(listed, -1) > 1, literal(", "))
    return join("[", flatten(when(listed, join(commas, numbers))), "]", END_JUDGMENT)


def _list_automaton() -> np.ndarray:
    digits, spaces = "0123456789", " \t\n\r"
    edges = {
        _START: {spaces: _START, "[": _OPENED},
        _OPENED: {spaces: _OPENED, digits: _NUMBER, "]": _CLOSED},
        _NUMBER: {spaces: _AFTER_NUMBER, digits: _NUMBER, ",": _AFTER_COMMA, "]": _CLOSED},
        _AFTER_NUMBER: {spaces: _AFTER_NUMBER, ",": _AFTER_COMMA, "]": _CLOSED},
        _AFTER_COMMA: {spaces: _AFTER_COMMA, digits: _NUMBER},
        _CLOSED: {spaces: _CLOSED},
    }
    moves = np.full((_BAD + 1, 256), _BAD, np.int32)
    for state, ways in edges.items():
        for characters, after in ways.items():
            moves[state, list(characters.encode())] = after
    return moves
