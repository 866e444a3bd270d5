"""What every registered environment promises."""

import re

import jax
import numpy as np
import pytest

from ragen_jax.errors import InputError
from tests.envs.helpers import TAGS, keys, make_env, strings

FIRST_OBSERVATIONS = {
    "SimpleSokoban": r"#{6}(\n#[#_OXPS]{4}#){4}\n#{6}",
    "CoordSokoban": r"([#_OXPS]{6}\n){6}Target: .{6}\nBox: .{6}\nPlayer: .{6}",
    "LargerSokoban": r"#{8}(\n#[#_OXPS]{6}#){6}\n#{8}",
    "SokobanDifferentGridVocab": r"W{6}(\nW[W.GBA@]{4}W){4}\nW{6}",
    "FrozenLake": r"([_OGP]{4}\n){3}[_OGP]{4}",
    "CoordFrozenLake": r"([_OGP]{4}\n){4}Goal: .{6}\nPlayer: .{6}",
    **dict.fromkeys(["Bandit", "BanditTest", "BanditRev"], r"Arms:\n- \w+\n- \w+"),
    "Countdown": r"Numbers:(\n\d\d?){3,4}\nTarget: \d+",
    **dict.fromkeys(["SimpleSudoku", "MediumSudoku"], r"([.1-9][ \n]){80}[.1-9]"),
    "game_2048": r"Current 2048 Grid:(\nRow \d: \[([024], ){3}[024]\]){4}\n(\n.+){4}",
    "rubikscube": r"=== .+\nStep: 0/20\n(\n.{11}\[\w, \w\]\n \[\w, \w\]){6}\n\n.+\n.+\n\n.+",
}


@pytest.mark.parametrize("tag", TAGS)
def test_environment_conforms(tag):
    env = TAGS[tag]
    assert {env: tag}[make_env(tag)] == tag

    def probe(key):
        start = env.reset(key)
        action = env.random_action(start, key)
        spoilt = action._replace(data=action.data.at[0].set(ord("?")))
        actions = jax.tree.map(lambda *pair: jax.numpy.stack(pair), action, spoilt)
        moved, outcomes = jax.vmap(env.step, (None, 0, None))(start, actions, key)
        states = jax.tree.map(lambda a, b: b.at[1].set(a), start, moved)
        return jax.vmap(env.render)(states), jax.vmap(env.content_hash)(states), outcomes

    texts, hashes, outcomes = jax.device_get(jax.jit(jax.vmap(probe))(keys(64)))
    after, first = (strings(jax.tree.map(lambda x, i=i: x[:, i], texts)) for i in (0, 1))
    assert all(re.fullmatch(FIRST_OBSERVATIONS[tag], text) for text in first)
    assert len(set(first)) > 8
    assert not texts.data[np.arange(texts.capacity) >= texts.length[..., None]].any()
    assert all(c.isascii() or c in env.alphabet for c in "".join(after) + env.instruction)
    assert (outcomes.valid == [True, tag == "Countdown"]).all()  # where any answer is graded
    assert (outcomes.done | ~outcomes.success)[:, 0].all()

    shown = set(zip(after + first, hashes.T.ravel().tolist(), strict=True))
    assert len(shown) == len(set(after + first)) == len(np.unique(hashes))


@pytest.mark.parametrize(
    ("tag", "settings", "complaint"),
    [
        ("CordSokoban", {"rows": 7}, "Did you mean 'CoordSokoban'"),
        ("CoordSokoban", {"num_box": 2}, "Did you mean 'envs.CoordSokoban.num_boxes'"),
        ("CoordSokoban", {"num_boxes": 9}, "num_boxes is 9, but must be from 1 to 2"),
        ("CoordSokoban", {"rows": 3}, "rows is 3"),
        ("CoordSokoban", {"rows": "six"}, "rows is 'six', but must be a whole number"),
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
        ("Countdown", {"max_number": 215}, "from 2 to 214, for exact arithmetic"),
        ("Countdown", {"operators": "+^"}, "operators is"),
        ("Countdown", {"operators": "*"}, "lower max_number"),
        ("SimpleSudoku", {"size": 6}, "4 or 9"),
        ("SimpleSudoku", {"blanks": 81}, "blanks is 81"),
        ("game_2048", {"size": 1}, "size is 1, but must be from 2 to 8"),
        ("game_2048", {"two_prob": 90}, "two_prob is 90"),
        ("rubikscube", {"scramble_depth": 0}, "scramble_depth is 0"),
    ],
)
def test_bad_settings_are_named(tag, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        make_env(tag, **settings)
