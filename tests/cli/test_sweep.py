import json
import statistics
import subprocess
import threading
from pathlib import Path

import pytest

import ragen_jax
from ragen_jax.cli.main import main
from ragen_jax.config.loading import flatten, load_python_config
from ragen_jax.config.sweeps import read_sweep
from ragen_jax.errors import InputError
from ragen_jax.runs.folder import RunFolder
from ragen_jax.training import shares, sweep
from tests.cli.small_run import ROOT, SMALL, assert_refused, contents, records


@pytest.mark.parametrize("path", sorted(ROOT.glob("sweeps/*.yaml")), ids=lambda path: path.stem)
def test_the_bundled_sweeps_are_valid(path, capsys):
    assert main(["sweep", str(path), "--dry_run"]) == 0
    cases = [f"{case.study}: {case.name}" for case in read_sweep(path)[1]]
    assert len(cases) >= 3 and capsys.readouterr().out.splitlines()[:-1] == cases


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("seeds: [1\nx", "line 2"),
        ("seeds: 3", "seeds is 3"),
        ("seeds: [1]\nstudies:\n a:\n  cases:\n   b: {}\n   b: {}", "line 6: duplicate key b"),
        ("seeds: " + "[" * 2000, "nested over 32 deep"),
        ("seeds: &a [*a]", "over 20,000 values"),
        (
            "a: &a0 [x]\n" + "".join(f"a{n}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25)),
            "20,000",
        ),
        ("#" * 300_000, "is over 0.25 MB"),
        ("seeds: 2026-13-45", "not valid YAML"),
        ("seeds: [1]\nstudys: {}", "Did you mean 'studies'"),
        ("seeds: [1]\nconfig: bandit\nstudies: {a: {cases: {../b: {}}}}", "named with letters"),
        (
            "seeds: [1]\nconfig: bandit\nstudies: {a: {cases: {b: {train.steps: -1}}}}",
            "a, b: Setting",
        ),
        (
            "seeds: [1]\nconfig: sokoban\nstudies: {a: {cases: {b: {envs.CoordSokoban.rows: 2}}}}",
            "a, b: Sokoban setting rows",
        ),
    ],
    ids=lambda text: text[-30:],
)
def test_a_bad_sweep_is_refused(text, words, capsys):
    Path("mine.yaml").write_text(text)
    assert_refused(main(["sweep", "mine.yaml"]), capsys, "mine.yaml", words)


def planned(text):
    Path("mine.yaml").write_text(f"config: sokoban\n{text}")
    return sweep._plan(*read_sweep(Path("mine.yaml")), Path("out"))


def test_a_sweep_honours_what_its_file_says():
    cases = "{lora: {lora.rank: 2, seed.val: 5}, full: {train.steps: 0100}}"
    lora, full = planned(f"seeds: [08, 010]\nstudies: {{s: {{cases: {cases}}}}}")
    seeds = [(x.changes["seed.train"], x.changes["seed.val"]) for x in lora.jobs + full.jobs]
    assert seeds == [(8, 5), (10, 5), (8, 1008), (10, 1010)]
    assert full.case.settings["train.steps"] == 100
    assert full.jobs[0].start.changes["lora.rank"] == 0  # or its weights would be rounded


def test_cases_keep_their_names():
    rows = planned("seeds: [1]\nstudies: {no: {cases: {off: {}, on: {}, 0: {}, 1: {}, 1.10: {}}}}")
    assert [x.case.name for x in rows] == ["off", "on", "0", "1", "1.10"]
    assert rows[0].case.study == "no"


