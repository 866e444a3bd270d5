"""`eval` and `export`, on a very small run with LoRA."""

import json
import pickle
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from ragen_jax.cli.main import main
from ragen_jax.evaluation.models import open_model
from ragen_jax.runs.checkpoints import Checkpoints, saved_steps
from ragen_jax.runs.logs import best_steps
from tests.cli.small_run import assert_refused, records, train

pytestmark = pytest.mark.full

MAPS = "SFG\nFFF\n\nSF\nFG\n\nSFFF\nFHFF\nFFFG\n\nGS\nFH\n"
RUN = {
    "warm_start.steps": 120,
    "lora.rank": 2,
    "train.steps": 2,
    "train.save_every": 1,
    "train.eval_every": 1,
    "eval.tags": "CoordFrozenLake",
    "eval.group_size": 4,
    "eval.temperature": 1.3,
    "diagnostics.collapse_every": 0,
}
FIXED = ["--config.mesh.fsdp=1", "--config.output.append_timestamp=false"]
WRITTEN = Path("results/eval/val_rollouts.jsonl")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It was trained on a file that is now gone."""
    folder = tmp_path_factory.mktemp("lake")
    (folder / "maps.txt").write_text(MAPS)
    assert train(folder / "run", RUN, "frozen_lake", [f"--levels={folder}/maps.txt"]) == 0
    (folder / "maps.txt").unlink()
    return folder / "run"


def evaluate(run, *flags):
    return main(["eval", f"--workdir={run}", *FIXED, *flags])


def episodes(path=WRITTEN):
    return list(map(json.loads, path.read_text().splitlines()))


def without_entropy(lines):
    return [line | {"metadata": line["metadata"] | {"entropy": None}} for line in lines]


def test_printed_metrics_follow_from_the_file(run, capsys):
    assert evaluate(run) == 0
    output = capsys.readouterr().out
    printed = {name: float(x) for name, x in re.findall(r"^(.+): (-?[\d.]+)$", output, re.M)}
    facts = [line["metadata"] for line in episodes()]
    turns = [turn for fact in facts for turn in fact["turns"]]
    success = np.array([fact["success"] for fact in facts]).reshape(4, 4)
    expected = {
        "rollout rewards": np.mean([fact["total_reward"] for fact in facts]),
        "episodic_return": sum(turn["reward"] for turn in turns) / 16,
        "CoordFrozenLake/success": success.mean(),
        "CoordFrozenLake/pass@4": success.any(1).mean(),
        "CoordFrozenLake/num_actions": sum(len(turn["actions"]) for turn in turns) / 16,
        "CoordFrozenLake/action_is_valid": np.mean([turn["valid"] for turn in turns]),
        "CoordFrozenLake/action_is_effective": np.mean([turn["effective"] for turn in turns]),
    }
    assert {name: printed[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert 0 < success.mean() < 1 and expected["rollout rewards"] < expected["episodic_return"]
    assert [fact["group_id"] for fact in facts] == np.arange(4).repeat(4).tolist()
    assert re.search(r"95% interval .*\n +random policy .*%\n +solver .*%", output)
    assert episodes() == episodes(run / "rollouts/latest.jsonl")


def test_a_message_carries_the_reward_of_the_turn_before(run):
    for line in episodes(run / "rollouts/latest.jsonl"):
        facts, (system, first, *rest) = line["metadata"], line["messages"]
        later = [x["content"] for x in rest if x["role"] == "user"] + [facts["last_message"]]
        shown = [float(re.search(r"Reward: (\S+)", text)[1]) for text in later]
        assert shown == [turn["reward"] for turn in facts["turns"]]
        assert system["role"] == "system" and "Reward" not in first["content"]
        assert facts["success"] == ("√" in facts["last_message"])


def test_the_file_depends_neither_on_the_format_nor_on_the_chunk_size(run):
    assert evaluate(run, "output.format=pkl", "output.save_jsonl_backup=true") == 0
    assert main(["convert", f"--input={WRITTEN.with_suffix('.pkl')}", "--output=other.jsonl"]) == 0
    assert Path("other.jsonl").read_bytes() == WRITTEN.read_bytes()
    whole = episodes()
    assert evaluate(run, "--config.eval.batch=12") == 0
    assert without_entropy(episodes()) == without_entropy(whole)

    batch = pickle.loads(WRITTEN.with_suffix(".pkl").read_bytes())["batch"]
    tokenizer = open_model(str(run)).tokenizer
    for row, line in enumerate(whole):
        sampled = tokenizer.decode(batch["responses"][row, batch["loss_mask"][row]])
        replies = [x["content"].removeprefix("<think>") for x in line["messages"][2::2]]
        assert re.sub(r"<\|\w+\|>", "", sampled) == "".join(replies)
        assert batch["loss_mask"][row].sum() == line["metadata"]["n_tokens"]
        scores = batch["rm_scores"][row, batch["loss_mask"][row]]
        assert scores[-1] == pytest.approx(line["metadata"]["total_reward"])


def test_keys_are_filtered_and_the_name_has_a_time(run):
    flags = ["output.keep_batch_keys=[rm_scores]", "output.keep_non_tensor_keys=[metrics]"]
    flags += ["output.keep_meta_info=false", "output.format=pkl", "output.filename=mine.jsonl"]
    assert evaluate(run, *flags, "--config.output.append_timestamp=true") == 0
    (path,) = WRITTEN.parent.iterdir()
    assert re.fullmatch(r"mine_\d{8}_\d{6}\.pkl", path.name)
    content = pickle.loads(path.read_bytes())
    parts = [list(content[name]) for name in ("batch", "non_tensor_batch", "meta_info")]
    assert parts == [["rm_scores"], ["metrics"], []]


def test_score_repeats_an_evaluated_episode(run, capsys):
    line = episodes(run / "rollouts/latest.jsonl")[0]
    replies = [message["content"] for message in line["messages"][2::2]]
    Path("in.jsonl").write_text(json.dumps({"level": "SFG\nFFF", "responses": replies}))
    assert main(["score", "--config=frozen_lake", "--input=in.jsonl"]) == 0
    assert json.loads(capsys.readouterr().out)["turns"] == line["metadata"]["turns"]


def test_any_saved_step_is_evaluated(run, capsys):
    assert evaluate(run, "--step=0", "--collapse") == 0
    assert episodes() == episodes(run / "rollouts/before.jsonl")
    assert "collapse_first_turn_sample/mi_estimate: " in capsys.readouterr().out
    best = max(records(run), key=lambda x: (x["val/CoordFrozenLake/success"], x["step"]))
    assert evaluate(run, "--step=best") == 0
    assert f"step {best['step']} of" in capsys.readouterr().out


def test_the_best_checkpoint_outlives_the_latest_three(tmp_path):
    rates = [{"step": n, "val/A/success": x} for n, x in enumerate([0.1, 0.9, 0.2, 0.3, 0.4, 0.5])]
    with Checkpoints(tmp_path, lambda steps: best_steps(rates, steps), {}, 3) as checkpoints:
        for step in range(7):
            checkpoints.save(step, {"actor": {"x": jax.numpy.ones(2)}})
    assert saved_steps(tmp_path) == [1, 4, 5, 6]


@pytest.mark.parametrize("flags", [[], ["--adapter"]], ids=["merged", "adapter"])
def test_an_export_plays_as_its_run_does(run, flags):
    assert main(["export", f"--workdir={run}", "--output=made", *flags]) == 0
    Path("made").rename("moved")
    settings = [f"--config.{name}={x}" for name, x in RUN.items() if name.startswith("eval.")]
    command = [
        "eval",
        "--config=frozen_lake",
        "model_path=moved",
        f"--levels={run}/levels/eval.txt",
    ]
    assert main([*command, *settings, *FIXED, "--config.mesh.data=1"]) == 0
    assert without_entropy(episodes()) == without_entropy(episodes(run / "rollouts/latest.jsonl"))


def test_a_run_resumes_only_on_its_own_levels(run, capsys):
    Path("other.txt").write_text("SG\n")
    assert_refused(train(run, RUN, "frozen_lake", ["--levels=other.txt"]), capsys, "other levels")
    assert train(run, RUN, "frozen_lake", [f"--levels={run}/levels/train.txt"]) == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--step=7"], ["--step", "0, 1, 2"]),
        (["output.dir=file/below"], ["file", "not a writable folder", "output.dir"]),
        (["output.format=csv"], ["output.format", "jsonl, pkl"]),
        (["output.keep_batch_keys=[logits]"], ["keep_batch_keys", "rm_scores"]),
        (["--config.train.steps=5"], ["train.steps", "no effect"]),
        (["lora.rank=8"], ["lora.rank", "no effect"]),
        (["model_path=builtin"], ["model.path", "no effect"]),
        (["--levels=missing.txt"], ["missing.txt"]),
    ],
)
def test_bad_input_is_refused_before_any_episode(run, capsys, flags, words):
    Path("file").touch()
    assert_refused(evaluate(run, *flags), capsys, *words)
    assert [path.name for path in Path().iterdir()] == ["file"]


def test_a_truncated_checkpoint_is_refused_and_leaves_no_export(run, capsys):
    shutil.copytree(run, "copy")
    for path in Path("copy/checkpoints/2/actor").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:40])
    assert_refused(evaluate("copy"), capsys, "checkpoints/2", "damaged")
    assert_refused(main(["export", "--workdir=copy", "--output=made"]), capsys, "damaged")
    assert_refused(main(["export", "--workdir=copy", "--output=copy"]), capsys, "not an empty")
    assert [path.name for path in Path().iterdir()] == ["copy"]
