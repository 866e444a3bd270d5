"""The presets of ALFWorld and TextWorld, from their settings to an update."""

import pytest

import ragen_jax
from ragen_jax.config.validation import validate

pytestmark = pytest.mark.filterwarnings("ignore:Alfworld. this is its smoke set")

# As small as gives a group whose rewards differ. An adapter keeps the checkpoint small.
BRIEF = {
    "model.dtype": "float32",
    "lora.rank": 4,
    "rollout.max_turns": 2,
    "rollout.max_reply": 8,
    "rollout.max_context": 768,
    "train.groups": 1,
    "train.steps": 1,
    "train.eval_first": False,
    "eval.groups": 1,
    "diagnostics.collapse_every": 0,
    "mesh.data": 1,
    "mesh.fsdp": 1,
}


@pytest.fixture(autouse=True)
def _own_place(tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))


@pytest.mark.full
@pytest.mark.parametrize(("preset", "tag"), [("alfworld", "Alfworld"), ("textworld", "TextWorld")])
def test_smollm2_makes_an_update(preset, tag, tmp_path):
    own = {"eval.tags": tag, "envs.TextWorld.games": 1, "envs.TextWorld.val_games": 1}
    config = ragen_jax.load_config(f"{preset}:smollm2-135m", BRIEF | own)
    last = ragen_jax.train(config, tmp_path / "run")[-1]
    assert last["train/grad_norm"] > 0 and last["train/log_prob_gap"] < 1e-2
    assert last["train/env_failed"] == last["train/too_long"] == 0
    assert last[f"val/{tag}/num_actions"] > 0


@pytest.mark.parametrize("size", ["1.5b", "7b"])
def test_grpo_and_strata_play_the_same_episodes(size):
    grpo, strata = (
        ragen_jax.load_config(f"{preset}:qwen2.5-{size}")
        for preset in ("alfworld", "strata_alfworld")
    )
    for config in (grpo, strata):
        validate(config)
        assert config.algorithm.estimator == "grpo"
        assert config.train.groups * config.train.group_size == 128
    assert strata.strata.enabled and not grpo.strata.enabled
    for section in ("rollout", "eval", "envs", "model", "filter"):
        assert grpo[section].to_dict() == strata[section].to_dict()