def test_a_sweep_takes_upstreams_files_and_keys():
    Path("mine").mkdir()
    Path("mine/lake.yaml").write_text(
        "defaults: [_3_frozen_lake]\nmodel_path: builtin\n"
        "actor_rollout_ref: {actor: {kl_loss_coef: 0.5}}\n"
        "critic: {optim: {lr: '${mul:${actor_rollout_ref.actor.optim.lr},2}'}}"
    )
    Path("mine/sweep.yaml").write_text(
        "seeds: [1]\nconfig: lake.yaml\nsettings:\n"
        "  {actor_rollout_ref.actor.use_kl_loss: true, actor_rollout_ref.actor.optim.lr: 5e-2}\n"
        "studies: {s: {cases: {a: {es_manager.train.env_configs.n_groups: [4], seed.val: 7}}}}"
    )
    ((case, (job,)),) = sweep._plan(*read_sweep(Path("mine/sweep.yaml")), Path("out"))
    assert (case.settings["train.groups"], case.settings["train.tags"]) == (4, ("CoordFrozenLake",))
    run = flatten(ragen_jax.load_config(case.config, job.changes))
    assert (run["algorithm.kl_coef"], run["optimizer.critic_rate"]) == (0.5, 0.1)
    differing = {name for name, value in run.items() if value != case.settings[name]}
    assert differing == {"model.path", "seed.train"}  # it keeps the built-in model's rates


def test_a_run_that_has_begun_keeps_its_warm_start():
    RunFolder("out/runs/s/a-1").write_settings({"model.path": "out/starts/earlier"})
    (row,) = planned("seeds: [1, 2]\nstudies: {s: {cases: {a: {}}}}")
    assert [x.changes["model.path"] == "out/starts/earlier" for x in row.jobs] == [True, False]


def test_a_run_that_has_begun_takes_no_other_rate():
    (row,) = planned("seeds: [1]\nstudies: {s: {cases: {a: {}}}}")
    RunFolder("out/runs/s/a-1").write_settings(row.case.settings | {"optimizer.actor_rate": 0.5})
    with pytest.raises(InputError, match=r"was run with optimizer\.actor_rate=0\.5"):
        sweep._is_finished(row.jobs[0])


def test_an_edited_file_makes_results_stale(monkeypatch):
    def command(folder, word, *_, changes):
        if word == "eval":
            (file := Path(changes["output.dir"], changes["output.filename"])).parent.mkdir(
                exist_ok=True
            )
            line = {"metadata": {"success": "." in Path("other.xsb").read_text()}}
            file.with_suffix(".jsonl").write_text(json.dumps(line))

    monkeypatch.setattr(sweep, "_command", command)
    for name in ("own.xsb", "other.xsb"):
        Path(name).write_text("#@$.#")
    study = "{cases: {a: {eval.levels: own.xsb}}, evaluations: {other: {eval.levels: other.xsb}}}"
    ((case, (job,)),) = planned(f"seeds: [1]\nstudies: {{s: {study}}}")
    (sweep._train(job) / "metrics.jsonl").write_text('{"step": 1}')
    assert sweep._is_finished(job) and sweep._measure(case, job) == {"other %": 100}
    Path("other.xsb").write_text("#@$#")
    assert sweep._measure(case, job) == {"other %": 0}
    Path("own.xsb").write_text("#@ $.#")
    with pytest.raises(InputError, match=r"before the file of eval\.levels, own\.xsb, was changed"):
        sweep._is_finished(job)


def test_a_custom_setting_that_comes_or_goes_makes_results_stale(monkeypatch):
    def job(settings):
        return planned(f"seeds: [1]\nstudies: {{s: {{cases: {{a: {settings}}}}}}}")[0].jobs[0]

    monkeypatch.setattr(sweep, "_command", lambda *_, changes: None)
    without, with_it = job("{}"), job("{custom.alpha: 2}")
    for ran, other in ((without, with_it), (with_it, without)):
        sweep._train(ran)
        assert sweep._is_finished(ran)
        with pytest.raises(InputError, match=r"was run with custom\.alpha="):
            sweep._is_finished(other)


def test_the_trained_cases_on_webshop_are_its_presets():
    cases = {case.name: case.settings for case in read_sweep(ROOT / "sweeps/strata.yaml")[1]}
    assert [x["eval.method"] for x in cases.values()] == ["react", "reflexion", "plain", "plain"]
    for name in ("grpo", "strata"):
        preset = flatten(load_python_config(f"{name}_webshop:qwen2.5-7b")[0])
        differing = {key for key, x in cases[name].items() if x != preset[key]}
        assert differing == (
            {"strata.encoder", "strata.max_reasoning"} if name == "grpo" else set()
        )


