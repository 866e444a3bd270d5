"""What games on a grid share: the four moves, and the text of boards, positions and offsets."""

import dataclasses
from abc import abstractmethod
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int, PRNGKeyArray, UInt32

from ragen_jax.envs.base import Environment, Grounding, State, hash_array, non_ascii
from ragen_jax.envs.grounding import check_statements
from ragen_jax.envs.levels import ABSENT
from ragen_jax.envs.settings import MAX_SIDE, GridSettings
from ragen_jax.text.format import join, literal, lookup
from ragen_jax.text.parse import match
from ragen_jax.text.span import Text, flatten, when

DIRECTIONS = ("Up", "Down", "Left", "Right")
MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)], np.int32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GridEnvironment(GridSettings, Environment[State]):
    """A board of one-character cells, shown as a grid, as coordinates, or as both."""

    # For each piece: the one that a direction to it starts from, unless the reasoning names one.
    seen_from: ClassVar[dict[str, str]]
    action_capacity: ClassVar[int] = 8
    example_actions: ClassVar[tuple[str, ...]] = ("Up", "Left")

    @abstractmethod
    def cells(self, state: State) -> Int[Array, "rows columns"]:
        """Each cell's index in `legend`, or `ABSENT`."""

    @abstractmethod
    def pieces(self, state: State) -> dict[str, Int[Array, "count 2"]]:
        """The positions of everything but terrain, by label."""

    @abstractmethod
    def obstacles(self, state: State) -> tuple[str, Bool[Array, "rows columns"]]:
        """A label and the cells to list under it when no grid is shown."""

    @property
    def alphabet(self) -> str:
        return non_ascii(self.symbols)

    @property
    def notation(self) -> str:
        lines = []
        if "grid" in self.observation_format:
            meanings = map(" ".join, zip(self.symbols, self.meanings or self.legend, strict=True))
            lines.append(f"Symbols: {', '.join(meanings)}")
        if "coord" in self.observation_format:
            lines.append("Positions are (row, column), from (0, 0) at the top left.")
        return "\n".join([*lines, f"Actions: {', '.join(DIRECTIONS)}"])

    def render(self, state: State) -> Text:
        cells, pieces = self.cells(state), self.pieces(state)
        side = max(cells.shape)
        if self.observation_format == "coord":
            board = _cell_list(*self.obstacles(state))
        else:
            board = _board(cells, self.symbols, sum(map(len, pieces.values())))
        if self.observation_format == "grid":
            return board
        return join(board, *(_piece_lines(*piece, side) for piece in pieces.items()))

    def random_action(self, state: State, key: PRNGKeyArray) -> Text:
        return lookup(DIRECTIONS, jax.random.randint(key, (), 0, len(DIRECTIONS)))

    def ground(self, state: State, reasoning: Text) -> Grounding:
        real = {name: jnp.where(x == ABSENT, x[0], x) for name, x in self.pieces(state).items()}
        return check_statements(reasoning, real, self.seen_from)

    def content_hash(self, state: State) -> UInt32[Array, ""]:
        # Not of the text: a level stays in its split whatever the symbols and the format.
        return hash_array(self.cells(state))


def marked(shape: tuple[int, ...], positions: Int[Array, "... 2"]) -> Bool[Array, "rows columns"]:
    """A board that is true at the positions."""
    rows, columns = positions.reshape(-1, 2).T[..., None, None]
    return ((np.arange(shape[0])[:, None] == rows) & (np.arange(shape[1]) == columns)).any(0)


def within(shape: tuple[int, ...], extent: Int[Array, "2"] | None) -> Bool[Array, "rows columns"]:
    """The cells of a padded board that belong to the level."""
    rows, columns = shape if extent is None else extent
    return (jnp.arange(shape[0])[:, None] < rows) & (jnp.arange(shape[1]) < columns)


def position_of(index: ArrayLike, columns: int) -> Int[Array, "... 2"]:
    """The row and column of a cell numbered in reading order."""
    return jnp.stack(jnp.divmod(index, columns), -1)


def distances_along(offset: Int[Array, "... 2"]) -> Int[Array, "... 4"]:
    """How far the offset goes in each of `DIRECTIONS`; 0 for those it does not go in."""
    return jnp.maximum((offset[..., None, :] * MOVES).sum(-1), 0)


def goes_along(offsets: Int[Array, "... 2"], action: Text) -> Bool[Array, ""]:
    """Whether the action is a direction that any of the offsets goes in."""
    return jnp.any((distances_along(offsets) > 0) & (jnp.arange(4) == match(action, DIRECTIONS)))


def describe_offset(offset: Int[Array, "2"], side: int) -> Text:
    """For example " up 1 left 2". Zero components are left out."""
    words = lookup([f" {word.lower()} " for word in DIRECTIONS], 2 * np.arange(2) + (offset > 0))
    return flatten(when(offset != 0, join(words, _number(jnp.abs(offset), side))))


def _board(cells: Int[Array, "rows columns"], symbols: str, pieces: int) -> Text:
    widths = [len(symbol.encode()) for symbol in symbols]
    terrain_width = max(widths[:2])
    capacity = cells.size * terrain_width + pieces * (max(widths) - terrain_width) + len(cells) - 1
    newlines = jnp.where(cells[:, :1] == ABSENT, ABSENT, len(symbols))
    return flatten(
        lookup([*symbols, "\n", ""], jnp.hstack([newlines, cells]).ravel()[1:]), capacity
    )


def _piece_lines(label: str, positions: Int[Array, "count 2"], side: int) -> Text:
    positions = _in_reading_order(positions)
    lines = join(f"\n{label}: ", _position(positions, side))
    return flatten(when(positions[:, 0] != ABSENT, lines))


def _cell_list(label: str, listed: Bool[Array, "rows columns"]) -> Text:
    entries = [f" ({row}, {column})" for row, column in np.ndindex(listed.shape)]
    positions = flatten(when(listed.ravel(), lookup(entries, np.arange(listed.size))))
    return join(f"{label}:", positions, when(~listed.any(), literal(" none")))


def _in_reading_order(positions: Int[Array, "count 2"]) -> Int[Array, "count 2"]:
    if len(positions) == 1:
        return positions
    return positions[jnp.argsort(positions[:, 0] * MAX_SIDE + positions[:, 1])]


def _position(position: Int[Array, "... 2"], side: int) -> Text:
    return join("(", _number(position[..., 0], side), ", ", _number(position[..., 1], side), ")")


def _number(value: Int[Array, "..."], side: int) -> Text:
    return lookup([str(number) for number in range(side)], value)
