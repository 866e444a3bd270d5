"""The parts of `accelerator.py`, each of which runs this file in a process of its own.

A part is a generator. It prepares, yields None to wait until it has the machine to itself, and then
yields figures as it gets them. What it yields is saved at once, so it outlasts a later failure.
"""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

if TYPE_CHECKING:  # importing it starts JAX, which not every part may do on the card
    from workload import Work

ROOT = Path(__file__).resolve().parents[1]
REPEATS = 3

Figures = Iterator[dict[str, Any] | None]


def _work(flags: argparse.Namespace) -> "Work":
    from workload import TINY, Work

    if flags.small:
        work = Work(TINY, groups=2, group_size=2, turns=2, reply_tokens=16, prompt_tokens=0)
        work = dataclasses.replace(work, tuning="accelerator")
    else:
        work = Work("Qwen/Qwen2.5-0.5B-Instruct", groups=8, group_size=16, micro_batch=0)
    return dataclasses.replace(work, attention=flags.attention)


def gpu_tests(flags: argparse.Namespace) -> Figures:
    """Nothing is timed here, so they run while the other parts compile."""
    # Other files may import packages that this machine lacks.
    files = [x for x in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in x.read_text()]
    report = flags.scratch / "tests.xml"
    options = ["-m", "gpu", "-q", "-p", "no:cacheprovider", f"--junitxml={report}"]
    status = subprocess.run([sys.executable, "-m", "pytest", *options, *files], cwd=ROOT).returncode
    outcomes: dict[str, list[str]] = {"passed": [], "skipped": [], "failure": [], "error": []}
    for case in ElementTree.parse(report).iter("testcase"):
        found = next((x for x in case if x.tag in outcomes), None)
        if found is None:
            outcomes["passed"].append(case.get("name"))
        else:
            outcomes[found.tag].append(f"{case.get('name')}: {found.get('message', '')[:1000]}")
    yield outcomes
    if status or not (outcomes["passed"] or flags.small):
        sys.exit("The GPU tests failed, or all of them were skipped.")


def sokoban(flags: argparse.Namespace) -> Figures:
    """The default run. A run of one step compiles its programs beforehand."""
    command = [sys.executable, ROOT / "launch" / "train.py", "--config=configs/sokoban.py"]
    if flags.small:
        small = {"train.steps": 3, "train.groups": 4, "eval.groups": 8, "warm_start.steps": 2}
        small["model.tuning"] = "accelerator"
        command += [f"--config.{name}={value}" for name, value in small.items()]
    began, workdir = time.perf_counter(), flags.scratch / "sokoban"
    first = [f"--workdir={flags.scratch / 'sokoban_first'}", "--config.train.steps=1"]
    subprocess.run([*command, *first], cwd=ROOT, check=True)
    yield {"cold_one_step_seconds": time.perf_counter() - began}
    yield None

    began = time.perf_counter()
    run = subprocess.Popen([*command, f"--workdir={workdir}"], cwd=ROOT)
    for second in range(1, sys.maxsize):
        try:
            run.wait(timeout=1)
            break
        except subprocess.TimeoutExpired:
            if second % 5 == 0:
                yield progress(workdir / "metrics.jsonl")
    yield progress(workdir / "metrics.jsonl")
    if run.returncode:
        sys.exit("Training failed.")
    yield {"warm_run_seconds": time.perf_counter() - began}


def progress(metrics: Path) -> dict[str, Any]:
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []  # whole lines
    records = [json.loads(line) for line in lines]
    times = [record["time/step"] for record in records if "time/step" in record]
    return {
        "steps": len(times),
        "step_seconds": statistics.median(times) if times else None,
        "success_by_step": {
            record["step"]: value
            for record in records
            for name, value in record.items()
            if name.startswith("val/") and name.endswith("/success")
        },
    }


