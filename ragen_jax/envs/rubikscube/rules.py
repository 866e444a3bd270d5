"""The moves of a 2x2 cube, as permutations of its 24 stickers, and a search for short solutions.

The stickers are in the order of `FACES`, and those of a face in reading order on the usual net.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

FACES = ("Up", "Left", "Front", "Right", "Back", "Down")
COLORS = "WOGRBY"  # of those faces, before the scramble

# Clockwise turns. The sticker at each place of a cycle goes to the next.
_CYCLES = {
    "U": ((0, 1, 3, 2), (4, 16, 12, 8), (5, 17, 13, 9)),
    "D": ((20, 21, 23, 22), (6, 10, 14, 18), (7, 11, 15, 19)),
    "L": ((4, 5, 7, 6), (0, 8, 20, 19), (2, 10, 22, 17)),
    "R": ((12, 13, 15, 14), (1, 18, 21, 9), (3, 16, 23, 11)),
    "F": ((8, 9, 11, 10), (2, 12, 21, 7), (3, 14, 20, 5)),
    "B": ((16, 17, 19, 18), (0, 6, 23, 13), (1, 4, 22, 15)),
}
MOVES = tuple(face + prime for face in _CYCLES for prime in ("", "'"))


@functools.cache
def permutations() -> np.ndarray:
    """`[move, sticker]`: the place that each sticker comes from."""
    table = np.tile(np.arange(24), (len(MOVES), 1))
    for face, cycles in enumerate(map(np.array, _CYCLES.values())):
        table[2 * face, cycles] = np.roll(cycles, 1, -1)
        table[2 * face + 1, cycles] = np.roll(cycles, -1, -1)
    return table


def turn(stickers: Int[Array, "24"], move: Array) -> Int[Array, "24"]:
    """The stickers after `MOVES[move]`."""
    return stickers[jnp.asarray(permutations())[move]]


def by_face(stickers: Int[Array, "*cubes 24"]) -> Int[Array, "*cubes 6 4"]:
    """The same stickers, with a row a face."""
    return stickers.reshape(*stickers.shape[:-1], len(FACES), 4)


def is_solved(stickers: Int[Array, "*cubes 24"]) -> Bool[Array, "*cubes"]:
    """Whether each face has one color, however the cube is held."""
    faces = by_face(stickers)
    return (faces == faces[..., :1]).all((-2, -1))


def shortest_solution(stickers: Int[Array, "24"], reach: int) -> Int[Array, " reach"]:
    """The fewest moves, one at least, that end solved, and then -1s. All -1 if none is in reach."""
    effects, sequences = _sequences(reach)
    solves = is_solved(stickers.astype(jnp.uint8)[effects])
    return jnp.where(solves.any(), jnp.asarray(sequences)[jnp.argmax(solves)], -1)


@functools.cache
def _sequences(reach: int) -> tuple[np.ndarray, np.ndarray]:
    """Every permutation that 1 to `reach` moves make, and its moves, with the shortest first.

    Three faces are enough: turning the opposite face differs only in how the cube is then held.
    """
    moves = [move for move, name in enumerate(MOVES) if name[0] in "URF"]
    found: dict[bytes, tuple[int, ...]] = {}
    latest: list[tuple[np.ndarray, tuple[int, ...]]] = [(np.arange(24, dtype=np.uint8), ())]
    for _ in range(reach):
        earlier, latest = latest, []
        for effect, sequence in earlier:
            for move in moves:
                if (after := effect[permutations()[move]]).tobytes() not in found:
                    found[after.tobytes()] = (*sequence, move)
                    latest.append((after, (*sequence, move)))
    padded = [sequence + (-1,) * (reach - len(sequence)) for sequence in found.values()]
    return np.frombuffer(b"".join(found), np.uint8).reshape(-1, 24), np.array(padded, np.int32)
