"""What every registered environment promises, checked on one batch that mixes them all."""

import re

import jax
import numpy as np
import pytest

from ragen_jax.envs.arena import Arena, Rules, Task
from ragen_jax.envs.registry import TAGS, make_env
from ragen_jax.errors import InputError
from ragen_jax.text.span import resize
from tests.envs.helpers import keys, quick_jit, strings

GROUPS, GROUP_SIZE = 4, 2
ARENA = Arena(
    tuple(Task(tag, env, GROUPS) for tag, env in TAGS.items()), GROUP_SIZE, Rules(), "any"
)


@pytest.fixture(scope="module")
def turns():
    """Five turns, alternately random and demonstrated: (before, message, reply, result, after)."""

    def turn(episodes, index):
        row_keys = keys(ARENA.rows, index + 1)
        written = ARENA.random_replies(episodes, row_keys), ARENA.demonstrate(episodes, row_keys)
        random, shown = (resize(text, written[1].capacity) for text in written)
        reply = jax.tree.map(lambda a, b: jax.lax.select(index % 2 == 0, a, b), random, shown)
        after, result = ARENA.act(episodes, reply, keys(ARENA.rows, index + 100))
        return after, (episodes, ARENA.observe(episodes), reply, result, after)

    play = quick_jit(
        lambda group_keys: jax.lax.scan(turn, ARENA.reset(group_keys), np.arange(5))[1]
    )
    played = jax.device_get(play(keys(ARENA.groups)))
    return [jax.tree.map(lambda leaf, index=index: leaf[index], played) for index in range(5)]


@pytest.mark.parametrize("tag", TAGS)
def test_environment_conforms(tag, turns):
    env, task = TAGS[tag], list(TAGS).index(tag)
    rows = np.flatnonzero(np.repeat(ARENA.group_tasks, GROUP_SIZE) == task)
    assert {env: tag}[make_env(tag)] == tag

    first = np.array(strings(turns[0][1]))[rows].reshape(GROUPS, GROUP_SIZE)
    assert (first == first[:, :1]).all()
    assert len(set(first[:, 0])) > 1

    for before, messages, replies, result, after in turns:
        assert not messages.data[np.arange(messages.capacity) >= messages.length[:, None]].any()
        for row in rows[~before.done[rows]]:
            message, reply = strings(messages)[row], strings(replies)[row]
            assert message == message.strip() and "\n\n" not in message
            assert message.endswith(f"Actions left: {env.max_actions - before.num_actions[row]}")
            assert all(c.isascii() or c in env.alphabet for c in message + reply)
            assert re.fullmatch(r"[^<]*</think><answer>[^<]+</answer>", reply)
            assert result.valid[row] and result.penalty[row] == 0
            assert result.think_length[row] == reply.encode().index(b"</think>")
            assert after.num_actions[row] > before.num_actions[row]
            assert after.done[row] or not after.success[row]
    assert turns[-1][-1].done[rows].all()


def test_a_mixed_batch_gives_each_task_its_own_rows(turns):
    messages = np.array(strings(turns[0][1])).reshape(len(TAGS), -1)
    shapes = {
        "SimpleSokoban": r"([#_OXPS]{6}\n){6}",
        "CoordSokoban": r"([#_OXPS]{6}\n){6}Target: .{6}\nBox: .{6}\nPlayer: .{6}\n",
        "LargerSokoban": r"([#_OXPS]{8}\n){8}",
        "SokobanDifferentGridVocab": r"([W.GBA@]{6}\n){6}",
        "FrozenLake": r"([_OGP]{4}\n){4}",
        "CoordFrozenLake": r"([_OGP]{4}\n){4}Goal: .{6}\nPlayer: .{6}\n",
        "BanditTest": r"(\w+\n){2}",
    }
    for tag, shape in shapes.items():
        for message in messages[list(TAGS).index(tag)]:
            assert re.fullmatch(shape + r"Actions left: \d+", message)
    assert ARENA.alphabet == "√"


@pytest.mark.parametrize(
    ("tag", "settings", "complaint"),
    [
        ("CordSokoban", {}, "Did you mean 'CoordSokoban'"),
        ("CoordSokoban", {"num_box": 2}, "Did you mean 'num_boxes'"),
        ("CoordSokoban", {"num_boxes": 9}, "num_boxes is 9, but must be from 1 to 2"),
        ("CoordSokoban", {"rows": 3}, "rows is 3"),
        ("CoordSokoban", {"rows": "6"}, "rows is '6', but must be of type int"),
        ("LargerSokoban", {"search_depth": 3}, "search_depth is 3"),
        ("CoordSokoban", {"symbols": "# OCXPS"}, "7 distinct visible characters"),
        ("CoordSokoban", {"symbols": "##OCXPS"}, "7 distinct visible characters"),
        ("FrozenLake", {"observation_format": "image"}, "grid, coord, grid_coord"),
        ("FrozenLake", {"success_rate": 1.5}, "success_rate is 1.5"),
        ("FrozenLake", {"ice_probability": 0}, "ice_probability is 0"),
        ("FrozenLake", {"max_actions": 0}, "max_actions is 0"),
        ("Bandit", {"arms": "Teacher, Trader"}, "pairs of distinct names"),
        ("Bandit", {"arms": "Teacher/teacher"}, "pairs of distinct names"),
        ("Bandit", {"risky_probability": -1}, "risky_probability is -1"),
    ],
)
def test_bad_settings_are_named(tag, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        make_env(tag, **settings)