def step(flags: argparse.Namespace) -> Figures:
    import jax
    from decoding import Decoding
    from workload import Ours, medians

    device = jax.devices()[0]
    if device.platform == "cpu" and not flags.small:
        sys.exit("JAX finds no GPU.")
    began, ours = time.perf_counter(), Ours(_work(flags))
    with ThreadPoolExecutor() as pool:
        compiling = pool.submit(ours.compile)
        halfway = (ours.rollout.budget.suffix - ours.work.reply_tokens) // 2
        decoding = Decoding(ours, filled=halfway)
        compiling.result()
    yield {
        "work": dataclasses.asdict(ours.work),
        "device": device.device_kind,
        "jax": jax.__version__,
        "dtype": ours.dtype.name,
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "compile_seconds": time.perf_counter() - began,
        "planned_gb": _in_gb(ours.planned_bytes()),
    }
    yield None

    decoding.token_seconds()  # a program's first call loads its kernels and records its graphs
    token = statistics.median(decoding.token_seconds() for _ in range(REPEATS))
    yield {"token_ms": 1e3 * token}
    ours.step()
    runs = [ours.measure() for _ in range(REPEATS)]
    yield medians([figures for figures, _ in runs]) | {
        "each_step": [figures["step"] for figures, _ in runs],
        "peak_gb": _in_gb((device.memory_stats() or {}).get("peak_bytes_in_use")),
    }
    bandwidth = measure_bandwidth(2**25 if flags.small else 2**31)
    limit = decoding.token_bytes() / bandwidth
    yield {
        "bandwidth_gb_per_s": bandwidth / 1e9,
        "token_limit_ms": 1e3 * limit,
        "token_over_limit": token / limit,
    }
    if flags.trace:
        with jax.profiler.trace(flags.trace):
            ours.step()
        (flags.trace / "step.hlo").write_text(ours.compiled_step.as_text())


def measure_bandwidth(size: int, passes: int = 16) -> float:
    """Bytes a second, read and written, of rewriting an array much larger than any cache."""
    import jax
    import jax.numpy as jnp

    rewrite = jax.jit(lambda x: x + 1, donate_argnums=0)
    array, times = jnp.zeros(size // 4, jnp.float32), []
    for _ in range(1 + REPEATS):
        began = time.perf_counter()
        for _ in range(passes):  # queued back to back, which hides the launches
            array = rewrite(array)
        array.block_until_ready()
        times.append(time.perf_counter() - began)
    return 2 * size * passes / min(times)


def _in_gb(size: int | None) -> float | None:
    return None if size is None else size / 1e9


def torch_step(flags: argparse.Namespace) -> Figures:
    """A tiny model with the same tokenizer plays the prompts, on the CPU.

    Random weights make no valid move at any size, so these are the prompts of our first step, and
    this part needs no other to succeed.
    """
    import torch
    from rivals import model_folder, start_torch
    from workload import TINY, USUAL_MICRO_BATCH, Ours, medians, turn_prompts

    work, device = _work(flags), "cpu" if flags.small else "cuda"
    micro_batch = work.micro_batch or (USUAL_MICRO_BATCH if flags.small else 16)
    prompts = turn_prompts(Ours(dataclasses.replace(work, model=TINY)).play()[1])
    with model_folder(work) as model:
        yield {"torch": torch.__version__, "micro_batch": micro_batch}
        yield None
        take = start_torch(work, model, micro_batch=micro_batch, device=device, keep_cache=True)
    runs = []
    for _ in range(REPEATS):
        runs.append(take(prompts))
        peak = torch.cuda.max_memory_allocated() if device == "cuda" else None
        yield medians(runs) | {"each_step": [x["step"] for x in runs], "peak_gb": _in_gb(peak)}


PARTS = {part.__name__: part for part in (gpu_tests, sokoban, step, torch_step)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--scratch", type=Path, required=True)
    parser.add_argument("--attention", default="auto")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--trace", type=Path)
    flags = parser.parse_args()
    for figures in PARTS[flags.part](flags):
        if figures is None:
            (flags.scratch / "ready").touch()
            if not sys.stdin.readline():
                sys.exit("Nobody gave this part its turn.")
        else:
            with (flags.scratch / "figures.jsonl").open("a") as file:
                print(json.dumps(figures), file=file)


if __name__ == "__main__":
    main()
