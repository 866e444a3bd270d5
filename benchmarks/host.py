"""Measures the host path. The last line printed is JSON.

step     times SmolLM2-135M on FrozenLake and on its Python copy, in turns, on the same tokens
smoke    has SmolLM2-135M evaluate and update on each bundled host environment
recall   gives recall@5 of HotpotQA's supporting paragraphs, with the question as the query
grade    times DeepCoder's grading of one right program with 100 tests
learn    trains the built-in model on made-up theorems, with the real Lean as its judge
wait     times a turn of 128 episodes, each of which calls a tool that sleeps for a second
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

MAP = "P____O_____O___G"
LAKE = {"train.groups": 2, "train.group_size": 8, "train.minibatch": 16, "eval.groups": 1}
LAKE |= {"eval.tags": "CoordFrozenLake", "rollout.max_context": 1024}
LEAN = {
    "warm_start.steps": 80,
    "warm_start.episodes": 2,
    "algorithm.estimator": "grpo",
    "filter.value": 1.0,
    "optimizer.actor_rate": 5e-4,
    "optimizer.schedule": "constant",
    "train.minibatch": 8,
    "train.steps": 25,
    "eval.groups": 64,
}
UPDATES_ALWAYS = {"filter.include_zero": True, "filter.skip_tied_batch": False}


def step(flags: argparse.Namespace) -> dict:
    import jax

    from ragen_jax.config.variants import preset
    from ragen_jax.training import start
    from ragen_jax.training.compiling import make_host_step, make_step, place_inputs
    from ragen_jax.training.experiment import build_experiment

    level = flags.output / "map.txt"
    level.write_text("\n".join(MAP[at : at + 4] for at in range(0, 16, 4)))
    sides = {
        make_step: {
            "train.tags": "FrozenLake",
            "train.levels": str(level),
            "envs.FrozenLake.success_rate": 1,
        },
        make_host_step: {
            "train.tags": "Mine",
            "envs.Mine.type": f"{ROOT}/examples/lake.py:Lake",
            "envs.Mine.maps": MAP,
        },
    }
    programs = []
    for make, own in sides.items():
        made = build_experiment(preset("smollm2-135m", LAKE | UPDATES_ALWAYS | own, {}))
        state, frozen = start.new_state(made, start.initial_actor(made))
        program = make(made.step, made.mesh, state)
        programs.append((program, made))
    seconds, tokens = ([], []), ([], [])
    for seed in range(1 + flags.repeats):  # the first compiles
        for side, (program, made) in enumerate(programs):
            inputs = jax.block_until_ready(jax.tree.map(lambda x: x.copy(), state)), frozen
            began = time.perf_counter()
            report = jax.block_until_ready(
                program(*inputs, *place_inputs(made.codec, seed, made.mesh))
            )[1]
            seconds[side].append(round(time.perf_counter() - began, 2))
            tokens[side].append(int(report["train"]["tokens"]))
    device, host = (statistics.median(times[1:]) for times in seconds)
    return {"ratio": round(host / device, 3), "seconds": seconds, "tokens": tokens}


def smoke(flags: argparse.Namespace) -> dict:
    sizes = {"train.steps": 1, "train.eval_first": False, "eval.groups": 2, "train.groups": 1}
    sizes |= {"train.minibatch": 4, **UPDATES_ALWAYS}
    results = {}
    for name in flags.presets:
        command = [sys.executable, ROOT / "launch/train.py", f"--config={name}:smollm2-135m"]
        command += [f"--config.{key}={value}" for key, value in sizes.items()]
        subprocess.run([*command, f"--workdir={flags.output / name}"], check=True)
        last = json.loads((flags.output / name / "metrics.jsonl").read_text().splitlines()[-1])
        shown = "updates", "grad_norm", "log_prob_gap", "invalid", "env_failed", "action_is_valid"
        results[name] = {key: value for key, value in last.items() if key.endswith(shown)}
    return results


def recall(flags: argparse.Namespace) -> dict:
    from ragen_jax.envs.host.search.env import SearchQA

    env, shares = SearchQA(data=str(flags.data)), []
    for row in json.loads(flags.data.read_bytes()):
        wanted = {title for title, _ in row["supporting_facts"]}
        shares.append(len(wanted & {x.title for x in env.search(row["question"])}) / len(wanted))
    return {
        "recall@5": statistics.mean(shares),
        "all_found": shares.count(1) / len(shares),
        "questions": len(shares),
        "passages": len(env.corpus),
    }


def grade(flags: argparse.Namespace) -> dict:
    from ragen_jax.envs.host.deepcoder.env import DeepCoder

    tests = [{"input": f"{n}\n", "output": f"{n + 1}\n"} for n in range(100)]
    (data := flags.output / "one.json").write_text(json.dumps([{"problem": "?", "tests": tests}]))
    env, seconds, rewards = DeepCoder(str(data)), [], set()
    for _ in range(flags.repeats):
        env.reset(0)
        began = time.perf_counter()
        rewards.add(env.step("print(int(input()) + 1)")[1])
        seconds.append(time.perf_counter() - began)
    return {"seconds": statistics.median(seconds), "rewards": sorted(rewards)}


def learn(flags: argparse.Namespace) -> dict:
    import ragen_jax
    from ragen_jax.evaluation.episodes import Episode
    from ragen_jax.evaluation.metrics import success_by_start, success_interval

    claims = [
        claim
        for a, b in itertools.product(range(2, 10), repeat=2)
        for claim in (
            f"(x : Nat) (h : {a} * x + {b} = {a * b + b}) : x = {b}",
            f"(n : Nat) : n + {a} < n + n + {a + b}",
            f"(xs : List Nat) : ({a} :: {b} :: xs).length = xs.length + 2",
            f"(xs : List Nat) : {a} ∈ xs ++ [{b}, {a}]",
        )
    ]
    rows = (json.dumps({"statement": f"theorem claim {claim}"}) for claim in claims)
    (data := flags.output / "theorems.jsonl").write_text("\n".join(rows))
    settings = LEAN | {"envs.Lean.data": str(data), "seed.train": flags.seed}
    began, run = time.perf_counter(), flags.output / "run"
    ragen_jax.train(ragen_jax.load_config("lean", settings), run)
    found = {"minutes": (time.perf_counter() - began) / 60}
    for name in ("before", "latest"):
        lines = map(json.loads, (run / f"rollouts/{name}.jsonl").read_text().splitlines())
        wins, tries = success_by_start([Episode([], x["metadata"], 0) for x in lines])
        found[name] = [wins.sum() / tries.sum(), *success_interval(wins, tries), len(tries)]
    return found


def wait(flags: argparse.Namespace) -> dict:
    import jax

    import ragen_jax
    from ragen_jax.build import build_envs
    from ragen_jax.text.messages import write_call

    def nap() -> str:
        """Sleeps for a second."""
        time.sleep(1)
        return "rested"

    rows = [{"prompt": f"Question {number}", "answer": "1"} for number in range(100)]
    own = {"envs.Mine.data": rows, "envs.Mine.reward": "exact_match", "envs.Mine.tools": nap}
    config = ragen_jax.load_config("questions", own | {"train.groups": 16, "train.group_size": 8})
    envs, call, seconds = build_envs(config, "train"), write_call("nap", {}).encode(), []
    for _ in range(flags.repeats):
        with envs.reset(jax.random.key(0))[0] as batch:
            began = time.perf_counter()
            batch.each(lambda episode: episode.play_turn(call))
            seconds.append(time.perf_counter() - began)
            rested = sum("rested" in message for message in batch.messages)
    return {"seconds": statistics.median(seconds), "most": max(seconds), "rested": rested}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    cases = {case.__name__: case for case in (step, smoke, recall, grade, learn, wait)}
    parser.add_argument("case", choices=cases)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--presets", nargs="+", default=["metamathqa", "search", "webshop", "deepcoder", "lean"]
    )
    parser.add_argument("--seed", type=int, default=21, help="for learn")
    parser.add_argument("--data", type=Path, help="for recall: a file in HotpotQA's layout")
    flags = parser.parse_args()
    if flags.case == "recall" and not flags.data:
        parser.error("recall needs --data")
    with tempfile.TemporaryDirectory() as folder:
        flags.output = Path(folder)
        print(json.dumps(cases[flags.case](flags)))


if __name__ == "__main__":
    main()
