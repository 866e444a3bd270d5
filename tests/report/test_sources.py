import pytest

from ragen_jax.cli.main import main
from ragen_jax.report import sources
from ragen_jax.report.curves import gather_curves
from ragen_jax.report.sources import find_sources
from tests.cli.small_run import assert_refused
from tests.report.samples import episode, write_episodes, write_run


def test_runs_that_differ_only_in_seed_go_together(tmp_path):
    for seed in (11, 12):
        write_run(tmp_path / f"snr-seed{seed}", 0.5, recipe="snr", **{"seed.train": seed})
    write_run(tmp_path / "usual", 0.75)
    snr, usual = gather_curves(find_sources([tmp_path]).runs)
    assert (snr["label"], usual["label"]) == ("snr (2 seeds)", "usual")
    assert snr["settings"].startswith("recipe=snr") and len(snr["seeds"]) == 2
    (series,) = usual["seeds"]
    assert series["val/CoordSokoban/success"] == [(0, 0.25), (2, 0.75)]
    assert series["train/grad_norm"] == [(2, 3)]
    assert series["plane/information"] == [(1, 0.5), (2, 0.5)]


def test_runs_from_different_starts_stay_apart(tmp_path):
    for number, width in enumerate([32, 32, 64]):
        start = write_run(tmp_path / f"start{number}", 0.5, **{"builtin.width": width})
        (start / "architecture.json").write_text("{}")
        write_run(tmp_path / f"runs/tuned{number}", 0.5, **{"model.path": str(start)})
    both, other = gather_curves(find_sources([tmp_path / "runs"]).runs)
    assert (both["label"], other["settings"]) == ("tuned (2 seeds)", "start.builtin.width=64")


def test_a_run_and_its_checkpoints_count_once(tmp_path):
    run = write_run(tmp_path / "run", 0.5)
    (run / "architecture.json").write_text("{}")
    steps = [run / "checkpoints" / step for step in ("0", "2")]
    for step in steps:
        step.mkdir(parents=True)
    runs = find_sources([run, *steps]).runs
    assert [x.path for x in runs] == [run.resolve()]
    assert [x["label"] for x in gather_curves(runs)] == ["run"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ({"metadata": {}}, ["messages"]),
        (episode() | {"metadata": {"success": "yes"}}, ["success"]),
        (episode() | {"metadata": {"success": True}}, ["total_reward"]),
        (episode() | {"format_version": 2}, ["Upgrade"]),
    ],
)
def test_a_bad_episode_is_reported_with_its_line(tmp_path, capsys, line, words):
    write_episodes(tmp_path / "a.jsonl", [episode(), line])
    assert_refused(main(["report", str(tmp_path)]), capsys, "a.jsonl, line 2", *words)
    assert not (tmp_path / "report.html").exists()


def test_a_folder_with_nothing_to_show_is_refused(tmp_path, capsys):
    assert_refused(main(["report", f"--rollout_path={tmp_path}"]), capsys, "holds no run")


def test_a_long_runs_episodes_are_thinned_evenly(tmp_path, monkeypatch):
    (saved := write_run(tmp_path / "run", 0.5) / "rollouts/train").mkdir(parents=True)
    for step in range(1, 102):
        size = write_episodes(saved / f"{step}.jsonl", [episode()]).stat().st_size
    monkeypatch.setattr(sources, "_SAMPLED_BYTES", 5 * size)
    found = sources.find_sources([tmp_path / "run", saved / "7.jsonl"]).rollouts
    assert sorted(int(x.stem) for x in found) == [1, 7, 26, 51, 76, 101]
    assert set(found.values()) == {"run: training"}
