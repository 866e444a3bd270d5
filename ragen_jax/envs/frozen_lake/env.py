"""FrozenLake as an environment: its settings, maps, moves and text."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from ragen_jax.envs.base import Demonstration, Outcome, Solution
from ragen_jax.envs.frozen_lake import notation, rules
from ragen_jax.envs.frozen_lake.rules import FAR, Lake
from ragen_jax.envs.grid import (
    DIRECTIONS,
    MOVES,
    GridEnvironment,
    describe_offset,
    distances_along,
    goes_along,
    marked,
    position_of,
    within,
)
from ragen_jax.envs.levels import ABSENT, Drawing, Levels
from ragen_jax.envs.sampling import draw_until_accepted, pick
from ragen_jax.envs.settings import FrozenLakeSettings
from ragen_jax.text.format import join, literal, lookup
from ragen_jax.text.parse import match
from ragen_jax.text.span import Text, flatten, when

ICE, HOLE, GOAL, PLAYER, PLAYER_IN_HOLE, PLAYER_ON_GOAL = range(6)
MAP_TRIES = 200
GUESS_RATE = 0.15  # how often a demonstrated action heads for the goal instead of anywhere
PLANNED_GUESS_RATE = 0.4  # higher, since the actions follow a plan only some of the time


@dataclasses.dataclass(frozen=True, kw_only=True)
class FrozenLake(FrozenLakeSettings, GridEnvironment[Lake]):
    seen_from: ClassVar[dict[str, str]] = {"Goal": "Player", "Player": "Goal"}

    @property
    def instruction(self) -> str:
        return self._rules((self.size, self.size))

    def _rules(self, shape: tuple[int, ...] | None) -> str:
        size = f"{shape[0]}x{shape[1]} " if shape else ""
        lines = [f"Reach the goal on a {size}frozen lake. A hole ends the game."]
        if self.success_rate < 1:
            lines.append(f"{100 * (1 - self.success_rate):.3g}% of moves slip sideways.")
        return "\n".join(lines)

    def find_levels(self, text: str, source: str) -> Iterator[Drawing]:
        return notation.find_levels(text, source, self.symbols)

    def read_level(self, drawing: Drawing) -> Lake:
        return notation.read_level(drawing)

    def stack_levels(self, levels: Sequence[Lake], drawings: Sequence[Drawing]) -> Levels:
        lakes = notation.stack_levels(levels, drawings)
        shape = lakes.holes.shape[1:] if lakes.extent is None else None
        return Levels(lakes, self._rules(shape), self.return_range)

    def reset(self, key: PRNGKeyArray) -> Lake:
        lake, connected = draw_until_accepted(self._draw_lake, key, MAP_TRIES)
        return lake._replace(holes=lake.holes & connected)

    def _draw_lake(self, key: PRNGKeyArray) -> tuple[Lake, Bool[Array, ""]]:
        area, shape = self.size**2, (self.size, self.size)
        noise = jax.random.uniform(key, (area + 2,))
        start = (noise[0] * area).astype(int)
        ends = position_of(jnp.stack([start, pick(np.arange(area) != start, noise[1])]), self.size)
        holes = (noise[2:].reshape(shape) >= self.ice_probability) & ~marked(shape, ends)
        lake = Lake(holes, goal=ends[1], player=ends[0])
        return lake, rules.is_connected(lake)

    def step(self, state: Lake, action: Text, key: PRNGKeyArray) -> tuple[Lake, Outcome]:
        direction = match(action, DIRECTIONS)
        valid = direction >= 0
        intended = jnp.asarray(MOVES)[direction] * valid
        luck = jax.random.uniform(key)
        sideways = intended[::-1] * jnp.where(luck < (1 + self.success_rate) / 2, 1, -1)
        step = jnp.where(luck < self.success_rate, intended, sideways)
        extent = np.array(state.holes.shape) if state.extent is None else state.extent
        player = jnp.clip(state.player + step, 0, extent - 1)
        arrived = (player == state.goal).all()
        return state._replace(player=player), Outcome(
            reward=arrived.astype(jnp.float32),
            done=arrived | state.holes[player[0], player[1]],
            success=arrived,
            valid=valid,
            effective=(player != state.player).any(),
        )

    def cells(self, state: Lake) -> Int[Array, "rows columns"]:
        goal = marked(state.holes.shape, state.goal)
        empty = jnp.where(goal, GOAL, jnp.where(state.holes, HOLE, ICE))
        occupied = jnp.where(goal, PLAYER_ON_GOAL, jnp.where(state.holes, PLAYER_IN_HOLE, PLAYER))
        cells = jnp.where(marked(state.holes.shape, state.player), occupied, empty)
        return jnp.where(within(cells.shape, state.extent), cells, ABSENT)

    def pieces(self, state: Lake) -> dict[str, Int[Array, "count 2"]]:
        return {"Goal": state.goal[None], "Player": state.player[None]}

    def obstacles(self, state: Lake) -> tuple[str, Bool[Array, "rows columns"]]:
        return "Holes", state.holes

    def demonstrate(self, state: Lake, key: PRNGKeyArray, count: int) -> Demonstration:
        """States the way to the goal and the adjacent holes; some actions head for the goal."""
        return self._guess(state, key, count, GUESS_RATE)

    def plan(self, state: Lake, key: PRNGKeyArray, count: int) -> Demonstration:
        return self._guess(state, key, count, PLANNED_GUESS_RATE)

    def advances(self, state: Lake, action: Text) -> Bool[Array, ""]:
        return goes_along(state.goal - state.player, action)

    def _guess(self, state: Lake, key: PRNGKeyArray, count: int, rate: float) -> Demonstration:
        to_goal = state.goal - state.player
        rows, columns = (state.player + MOVES + 1).T
        adjacent = jnp.pad(state.holes, 1)[rows, columns]
        words = lookup([f" {word.lower()}" for word in DIRECTIONS], np.arange(len(DIRECTIONS)))
        holes = join(flatten(when(adjacent, words)), when(~adjacent.any(), literal(" none")))
        way = describe_offset(to_goal, max(state.holes.shape))
        reasoning = join("goal", way, "; holes", holes, ";")

        luck, choice = jax.random.uniform(key, (2, count))
        guesses = pick(distances_along(to_goal) > 0, choice)
        directions = jnp.where(luck < rate, guesses, (choice * len(DIRECTIONS)).astype(int))
        return Demonstration(reasoning, lookup(DIRECTIONS, directions))

    def solve(self, state: Lake) -> Solution:
        """A shortest path, as if no move slipped."""
        distances = jnp.pad(rules.distances(state), 1, constant_values=FAR)

        def advance(player: Array, _: None) -> tuple[Array, Array]:
            rows, columns = (player + MOVES + 1).T
            direction = jnp.argmin(distances[rows, columns])
            return player + jnp.asarray(MOVES)[direction], direction

        _, path = jax.lax.scan(advance, state.player, length=state.holes.size)
        length = distances[state.player[0] + 1, state.player[1] + 1]
        length = jnp.where(length < FAR, length, -1)
        return Solution(length, when(jnp.arange(len(path)) < length, lookup(DIRECTIONS, path)))
