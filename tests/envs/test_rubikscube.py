"""Against a cube in space, whose stickers turn as points do. It has no table of moves."""

import collections
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ragen_jax.envs import episode
from ragen_jax.envs.rubikscube import RubiksCube
from ragen_jax.envs.rubikscube.env import Cube
from ragen_jax.text.format import literal
from tests.envs.helpers import keys, strings, to_string

AFTER_R = """\
=== Rubik's Cube 2x2 State ===
Step: 0/20

Up (U):    [W, G]
 [W, G]
Left (L):  [O, O]
 [O, O]
Front (F): [G, Y]
 [G, Y]
Right (R): [R, R]
 [R, R]
Back (B):  [W, B]
 [W, B]
Down (D):  [Y, B]
 [Y, B]

Available Actions:
U, U', D, D', L, L', R, R', F, F', B, B'

What is your next move?"""

X, Y, Z = np.eye(3, dtype=int)  # right, up, and towards the viewer
# Where each face points, and what is up on it in the net.
FACES = {"U": (Y, -Z), "L": (-X, Y), "F": (Z, Y), "R": (X, Y), "B": (-Z, Y), "D": (-Y, Z)}
POINTS = [
    tuple(2 * out + row * up + column * np.cross(up, out))
    for out, up in FACES.values()
    for row in (1, -1)
    for column in (-1, 1)
]
MOVES = [face + prime for face in "UDLRFB" for prime in ("", "'")]
SOLVED = "WWWWOOOOGGGGRRRRBBBBYYYY"


@functools.cache
def destinations(move):
    axis, sign = FACES[move[0]][0], 1 if move.endswith("'") else -1
    return [
        POINTS.index(tuple(axis * (axis @ x) + sign * np.cross(axis, x)) if axis @ x > 0 else x)
        for x in POINTS
    ]


def turned(cube, *moves):
    for move in moves:
        cube = "".join(color for _, color in sorted(zip(destinations(move), cube, strict=True)))
    return cube


def color_counts(cube):
    return [len(set(cube[at : at + 4])) for at in range(0, 24, 4)]


def is_solved(cube):
    return max(color_counts(cube)) == 1


def fewest_moves(cube):
    cubes = {cube}
    for length in itertools.count(1):
        if any(map(is_solved, cubes := {turned(x, move) for x in cubes for move in MOVES})):
            return length


def letters(stickers):
    return "".join("WOGRBY"[color] for color in np.asarray(stickers))


def read(text):
    return "".join(x[1] + x[4] for x in (line[-6:] for line in text.split("\n")[3:15]))


def starts(env, count):
    return jax.jit(jax.vmap(env.reset))(keys(count))


def test_the_observation_has_upstreams_layout():
    cube = Cube(jnp.array(["WOGRBY".index(x) for x in turned(SOLVED, "R")]), jnp.int32(0))
    assert to_string(RubiksCube().render(cube)) == AFTER_R


def test_random_play_against_a_cube_in_space():
    env = RubiksCube(scramble_depth=1)

    def play(key):
        def advance(cube, key):
            cube, outcome = env.step(cube, action := env.random_action(cube, key), key)
            return cube, (action, env.render(cube), outcome)

        return jax.lax.scan(advance, env.reset(key), jax.random.split(key, 20))[1]

    games, played, wins = jax.device_get(jax.jit(jax.vmap(play))(keys(256))), set(), []
    for game, cube in enumerate(map(letters, starts(env, 256).stickers)):
        actions, texts, outcomes = jax.tree.map(lambda x, at=game: x[at], games)
        for step, (move, text) in enumerate(zip(strings(actions), strings(texts), strict=True)):
            solved = is_solved(cube := turned(cube, move))
            assert read(text) == cube and f"\nStep: {step + 1}/20\n" in text
            assert [x[step] for x in outcomes] == [solved, solved, solved, True, True]
            played.add(move)
            wins += [cube] * solved
    assert played == set(MOVES) and SOLVED in wins and len(set(wins)) > 1


def test_moves_match_in_any_case_and_a_half_turn_is_none():
    env, key = RubiksCube(), jax.random.key(0)
    cube = env.reset(key)
    after, _ = env.step(cube, literal("b'"), key)
    assert letters(after.stickers) == turned(letters(cube.stickers), "B'")
    assert not any(env.step(cube, literal(x), key)[1].valid for x in ("B2", "B''", "Back", "1"))


def test_a_scramble_is_independent_uniform_moves():
    expected = collections.Counter(turned(SOLVED, *x) for x in itertools.product(MOVES, repeat=2))
    drawn = starts(RubiksCube(scramble_depth=2), 144 * 100).stickers
    found = collections.Counter(map(letters, np.asarray(drawn)))
    assert found.keys() == expected.keys() and len(found) == 115
    assert sum(n for x, n in expected.items() if is_solved(x)) == 144 / 6
    assert all(abs(found[x] - 100 * n) < 45 * n**0.5 for x, n in expected.items())


@pytest.mark.parametrize("depth", [1, 2, 4, 7])
def test_solutions_solve_and_are_shortest(depth):
    env = RubiksCube(scramble_depth=depth)
    cubes = starts(env, 48)
    solutions = jax.device_get(jax.jit(jax.vmap(env.solve))(cubes))
    for at, cube in enumerate(map(letters, cubes.stickers)):
        length, actions = jax.tree.map(lambda x, at=at: x[at], solutions)
        moves = list(filter(None, strings(actions)))
        assert len(moves) == length > 0 and is_solved(turned(cube, *moves))
        assert length == fewest_moves(cube) if length <= 4 else length <= depth
    assert solutions.length.max() == depth


def test_the_solver_knows_its_reach():
    far = Cube(jnp.array(["WOGRBY".index(x) for x in turned(SOLVED, *"RUF")]), jnp.int32(0))
    solution = RubiksCube(scramble_depth=2).solve(far)
    assert solution.length == -1 and not solution.actions.length.any()
    assert RubiksCube(scramble_depth=8).solve(far) is None


@pytest.mark.parametrize(("depth", "shared"), [(1, 12), (2, 0)])
def test_starts_are_held_out_from_depth_two(depth, shared):
    def drawn(split):
        start = functools.partial(episode.start, RubiksCube(scramble_depth=depth), split)
        return set(map(letters, np.asarray(jax.jit(jax.vmap(start))(keys(512)).state.stickers)))

    assert len(drawn("train") & (held_out := drawn("val"))) == shared and len(held_out) >= 12


def test_demonstrations_are_true_and_mostly_random():
    env, follows, by_chance = RubiksCube(scramble_depth=2), [], []
    cubes = starts(env, 2048)
    shown = jax.jit(jax.vmap(lambda *x: env.demonstrate(*x, 1)))(cubes, keys(2048, 1))
    moves = strings(jax.tree.map(lambda x: x[:, 0], shown.actions))
    rows = zip(np.asarray(cubes.stickers), strings(shown.reasoning), moves, strict=True)
    for stickers, said, move in rows:
        counts = color_counts(letters(stickers))
        named = [face for face, count in zip(FACES, counts, strict=True) if count == min(counts)]
        assert said == f"fewest colors on {' '.join(named)};"
        follows.append(move[0] in named)
        by_chance.append(len(named) / 6)
    assert np.mean(follows) == pytest.approx(0.2 + 0.8 * np.mean(by_chance), abs=0.04)
