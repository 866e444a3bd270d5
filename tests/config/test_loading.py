from pathlib import Path

import pytest

from ragen_jax.config.defaults import default_config
from ragen_jax.config.loading import apply, flatten, load_config
from ragen_jax.config.validation import validate, validate_batch
from ragen_jax.config.variants import VARIANTS
from ragen_jax.errors import InputError

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.py")), ids=lambda path: path.stem)
def test_every_preset_is_valid_in_every_variant(path, variant):
    config, name = load_config(f"{path}:{variant}")
    validate(config)
    validate_batch(config, shards=4)
    assert name == f"{path.stem}-{variant}"
    assert variant.removesuffix("-lora") in config.model.path.lower()


def test_text_is_read_as_the_settings_type():
    changes = {
        "algorithm.kl_coef": "1e-3",
        "train.tags": "('Bandit', 'FrozenLake')",
        "eval.tags": "Bandit,FrozenLake",
        "rollout.enable_think": "False",
    }
    read = flatten(apply(default_config(), changes))
    tags = ("Bandit", "FrozenLake")
    assert [read[name] for name in changes] == [0.001, tags, tags, False]


def test_a_recipe_sets_its_settings_and_single_settings_override_it():
    config = apply(load_config("sokoban")[0], {"algorithm.kl_coef": "0.5", "recipe": "starpo"})
    assert (config.filter.strategy, config.filter.value) == ("top_p", 1.0)
    assert (config.algorithm.clip_high, config.algorithm.kl_coef) == (0.2, 0.5)
    config.recipe = "snr"  # as a config file would
    assert (config.filter.value, config.filter.include_zero) == (0.9, False)
    assert apply(default_config(), {"recipe": "starpo_s"}) == default_config()


def test_a_config_file_may_have_a_bom_and_crlf(tmp_path):
    source = (ROOT / "configs/bandit.py").read_text()
    (tmp_path / "mine.py").write_text(source, encoding="utf-8-sig", newline="\r\n")
    assert load_config(str(tmp_path / "mine.py"))[0] == load_config("bandit")[0]


def test_a_mistake_in_a_config_file_names_its_line(tmp_path):
    (tmp_path / "mine.py").write_text("def get_config():\n    return missing\n")
    with pytest.raises(InputError, match=r"mine\.py, line 2: NameError"):
        load_config(str(tmp_path / "mine.py"))


def test_the_manual_names_every_setting():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    names = (name for name in flatten(default_config()) if not name.startswith("envs."))
    assert [name for name in names if f"`{name}`" not in manual] == []
