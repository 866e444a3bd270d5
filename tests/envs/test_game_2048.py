import collections
import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ragen_jax
from ragen_jax.envs import episode
from ragen_jax.envs.config import EpisodeConfig
from ragen_jax.envs.device_vector import DeviceVectorEnv
from ragen_jax.envs.game_2048 import Game2048
from ragen_jax.envs.game_2048.rules import Board
from ragen_jax.envs.spec import EnvSpec
from ragen_jax.evaluation.eval_sets import build_eval_sets
from ragen_jax.text.format import literal, lookup
from tests.envs import plain_2048 as plain
from tests.envs.helpers import TAGS, keys, strings, to_string

# By whether a row, and whether a column, holds a pair.
SAID = {
    (False, False): "no pairs;",
    (True, False): "pairs in rows;",
    (False, True): "pairs in columns;",
    (True, True): "pairs in rows and columns;",
}


def random_games(env, count, moves):
    """The boards, and the slides between them with their outcomes, by game and then by move."""

    def play(key):
        def advance(board, key):
            way = jax.random.randint(jax.random.fold_in(key, 1), (), 0, 4)
            after, outcome = env.step(board, lookup(plain.NAMES, way), key)
            return after, (board, env.render(board), way, outcome, after)

        return jax.lax.scan(advance, env.reset(key), jax.random.split(key, moves))[1]

    return jax.device_get(jax.jit(jax.vmap(play))(keys(count)))


def board_of(tiles, score=0):
    return Board(jnp.array(tiles, jnp.int32), jnp.int32(score))


@pytest.mark.parametrize(("size", "log"), [(4, True), (3, False), (5, True)])
def test_random_games_against_plain_python(size, log):
    env, endings = Game2048(size=size, use_log_reward=log), 0
    games = random_games(env, 16, 600 if size == 5 else 250)
    for game in range(16):
        boards, texts, ways, outcomes, afters = jax.tree.map(lambda x, at=game: x[at], games)
        grid, score, total = boards.tiles[0].tolist(), 0, 0
        for move, text in enumerate(strings(texts)):
            assert text == plain.shown(grid, score)
            slid, points = plain.slid(grid, plain.NAMES[ways[move]])
            changed, grid = slid != grid, afters.tiles[move].tolist()
            new = [x for x in zip(np.ravel(slid), np.ravel(grid), strict=True) if x[0] != x[1]]
            assert new in ([[(0, 2)], [(0, 4)]] if changed else [[]])
            reward = 0.1 * math.log2(points + 1) if log else points if changed else -0.1
            over, score, total = not plain.possible(grid), score + points, total + reward
            found = [x[move] for x in outcomes]
            assert found == [pytest.approx(reward, abs=1e-6), over, False, True, changed]
            if over:
                assert strings(texts)[move + 1] == plain.shown(grid, score)
                endings += 1
                break
        assert env.return_range[0] < total < env.return_range[1]
    assert endings >= 8


def test_new_tiles_are_uniform_and_one_in_ten_is_a_four():
    env, count = Game2048(), 8000
    starts = np.asarray(jax.jit(jax.vmap(env.reset))(keys(count)).tiles).reshape(count, 16)
    assert ((starts > 0).sum(1) == 2).all() and set(starts.ravel()) == {0, 2, 4}
    assert (starts > 0).mean(0) == pytest.approx(2 / 16, abs=0.015)
    assert (starts == 4).sum() / (2 * count) == pytest.approx(0.1, abs=0.01)

    board, left = board_of([[0, 8, 0, 16]] * 4), literal("left")
    after = jax.jit(jax.vmap(lambda key: env.step(board, left, key)[0].tiles))(keys(count))
    assert (after[:, :, 2:] > 0).mean(0) == pytest.approx(1 / 8, abs=0.015)
    assert (after == 4).sum() / count == pytest.approx(0.1, abs=0.015)


@pytest.mark.parametrize(
    ("row", "expected", "points"),
    [([2, 2, 2, 2], [4, 4], 8), ([4, 0, 2, 2], [4, 4], 4), ([0, 8, 8, 8], [16, 8], 16)],
)
def test_a_tile_merges_once_and_from_the_wall(row, expected, points):
    board = board_of([row, *[[0] * 4] * 3])
    after, _ = Game2048().step(board, literal("Left"), jax.random.key(0))
    assert after.tiles[0, :2].tolist() == expected and after.score == points


