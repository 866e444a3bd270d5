"""Whole folders of upstream's kind, from the command line and from Python."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import ragen_jax
from ragen_jax.cli import settings
from ragen_jax.cli.main import main, parse
from ragen_jax.config.loading import flatten
from ragen_jax.errors import InputError
from ragen_jax.runs.folder import RunFolder
from ragen_jax.training.resume import resume
from tests.cli.small_run import ROOT, assert_refused

pytestmark = pytest.mark.filterwarnings("ignore:These keys", "ignore:trainer.resume_from_path")

A, R = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
BASE = """\
defaults: [ppo_trainer, envs]
model_path: some/model
actor_rollout_ref:
  model: {path: "${model_path}"}
  rollout:
    temperature: 1
    rollout_filter_value: 1.0
    gradient_analysis_num_buckets: 6
    val_kwargs: {temperature: 0.5}
trainer: {max_actor_ckpt_to_keep: 1, gradient_analysis_only: false}
agent_proxy: {max_context_window: 3}
es_manager: {train: {env_configs: {tags: [SimpleSudoku], n_groups: [8]}}}
"""
ENVS = """\
custom_envs:
  Picture: {env_type: sokoban, env_config: {render_mode: rgb_array}}
  Room: {env_type: spatial}
  Small: {env_type: sudoku, max_workers: 2, env_config: {grid_size: 4}}
  SimpleSudoku: {env_config: {render_format: with_feedback}}
