"""2048 as an environment: its rewards and its text."""

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from ragen_jax.envs.base import Demonstration, Environment, Outcome, hash_array
from ragen_jax.envs.game_2048 import rules
from ragen_jax.envs.game_2048.rules import SLIDES, Board
from ragen_jax.envs.sampling import pick
from ragen_jax.envs.settings import Game2048Settings
from ragen_jax.names import SCORE
from ragen_jax.text.format import integer, join, lookup
from ragen_jax.text.parse import match
from ragen_jax.text.span import Text, flatten

GOAL = 2048
LOG_SCALE, NO_CHANGE = 0.1, -0.1
GUESS_RATE = 0.5  # how often a demonstrated slide follows the guess, and is not a random one
_PAIRS = ("no pairs;", "pairs in rows;", "pairs in columns;", "pairs in rows and columns;")

_BITS = 2 ** np.arange(len(SLIDES))
# By the bits of the slides that are possible.
_WAYS = [np.flatnonzero(bits & _BITS) for bits in range(2 ** len(SLIDES))]
_LISTS = [", ".join(f"{way}({SLIDES[way]})" for way in ways) or "None" for ways in _WAYS]
_CAN = [f" can slide {' '.join(SLIDES[x].lower() for x in ways) or 'nowhere'};" for ways in _WAYS]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Game2048(Game2048Settings, Environment[Board]):
    splits_content: ClassVar[bool] = False  # two tiles say nothing of the game that follows
    action_capacity: ClassVar[int] = 8
    reward_places: ClassVar[int] = 2
    reward_digits: ClassVar[int] = 7
    example_actions: ClassVar[tuple[str, ...]] = ("Left", "Down")

    @property
    def instruction(self) -> str:
        return (
            f"Play 2048 on a {self.size}x{self.size} grid, where 0 is an empty cell. A slide moves "
            "all tiles to one side, and two equal tiles that meet merge and score their sum. Then "
            "a new tile appears. Score as much as you can before no slide changes the grid."
        )

    @property
    def notation(self) -> str:
        return f"Actions, by name alone: {', '.join(SLIDES)}"

    @property
    def return_range(self) -> tuple[float, float]:
        if not self.use_log_reward:
            return NO_CHANGE * self.max_actions, self._most_score
        # The logarithm is concave, so even shares of the score would pay the most.
        return 0.0, self.max_actions * LOG_SCALE * math.log2(
            1 + self._most_score / self.max_actions
        )

    @property
    def _most_on_board(self) -> int:
        """The sum of the tiles, if every new one is a 4."""
        return min(4 * (self.max_actions + 2), 2 ** (self.size**2 + 2))

    @property
    def _most_score(self) -> int:
        """Each point on the board has scored once for each doubling of its tile."""
        return self._most_on_board * (self._most_on_board.bit_length() - 2)

    def reset(self, key: PRNGKeyArray) -> Board:
        tiles = jnp.zeros((self.size, self.size), jnp.int32)
        for luck in jax.random.uniform(key, (2, 2)):
            tiles = rules.add_tile(tiles, luck, self.two_prob)
        return Board(tiles, jnp.int32(0))

    def step(self, state: Board, action: Text, key: PRNGKeyArray) -> tuple[Board, Outcome]:
        way = match(action, SLIDES)
        slid, merged = rules.slide(state.tiles, way)
        changed = (slid != state.tiles).any()
        grown = rules.add_tile(slid, jax.random.uniform(key, (2,)), self.two_prob)
        tiles = jnp.where(changed, grown, slid)
        if self.use_log_reward:
            reward = LOG_SCALE * jnp.log2(merged + 1.0)
        else:
            reward = jnp.where(changed, merged, NO_CHANGE)
        stuck = ~rules.possible_slides(tiles).any()
        return Board(tiles, state.score + merged), Outcome(
            reward=reward.astype(jnp.float32),
            done=stuck,
            success=stuck & (tiles.max() >= GOAL),
            valid=way >= 0,
            effective=changed,
        )

    def render(self, state: Board) -> Text:
        rows, columns = np.divmod(np.arange(self.size**2), self.size)
        openings = [", ", *(f"{']' * (row > 0)}\nRow {row + 1}: [" for row in range(self.size))]
        values = integer(state.tiles.ravel(), digits := len(str(self._most_on_board)))
        cells = join(lookup(openings, np.where(columns == 0, rows + 1, 0)), values)
        capacity = self.size * len(openings[-1]) + self.size**2 * (digits + len(", "))
        possible = rules.possible_slides(state.tiles) @ _BITS
        return join(
            "Current 2048 Grid:",
            flatten(cells, capacity),
            "]\n\nValid Actions: ",
            lookup(_LISTS, possible),
            f".\nGoal: Merge same numbers to reach {GOAL}.\nCurrent Score: ",
            integer(state.score, len(str(self._most_score))),
            "\nWhat is your next move?",
        )

    def random_action(self, state: Board, key: PRNGKeyArray) -> Text:
        return lookup(SLIDES, jax.random.randint(key, (), 0, len(SLIDES)))

    def demonstrate(self, state: Board, key: PRNGKeyArray, count: int) -> Demonstration:
        """Says whether rows and columns hold pairs, and which slides would change the board.

        The guess is to slide along a pair, or without one any way that is possible. The board is
        unknown after that, so a later guess is any way but the last. No way or order is favoured.
        """
        in_columns, in_rows = rules.has_pair(state.tiles.T), rules.has_pair(state.tiles)
        possible = rules.possible_slides(state.tiles)
        along = jnp.array([in_columns, in_rows] * 2)  # in the order of SLIDES
        guess = jnp.where(along.any(), along, possible)

        def draw(guess: Array, luck: Array) -> tuple[Array, Array]:
            way = pick(guess | (luck[0] >= GUESS_RATE), luck[1])
            return jnp.arange(len(SLIDES)) != way, way

        _, ways = jax.lax.scan(draw, guess, jax.random.uniform(key, (count, 2)))
        reasoning = join(lookup(_PAIRS, in_rows + 2 * in_columns), lookup(_CAN, possible @ _BITS))
        return Demonstration(reasoning, lookup(SLIDES, ways))

    def measures(self, state: Board) -> dict[str, Float[Array, ""]]:
        return {
            SCORE: state.score.astype(float),
            "max_tile": state.tiles.max().astype(float),
        }

    def content_hash(self, state: Board) -> UInt32[Array, ""]:
        return hash_array(jnp.append(state.tiles, state.score))