def test_every_arm_of_actions_a_turn_has_five_turns_worth():
    for name in ("findings", "ragen"):
        cases = read_sweep(ROOT / f"sweeps/{name}.yaml")[1]
        arms = [case.settings for case in cases if case.study == "actions_a_turn"]
        assert [x["envs.CoordSokoban.max_actions"] for x in arms] == [5, 10, 25, 35]


@pytest.mark.parametrize(
    ("gpus", "jobs", "given", "wanted"),
    [
        (4, 2, {}, [["0,1"], ["2,3"]]),
        (4, 3, {}, [["0"], ["1"], ["2"]]),
        (2, 2, {"CUDA_VISIBLE_DEVICES": "5,GPU-ab"}, [["5"], ["GPU-ab"]]),
        (2, 3, {}, [["0", "0.3750"], ["1", "0.3750"], ["0", "0.3750"]]),
        (1, 2, {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".9"}, [["0.4500", "0"], ["0.4500", "0"]]),
        (4, 1, {}, [[]]),
    ],
)
def test_jobs_divide_the_gpus_or_their_memory(gpus, jobs, given, wanted, monkeypatch):
    monkeypatch.setattr(shares, "_accelerators", lambda _: ("gpu", gpus))
    assert [list(share.values()) for share in shares.device_shares(jobs, given)] == wanted


def test_jobs_are_refused_on_a_tpu(monkeypatch):
    monkeypatch.setattr(shares, "_accelerators", lambda _: ("tpu", 4))
    with pytest.raises(InputError, match="--jobs=1"):
        shares.device_shares(2, {})


def test_the_devices_are_those_that_a_run_would_find():
    assert shares._accelerators({"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"}) == ("cpu", 3)


def test_runs_at_the_same_time_get_different_gpus(monkeypatch):
    both, seen = threading.Barrier(2, timeout=30), []

    def fail(command, env, **_):
        seen.append(env["CUDA_VISIBLE_DEVICES"])
        both.wait()
        return subprocess.CompletedProcess(command, 1)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(shares, "_accelerators", lambda _: ("gpu", 2))
    monkeypatch.setattr(subprocess, "run", fail)
    studies = {"a": {"cases": {"b": {"train.steps": 0}}}}
    Path("mine.yaml").write_text(
        json.dumps({"seeds": [1, 2], "config": "bandit", "studies": studies})
    )
    assert main(["sweep", "mine.yaml", "--jobs=2"]) == 2
    assert sorted(seen) == ["0", "1"]


@pytest.mark.full
def test_a_sweep_shares_runs_tabulates_and_resumes(capsys):
    settings = SMALL | {"train.steps": 1, "diagnostics.collapse_every": 0}
    second = {
        "cases": {"same": {}, "again": {}},
        "evaluations": {"reversed": {"eval.tags": ["BanditRev"]}},
    }
    studies = {"first": {"cases": {"base": None}}, "second": second}
    output = Path("runs/mine")

    def sweep(*flags, changes=()):
        top = {"seeds": [1, 2], "config": "bandit", "settings": settings | dict(changes)}
        Path("mine.yaml").write_text(json.dumps(top | {"studies": studies}))
        return main(["sweep", "mine.yaml", *flags])

    assert sweep("--studies", "second") == 0
    assert len(list(output.rglob("metrics.jsonl"))) == 3  # one warm start, and a run a seed
    ends = [records(output / f"runs/first/base-{seed}")[-1]["train/entropy"] for seed in (1, 2)]
    tables = (output / "results.md").read_text()
    assert tables.count(f"{statistics.mean(ends):.3f} ± {statistics.stdev(ends):.3f}") == 3
    assert "| again | Bandit | +0.0 points, 95% interval -" in tables
    assert main(["compare", f"--sweep={output}", "base", "second/same"]) == 0
    assert "reversed %" in tables and "base (2 seeds)" in (output / "second.html").read_text()
    before = contents(output)
    assert sweep() == 0 and contents(output) == before
    for stale in ({"eval.groups": 16}, {"train.steps": 0}):
        assert_refused(sweep(changes=stale), capsys, f"was run with {next(iter(stale))}=")
    assert contents(output) == before