"""


@pytest.fixture(autouse=True)
def _own_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))


def write(**files):
    Path("config").mkdir(exist_ok=True)
    for name, text in ({"base": BASE, "envs": ENVS} | files).items():
        Path(f"config/{name}.yaml").write_text(text)


def read(*arguments, command="train"):
    return settings.read(parse([command, *arguments])).config


def test_an_edited_file_in_config_counts_by_every_route():
    write(
        _2_sokoban="defaults: [base]\nalgorithm: {lam: 0.5}", ppo_trainer="algorithm: {gamma: 0.25}"
    )
    config = read("--config-name", "_2_sokoban", "agent_proxy.max_turn=2")
    assert (config.algorithm.lam, config.algorithm.gamma) == (0.5, 0.25)
    for name in ("_2_sokoban", "config/_2_sokoban.yaml", Path("config/_2_sokoban.yaml")):
        assert ragen_jax.load_config(name, {"agent_proxy.max_turn": 2}) == config
    assert read("--config=_2_sokoban", "--config.agent_proxy.max_turn=2") == config


def test_a_file_that_is_not_read_is_named():
    write()
    with pytest.warns(UserWarning, match=r"config/(base|envs)\.yaml is not read: _1_bandit"):
        assert read("--config-name", "_1_bandit").train.tags == ("Bandit",)


def test_keys_without_effect_are_listed_once_with_their_reasons():
    write()
    with pytest.warns(UserWarning) as notices:
        config = read("--config-name", "base")
    (notice,) = (str(x.message) for x in notices)
    for words in ("render_format (the board", "max_context_window (the full", "ckpt_to_keep (the"):
        assert notice.count(words) == 1
    assert "custom_envs.Picture, custom_envs.Room (not played" in notice
    assert "Small" not in notice and "Picture" not in config.envs and config.envs.Small.size == 4
    assert config.rollout.window == -1


@pytest.mark.parametrize(("tag", "words"), [("Picture", "text only"), ("Room", "the types here")])
def test_a_tag_is_checked_once_it_is_played(capsys, tag, words):
    write()
    assert_refused(
        main(["config", "--config-name=base", f"--config.eval.tags={tag}"]), capsys, words
    )


@pytest.mark.parametrize(
    ("tag", "nearest"),
    [
        ("SimpleSokobn: {max_tokens: 5}", "SimpleSokoban"),
        ("SimpleSokoban: {env_config: {num_boxs: 2}}", "num_boxes"),
    ],
)
def test_a_slip_is_refused_though_its_tag_is_not_played(tag, nearest):
    Path("a.yaml").write_text(f"custom_envs: {{{tag}}}")
    with pytest.raises(InputError, match=f"Did you mean '.*{nearest}'"):
        read("--config=a.yaml")


def test_verls_own_keys_are_listed_and_a_slip_among_them_is_refused():
    write(ppo_trainer="defaults: [{data@data: legacy}, _self_]\ndata: {prompt_key: prompt}")
    with pytest.warns(UserWarning, match=r"data\.prompt_key.*taken to be verl's own"):
        read("--config-name", "base")
    write(ppo_trainer="algorithm: {gammma: 0.5}")
    with pytest.raises(InputError, match=r"mean 'algorithm\.gamma'"):
        read("--config-name", "base")


def test_what_is_typed_overrides_the_files():
    write()
    assert read("--config-name=base", command="eval").eval.temperature == 0.5
    assert (
        read("--config-name=base", f"{R}.temperature=0.7", command="eval").eval.temperature == 0.7
    )
    assert read("--config-name=base", f"{R}.rollout_filter_ratio=0.25").filter.value == 0.25
    assert read("--config-name=base", "--config.recipe=snr").filter.value == 0.9
    assert read("--config-name=base", "--config.train.tags=Bandit,Small").train.shares == ()


def test_grpo_without_the_std_still_takes_the_mean_of_tokens():
    keys = {"algorithm.adv_estimator": "grpo", "algorithm.norm_adv_by_std_in_grpo": False}
    for name in ("_2_sokoban", "sokoban"):
        algorithm = ragen_jax.load_config(name, keys).algorithm
        assert (algorithm.estimator, algorithm.aggregation) == ("dr_grpo", "token-mean")


def test_a_stored_run_keeps_what_a_name_meant():
    earlier = {"algorithm.aggregation": "auto", "early_stop.empty_steps": 0, "train.save_every": 50}
    (folder := RunFolder("run")).write_settings(flatten(ragen_jax.load_config("base", earlier)))
    resumed = flatten(resume(ragen_jax.load_config("base"), folder)[0])
    assert earlier.items() <= resumed.items()
    asked = ragen_jax.load_config("base", {"trainer.save_freq": 100})
    assert resume(asked, folder)[0].train.save_every == 100


def test_resume_modes(capsys):
    for step in (5, 10):
        Path(f"run/checkpoints/{step}").mkdir(parents=True)
    Path("run/config.json").touch()
    command = ["config", "--config-name=base", "trainer.default_local_dir=run"]
    assert_refused(main([*command, "trainer.resume_mode=disable"]), capsys, "run holds a run")
    command += ["trainer.resume_mode=resume_path"]
    assert_refused(main([*command, "trainer.resume_from_path=run/checkpoints/5"]), capsys, "latest")
    assert read(*command[1:], "trainer.resume_from_path=run/checkpoints/10") == read(command[1])


def test_references_that_multiply_are_refused():
    chain = "".join(f"  a{n + 1}: ${{hydra.a{n}}}${{.a{n}}}\n" for n in range(60))
    Path("a.yaml").write_text(f"hydra:\n  a0: x\n{chain}model_path: ${{hydra.a60}}")
    with pytest.raises(InputError, match="over 100 references"):
        read("--config=a.yaml")


def test_a_window_takes_effect_where_the_full_context_may_overflow():
    write(long="defaults: [base]\nagent_proxy: {max_turn: 10}")
    with pytest.warns(UserWarning, match="10 turns may not fit in 3600 tokens, so .*_window"):
        rollout = read("--config-name=long").rollout
    assert (rollout.context_mode, rollout.window) == ("limited_multi_turn", 3)
    for typed in ("agent_proxy.max_turn=9", "agent_proxy.context_window_mode=full"):
        rollout = read("--config-name=long", typed).rollout
        assert (rollout.context_mode, rollout.window) == ("full", -1)


def test_config_says_where_each_setting_came_from(capsys):
    Path("mine.py").write_text(
        "import ragen_jax\n\ndef get_config():\n    config = ragen_jax.load_config('sokoban')\n"
        "    config.train.epochs = 3\n    return config\n"
    )
    flags = "--config.recipe=snr", "--config.seed.val=4", "trainer.save_freq=2", "--dry_run"
    assert main(["config", "--config=mine.py", *flags]) == 0
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert lines >= {
        "algorithm.gamma = 1.0",
        "train.minibatch = 32 # variant builtin",
        "train.steps = 360 # preset sokoban",
        "train.epochs = 3 # file mine.py",
        "filter.value = 0.9 # recipe snr",
        "seed.val = 4 # flag",
        "train.save_every = 2 # flag trainer.save_freq",
    }
    write()
    assert main(["config", "--config-name=base"]) == 0
    assert (
        "# file config/base.yaml, line 4: actor_rollout_ref.model.path" in capsys.readouterr().out
    )
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("config --config=countdown", 0),
        ("config --config-name _9_search", 0),
        ("config --config=sokoban --levels=missing.xsb", 2),
        ("config --config=search --config.envs.SearchQA.passages=0", 2),
        ("config --config=sokoban --dry_run --target=h1000", 2),
        ("train --config=sokoban --config.train.stepz=1", 2),
        ("train --config=sokoban --config.envs.CoordSokoban.rows=2", 2),
        ("eval --config-name eval model_pth=a", 2),
    ],
)
def test_settings_are_checked_without_jax(words, status):
    program = (
        "import sys; from ragen_jax.cli.main import main; status = main(sys.argv[1:]); "
        "sys.exit(9 if 'jax' in sys.modules else status)"
    )
    command = [sys.executable, "-c", program, *words.split()]
    assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode == status


def test_each_of_upstreams_own_files(reference):
    """And its name means the same without the file, but for its prompts and how it is batched."""
    folder = reference / "upstream/config"
    names = [file.stem for file in folder.glob("*.yaml") if file.stem != "envs"]
    assert len(names) == 18
    for name in names:
        assert main(["config", f"--config-dir={folder}", "--config-name", name]) == 0
        theirs = flatten(ragen_jax.load_config(folder / f"{name}.yaml"))
        played = tuple(f"envs.{tag}." for tag in (*theirs["train.tags"], *theirs["eval.tags"]))
        own = "custom_instruction", "token_hint", "micro_batch", "shares", "wandb.project"
        differing = {
            key: (value, theirs[key])
            for key, value in flatten(ragen_jax.load_config(name)).items()
            if value != theirs[key]
            and (key.startswith(played) or not key.startswith("envs."))
            and not key.endswith(own)
        }
        if name == "eval_webshop":  # which names a checkpoint that is to be filled in
            del differing["model.path"]
        assert differing == {}, name


def test_each_override_of_upstreams_scripts(reference):
    folder, last = reference / "upstream", {}
    for line in (folder / "script_overrides.txt").read_text().split():
        assert main(["config", "--config-name=_2_sokoban", line.replace("<varies>", "1")]) == 0, (
            line
        )
        last[line.partition("=")[0]] = line.replace("<varies>", "1")
    del last["es_manager.val.env_groups"]  # the scripts pair each with its own n_groups
    assert main(["config", f"--config={folder}/config/_2_sokoban.yaml", *last.values()]) == 0
