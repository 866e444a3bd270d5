"""A run that a released preset began goes on with its own settings."""

import json
from pathlib import Path

import pytest

from ragen_jax.config.former import own_settings
from ragen_jax.config.loading import apply, flatten, load_python_config
from ragen_jax.config.origins import FLAG
from ragen_jax.config.stored import from_stored

# The defaults of release 4d6820c, and what each of its presets changed.
RELEASED = json.loads((Path(__file__).parents[1] / "stored/presets_1.json").read_text())
DEFAULTS = RELEASED.pop("defaults")
WITHOUT_EFFECT = {"recipe", "train.micro_batch"}


def stored_by(preset):
    return flatten(from_stored(DEFAULTS | RELEASED[preset]))


@pytest.mark.parametrize("preset", RELEASED)
def test_the_same_command_resumes_with_the_released_settings(preset):
    config, stored = load_python_config(preset)[0], stored_by(preset)
    resumed = flatten(config) | own_settings(config, stored)
    assert {name for name in stored if resumed[name] != stored[name]} <= WITHOUT_EFFECT


def test_a_flag_and_another_value_are_not_taken_for_a_change_of_ours():
    preset = "strata_sokoban:qwen2.5-0.5b"
    config = apply(load_python_config(preset)[0], {"rollout.window": 4}, FLAG)
    kept = own_settings(config, stored_by(preset) | {"strata.max_reasoning": 64})
    assert "strata.encoder" in kept and not {"rollout.window", "strata.max_reasoning"} & kept.keys()


def test_what_a_program_assigns_is_not_taken_for_a_change_of_ours():
    config = load_python_config("sokoban")[0]
    config.train.steps = 1000
    kept = own_settings(config, stored_by(next(x for x in RELEASED if x.startswith("sokoban"))))
    assert kept["train.groups"] == 16 and "train.steps" not in kept
