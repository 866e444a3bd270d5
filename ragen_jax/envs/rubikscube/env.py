"""The 2x2 cube as an environment: its scrambles, its reward and its text."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, UInt32

from ragen_jax.envs.base import Demonstration, Environment, Outcome, Solution, hash_array
from ragen_jax.envs.rubikscube import rules
from ragen_jax.envs.rubikscube.rules import COLORS, FACES, MOVES
from ragen_jax.envs.sampling import pick
from ragen_jax.envs.settings import RubiksCubeSettings
from ragen_jax.text.format import integer, join, literal, lookup
from ragen_jax.text.parse import match
from ragen_jax.text.span import Text, flatten, when

DEEPEST_SOLVED = 7  # the search then tries 44,971 permutations, and each further move 3.5x as many
GUESS_RATE = 0.2  # how often a demonstrated move turns a face that was named, instead of any

_LETTERS = [face[0] for face in FACES]
_TURNED_FACES = np.array([_LETTERS.index(move[0]) for move in MOVES])
_FACE_LINES = "".join(f"{face} ({face[0]}):".ljust(11) + "[#, #]\n [#, #]\n" for face in FACES)


class Cube(NamedTuple):
    stickers: Int[Array, "24"]  # indices in `COLORS`
    moves: Int[Array, ""]  # made since the scramble


@dataclasses.dataclass(frozen=True, kw_only=True)
class RubiksCube(RubiksCubeSettings, Environment[Cube]):
    action_capacity: ClassVar[int] = 8
    example_actions: ClassVar[tuple[str, ...]] = ("R", "U'")

    @property
    def splits_content(self) -> bool:  # type: ignore[override]
        """One move makes only 12 starts, which are too few to hold any out."""
        return self.scramble_depth > 1

    @property
    def instruction(self) -> str:
        return "Turn the faces of a 2x2 Rubik's cube until each face has one color."

    @property
    def notation(self) -> str:
        return (
            "A face's letter turns it a quarter clockwise, as seen from outside. With a prime, as "
            "in R', it turns anticlockwise."
        )

    def reset(self, key: PRNGKeyArray) -> Cube:
        scramble = jax.random.randint(key, (self.scramble_depth,), 0, len(MOVES))
        solved = jnp.arange(24, dtype=jnp.int32) // 4
        stickers, _ = jax.lax.scan(lambda x, move: (rules.turn(x, move), None), solved, scramble)
        return Cube(stickers, jnp.int32(0))

    def step(self, state: Cube, action: Text, key: PRNGKeyArray) -> tuple[Cube, Outcome]:
        move = match(action, MOVES)
        solved = rules.is_solved(stickers := rules.turn(state.stickers, move))
        return Cube(stickers, state.moves + 1), Outcome(
            reward=solved.astype(jnp.float32),
            done=solved,
            success=solved,
            valid=move >= 0,
            effective=move >= 0,
        )

    def render(self, state: Cube) -> Text:
        faces, letters = literal(_FACE_LINES), lookup(list(COLORS), state.stickers).data[:, 0]
        places = np.flatnonzero([character == "#" for character in _FACE_LINES])
        return join(
            "=== Rubik's Cube 2x2 State ===\nStep: ",
            integer(state.moves, len(str(self.max_actions))),
            f"/{self.max_actions}\n\n",
            faces._replace(data=faces.data.at[places].set(letters)),
            f"\nAvailable Actions:\n{', '.join(MOVES)}\n\nWhat is your next move?",
        )

    def random_action(self, state: Cube, key: PRNGKeyArray) -> Text:
        return lookup(MOVES, jax.random.randint(key, (), 0, len(MOVES)))

    def demonstrate(self, state: Cube, key: PRNGKeyArray, count: int) -> Demonstration:
        """Names the faces with the fewest colors. Some moves turn one of those, either way."""
        plainest = _plainest(state.stickers)
        names = lookup([f" {letter}" for letter in _LETTERS], np.arange(len(FACES)))
        reasoning = join("fewest colors on", flatten(when(plainest, names)), ";")
        luck, choice = jax.random.uniform(key, (2, count))
        moves = jax.vmap(pick)(plainest[_TURNED_FACES] | (luck >= GUESS_RATE)[:, None], choice)
        return Demonstration(reasoning, lookup(MOVES, moves))

    def solve(self, state: Cube) -> Solution | None:
        """It looks as far ahead as the scramble is deep."""
        if self.scramble_depth > DEEPEST_SOLVED:
            return None
        # A scramble can cancel, and only a move can win, so such a start takes two.
        moves = rules.shortest_solution(state.stickers, max(self.scramble_depth, 2))
        length = jnp.where(moves[0] < 0, -1, (moves >= 0).sum())
        return Solution(length, when(moves >= 0, lookup(MOVES, moves)))

    def content_hash(self, state: Cube) -> UInt32[Array, ""]:
        # Not of the text: a start stays in its split whatever the budget.
        return hash_array(jnp.append(state.stickers, state.moves))


def _plainest(stickers: Int[Array, "24"]) -> Bool[Array, "6"]:
    colors = (rules.by_face(stickers)[..., None] == np.arange(len(COLORS))).any(-2).sum(-1)
    return colors == colors.min()
