"""Sokoban as an environment: its settings, rewards and text."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from ragen_jax.envs.base import Demonstration, Outcome, Solution
from ragen_jax.envs.grid import (
    DIRECTIONS,
    MOVES,
    GridEnvironment,
    describe_offset,
    distances_along,
    goes_along,
    marked,
    within,
)
from ragen_jax.envs.levels import ABSENT, Drawing, Levels
from ragen_jax.envs.sampling import pick
from ragen_jax.envs.settings import SokobanSettings
from ragen_jax.envs.sokoban import notation
from ragen_jax.envs.sokoban.generate import generate_level
from ragen_jax.envs.sokoban.rules import Level, among, move, on_target
from ragen_jax.envs.sokoban.solver import MAX_PLACEMENTS, count_placements, shortest_solution
from ragen_jax.text.format import join, lookup
from ragen_jax.text.parse import match
from ragen_jax.text.span import Text, when

WALL, FLOOR, TARGET, BOX_ON_TARGET, BOX, PLAYER, PLAYER_ON_TARGET = range(7)
ACTION_REWARD, BOX_REWARD, SOLVED_REWARD = -0.1, 1.0, 10.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sokoban(SokobanSettings, GridEnvironment[Level]):
    seen_from: ClassVar[dict[str, str]] = {"Target": "Box", "Box": "Player", "Player": "Box"}

    @property
    def instruction(self) -> str:
        return _rules((self.rows, self.columns), self.num_boxes)

    @property
    def return_range(self) -> tuple[float, float]:
        return self._returns(self.num_boxes)

    def _returns(self, boxes: int) -> tuple[float, float]:
        return ACTION_REWARD * self.max_actions, SOLVED_REWARD + BOX_REWARD * boxes

    def find_levels(self, text: str, source: str) -> Iterator[Drawing]:
        return notation.find_levels(text, source, self.symbols)

    def read_level(self, drawing: Drawing) -> Level:
        return notation.read_level(drawing)

    def stack_levels(self, levels: Sequence[Level], drawings: Sequence[Drawing]) -> Levels:
        stacked = notation.stack_levels(levels, drawings)
        shape = stacked.walls.shape[1:] if stacked.extent is None else None
        boxes = stacked.boxes.shape[1]
        return Levels(stacked, _rules(shape, boxes), self._returns(boxes))

    def reset(self, key: PRNGKeyArray) -> Level:
        return generate_level(key, (self.rows, self.columns), self.num_boxes, self.search_depth)

    def step(self, state: Level, action: Text, key: PRNGKeyArray) -> tuple[Level, Outcome]:
        direction = match(action, DIRECTIONS)
        valid = direction >= 0
        moved = move(state, jnp.asarray(MOVES)[direction] * valid)
        solved = on_target(moved).all()
        gained = on_target(moved).sum() - on_target(state).sum()
        reward = ACTION_REWARD + BOX_REWARD * gained + SOLVED_REWARD * solved
        return moved, Outcome(reward, solved, solved, valid, (moved.player != state.player).any())

    def cells(self, state: Level) -> Int[Array, "rows columns"]:
        target, box, player = (
            marked(state.walls.shape, positions)
            for positions in (state.targets, state.boxes, state.player)
        )
        cells = jnp.where(state.walls, WALL, jnp.where(target, TARGET, FLOOR))
        cells = jnp.where(box, jnp.where(target, BOX_ON_TARGET, BOX), cells)
        cells = jnp.where(player, jnp.where(target, PLAYER_ON_TARGET, PLAYER), cells)
        return jnp.where(within(cells.shape, state.extent), cells, ABSENT)

    def pieces(self, state: Level) -> dict[str, Int[Array, "count 2"]]:
        return {"Target": state.targets, "Box": state.boxes, "Player": state.player[None]}

    def obstacles(self, state: Level) -> tuple[str, Bool[Array, "rows columns"]]:
        inner = within(state.walls.shape, state.extent)[2:, 2:]
        return "Inner walls", jnp.pad(state.walls[1:-1, 1:-1] & inner, 1)

    def demonstrate(self, state: Level, key: PRNGKeyArray, count: int) -> Demonstration:
        """States the way to a box and on to a target; each action is one of the words used."""
        side, (to_box, to_target) = max(state.walls.shape), _offsets(state)
        reasoning = join(
            "box", describe_offset(to_box, side), "; target", describe_offset(to_target, side), ";"
        )
        stated = distances_along(jnp.stack([to_box, to_target])) > 0
        words = pick(stated.ravel(), jax.random.uniform(key, (count,)))
        return Demonstration(reasoning, lookup(DIRECTIONS, words % len(DIRECTIONS)))

    def advances(self, state: Level, action: Text) -> Bool[Array, ""]:
        return goes_along(jnp.stack(_offsets(state)), action)

    def solve(self, state: Level) -> Solution | None:
        if count_placements(state) > MAX_PLACEMENTS:
            return None
        capacity = state.walls.size * len(state.boxes)
        length, directions = shortest_solution(state, capacity)
        return Solution(length, when(jnp.arange(capacity) < length, lookup(DIRECTIONS, directions)))


def _offsets(state: Level) -> tuple[Array, Array]:
    """From the player to the first box off a target, and from that to the nearest free target."""
    side = max(state.walls.shape)
    reading_order = state.boxes[:, 0] * side + state.boxes[:, 1]
    box = state.boxes[jnp.argmin(jnp.where(on_target(state), side**2, reading_order))]
    distance = jnp.abs(state.targets - box).sum(-1)
    taken = among(state.targets, state.boxes)
    target = state.targets[jnp.argmin(jnp.where(taken, 2 * side, distance))]
    return box - state.player, target - box


def _rules(shape: tuple[int, ...] | None, boxes: int) -> str:
    size = f"{shape[0]}x{shape[1]} " if shape else ""
    goal = "the box onto the target" if boxes == 1 else "every box onto a target"
    return (
        f"Sokoban on a {size}board ringed by walls: push {goal}.\n"
        "Walk into a box to push it. You cannot pull."
    )
