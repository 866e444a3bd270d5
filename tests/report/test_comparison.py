"""`compare`: its interval against simulation and SciPy, and what it pairs."""

import json
import math

import numpy as np
import pytest
from scipy import stats

import ragen_jax
from ragen_jax.cli.main import main
from ragen_jax.report.comparison import compare_sides
from ragen_jax.report.sides import Played, Seed
from tests.cli.small_run import assert_refused
from tests.report.samples import write_episodes, write_run


def simulated(rng, seeds, levels, size, skill, spread, own_levels, matched):
    """Equal agents. Each finds other levels hard, and each seed trains to another skill."""
    hardness = rng.normal(0, 1.5, (max(seeds), levels))
    sides = []
    for count in seeds:
        tastes, side = rng.normal(0, 1, hardness.shape), []
        for seed in range(count):
            which = seed * own_levels
            odds = skill + rng.normal(0, spread) + tastes[which] - hardness[which]
            wins = rng.random((levels, size)) < 1 / (1 + np.exp(-odds[:, None]))
            played = {
                (f"{which}-{at}", 0): [Played("", x, 0) for x in row]
                for at, row in enumerate(wins.tolist())
            }
            side.append(Seed(None, "", seed if matched else None, {"Tag": played}, 0))
        sides.append(side)
    return sides


@pytest.mark.parametrize(
    "case",
    [
        ((1, 1), 256, 1, 0, 0, False, False),
        ((1, 1), 32, 8, 0, 0, False, False),
        ((1, 1), 128, 1, -3, 0, False, False),
        ((3, 3), 64, 1, 0, 0.5, True, True),
        ((3, 3), 64, 1, 0, 0, True, True),
        ((5, 5), 64, 1, 0, 0.5, False, True),
        ((4, 3), 64, 1, 0, 0.5, False, False),
    ],
    ids=["plain", "groups", "rare wins", "a sweep", "steady seeds", "shared levels", "unmatched"],
)
def test_the_interval_covers_zero_for_equal_agents(case):
    rng = np.random.default_rng(18)
    found = [compare_sides(*simulated(rng, *case))[0] for _ in range(1000)]
    print(covered := sum(x.low <= 0 <= x.high for x in found))
    assert 930 <= covered <= 970


def lines(outcomes, tag="Tag", **more):
    return [
        {
            "custom_id": f"traj_{at}",
            "messages": [],
            "metadata": {"tag": tag, "start": start, "success": won, "total_reward": 0} | more,
        }
        for at, (start, won) in enumerate(outcomes)
    ]


def rewarded(path, rewards):
    each = [lines([(f"s{at}", None)], total_reward=x)[0] for at, x in enumerate(rewards)]
    return write_episodes(path, each)


def test_without_a_verdict_it_is_the_paired_t_interval_of_the_rewards(tmp_path):
    a, b = np.random.default_rng(0).normal(size=(2, 12))
    (found,) = ragen_jax.compare(rewarded(tmp_path / "a", a), rewarded(tmp_path / "b", b))
    assert found.metric == "reward" and found.difference == pytest.approx((b - a).mean())
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(b, a).confidence_interval())


def test_levels_are_paired_by_their_start_and_listed(tmp_path, capsys):
    a = lines([("p", True), ("q", False), ("r", False), ("s", True), ("t", True), ("u", False)])
    b = lines([("r", True), ("q", True), ("p", False), ("s", True), ("v", True)])
    b += lines([("t", None)], request_failed=True) + lines([("u", None)])
    files = [str(write_episodes(tmp_path / f"{n}.jsonl", x)) for n, x in enumerate((a, b))]
    assert main(["compare", *files, f"--output={tmp_path / 'out.json'}"]) == 0
    printed = capsys.readouterr().out
    assert "on 4 levels in common, and 3 that a side lacks" in printed and "2 left out" in printed
    assert "B - A  +25.0 points" in printed and "could be chance" in printed
    assert "Only A solves 1 level(s): traj_0\n" in printed
    (found,) = json.loads((tmp_path / "out.json").read_text())["tags"]
    assert (found["a"], found["b"], found["high"]) == (0.5, 0.75, 1.0)
    assert [x["start"] for x in found["only_b"]] == ["r", "q"]
    status = main(["compare", *files, f"--output={files[0]}", "--overwrite"])
    assert_refused(status, capsys, "is an input")


def test_a_game_that_always_starts_alike_has_a_level_a_group(tmp_path):
    a, b = (
        write_episodes(tmp_path / str(n), lines([("same", at < n) for at in range(100)]))
        for n in (50, 80)
    )
    (found,) = ragen_jax.compare(a, b)
    assert found.levels == 100 and found.low == pytest.approx(
        0.3 - 1.984 * math.sqrt(0.0022), abs=1e-3
    )


@pytest.fixture
def runs(tmp_path):
    """Each seed has levels of its own, as in a sweep. `snr` wins 1, 2 and 3 more of ten."""
    for seed in (1, 2, 3):
        for recipe, wins in (("dapo", 2 * seed), ("snr", 3 * seed)):
            run = write_run(tmp_path / f"{recipe}-{seed}", 0, recipe=recipe, **{"seed.train": seed})
            (run / "rollouts").mkdir()
            played = lines([(f"{seed}-{at}", at < wins) for at in range(10)])
            write_episodes(run / "rollouts/latest.jsonl", played)
            run.with_suffix(".log").write_text("What it printed.")
    return tmp_path


def test_seeds_are_matched_by_pattern_list_or_sweep_case(runs, capsys):
    (found,) = ragen_jax.compare(runs / "dapo-*", [runs / f"snr-{seed}" for seed in (3, 1, 2)])
    low, high = stats.ttest_1samp([0.1, 0.2, 0.3], 0).confidence_interval()
    assert (found.seeds, found.levels, len(found.only_b)) == ((3, 3), 30, 6)
    assert low - 0.01 < found.low < low and high < found.high < high + 0.01
    (runs / "cases.json").write_text(
        '{"format_version": 1, "cases": {"s/none": ["dapo-1", "dapo-2", "dapo-3"], '
        '"s/snr": ["snr-1", "snr-2", "snr-3"]}}'
    )
    assert main(["compare", f"--sweep={runs}", "none", "s/snr"]) == 0
    assert f"+20.0 points, 95% interval {100 * found.low:+.1f} to" in capsys.readouterr().out


def test_a_run_from_scratch_and_one_from_another_run_are_not_seeds(runs):
    write_run(runs / "snr-2", 0, recipe="snr", **{"model.path": str(runs / "dapo-1")})
    with pytest.raises(ragen_jax.InputError, match=r"differ in model\.path"):
        ragen_jax.compare(runs / "dapo-*", runs / "snr-*")


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (".", "snr-1", "so they are not seeds"),
        ("dapo-1", "snr-2", "no level in common"),
        ("dapo-1", "grpo-*", "No run or rollout file matches"),
        ("dapo-1", "missing", "does not exist"),
        ("dapo-1", "snr-1/metrics.jsonl", "line 1: metadata.success"),
    ],
)
def test_what_cannot_be_compared_is_refused(runs, capsys, a, b, words):
    assert_refused(main(["compare", str(runs / a), str(runs / b)]), capsys, words)