@pytest.mark.parametrize(
    ("tiles", "done", "success"),
    [
        ([[1024, 1024], [8, 16]], True, True),
        ([[512, 512], [8, 16]], True, False),
        ([[1024, 1024], [2048, 16]], False, False),
    ],
)
def test_success_is_an_ending_with_2048(tiles, done, success):
    _, outcome = Game2048(size=2).step(board_of(tiles), literal("Left"), jax.random.key(0))
    assert (outcome.done, outcome.success) == (done, success)


def test_large_numbers_are_shown_whole_and_only_names_are_actions():
    env, config = Game2048(use_log_reward=False, max_actions=10**6), EpisodeConfig(9, 4)
    tiles = [[65536, 65536, 0, 0], *(2 ** np.arange(5, 17).reshape(3, 4)).tolist()]
    start = episode.start_from(env, board_of(tiles, 2_000_000))
    reply = literal("</think><answer>3 || 3(Left) || LEFT</answer>")
    after, result = jax.jit(episode.play_turn, static_argnums=(0, 1))(
        env, config, start, reply, jax.random.key(0)
    )
    assert to_string(result.actions) == "LEFT" and not result.valid
    board = plain.shown(after.state.tiles.tolist(), 2_131_072)
    assert f"Reward: 131072.00\n{board}\n" in to_string(episode.message(env, config, after))


def test_demonstrations_are_true_and_favour_no_way_or_order():
    env, count = Game2048(), 2**14
    boards = jax.tree.map(lambda x: x[:, -1], random_games(env, 512, 12)[0])
    pairs, said = [], []
    for tiles in boards.tiles.tolist() * (count // 512):
        pairs.append(tuple(plain.slid(tiles, way)[1] > 0 for way in ("Left", "Up")))
        ways = [way.lower() for way in plain.NAMES if plain.slid(tiles, way)[0] != tiles]
        said.append(f"{SAID[pairs[-1]]} can slide {' '.join(ways)};")
    boards = jax.tree.map(lambda x: x[np.arange(count) % 512], boards)
    shown = jax.jit(jax.vmap(lambda *x: env.demonstrate(*x, 2)))(boards, keys(count, 1))
    assert strings(shown.reasoning) == said
    first, second = (strings(jax.tree.map(lambda x, i=i: x[:, i], shown.actions)) for i in (0, 1))
    for in_rows, in_columns in [(True, False), (False, True), (True, True)]:
        ways = [way for way, own in zip(first, pairs, strict=True) if own == (in_rows, in_columns)]
        lean = 0.5 / 4 * (in_columns - in_rows)
        shares = [ways.count(way) / len(ways) for way in plain.NAMES]
        assert shares == pytest.approx([0.25 + lean, 0.25 - lean] * 2, abs=0.025)
    counts = collections.Counter(zip(first, second, strict=True))
    for a, b in itertools.product(plain.NAMES, repeat=2):
        share = 0.5 / 4 + 0.5 / 3 * (a != b)
        assert counts[a, b] / first.count(a) == pytest.approx(share, abs=0.025)


def test_score_and_largest_tile_are_measured_beside_a_game_without_them():
    specs = EnvSpec("Bandit", TAGS["Bandit"], 1), EnvSpec("game_2048", Game2048(size=2), 1)
    envs = DeviceVectorEnv(specs, 1, EpisodeConfig(), "any")
    episodes, _ = envs.reset(jax.random.key(0))
    board = jax.tree.map(lambda x: x[None], board_of([[2, 64], [8, 0]], 300))
    episodes = episodes._replace(state=(episodes.state[0], board))
    plainly = {"success": False, "num_actions": 0}
    assert envs.endings(episodes) == [plainly, plainly | {"final_score": 300, "max_tile": 64}]
    found = envs.outcomes(episodes).measures
    np.testing.assert_equal(
        jax.device_get(found), {"final_score": [np.nan, 300], "max_tile": [np.nan, 64]}
    )


def test_the_random_baseline_is_the_mean_of_the_scores_shown():
    config = ragen_jax.load_config("game_2048", {"eval.groups": 6, "eval.batch": 4})
    played = ragen_jax.evaluate(config, agent="random")
    last = (x["metadata"]["last_message"] for x in played.episodes)
    mean = np.mean([int(re.search(r"Current Score: (\d+)", x)[1]) for x in last])
    assert played.metrics["game_2048/final_score"] == pytest.approx(mean) and mean > 300
    assert build_eval_sets(config)[0].random_score() == pytest.approx(mean)
