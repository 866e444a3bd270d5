"""Times one GRPO step against the usual design (torch_baseline.py), on the same tokens.

The last line printed is JSON, with `step_ratio` and `rollout_ratio`. Where PyTorch cannot use the
accelerator, only our side runs and the ratios are null.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

# Memory that JAX frees must go back to the GPU, for PyTorch to have its turn.
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")

import jax
import torch
from torch_baseline import TorchBaseline, faster_dtype, save_random_qwen
from workload import PROMPT_TOKENS, Ours, Work, medians, turn_prompts

from ragen_jax.models.huggingface import locate_model
from ragen_jax.models.shapes import SHAPES
from ragen_jax.training.throughput import mesh_peak

Run = tuple[dict[str, float], list[list[list[int]]]]  # figures, and the prompts that were played


def our_steps(work: Work, repeats: int) -> Iterator[Run]:
    """The warm-up is compiling."""
    ours = Ours(work)
    dtype = ours.rollout.decoder.dtype
    print(f"ours: {dtype} on {jax.devices()[0].device_kind}, remat {work.remat}", flush=True)
    for _ in range(repeats):
        rollout_seconds, played = ours.play()
        seconds, metrics = ours.step()
        peak = mesh_peak(ours.mesh, dtype)
        figures = {
            "step": seconds,
            "rollout": rollout_seconds,
            "sampled_tokens": metrics["sampled_tokens"],
            "episode_tokens": metrics["tokens"],
            "padding": metrics["padding"],
            "peak_gflops": peak / 1e9,
            "share_of_peak": metrics["flops"] / seconds / peak,
        }
        yield figures, turn_prompts(played)


def with_baseline(work: Work, runs: Iterable[Run], micro_batch: int, device: str) -> Iterator[Run]:
    """The warm-up is a short step, which allocates Adam's state."""
    with tempfile.TemporaryDirectory() as scratch:
        if work.model in SHAPES:
            save_random_qwen(SHAPES[work.model], model := Path(scratch))
        else:
            model = locate_model(work.model)
        dtype, remat = faster_dtype(model, device), work.remat != "none"
        baseline = TorchBaseline(
            model, dtype, micro_batch=micro_batch, remat=remat, learning_rate=1e-6, device=device
        )
        baseline.step([[list(range(PROMPT_TOKENS))]] * 2, 4, 2)
        print(f"baseline: {dtype} on {device}, remat {remat}", flush=True)
        for figures, prompts in runs:
            theirs = baseline.step(prompts, work.reply_tokens, work.group_size)
            yield figures | {f"baseline_{name}": x for name, x in theirs.items()}, prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline_micro_batch", type=int, help="default: the same as ours")
    work, flags = Work().parse(parser)
    runs = our_steps(work, flags.repeats)
    micro_batch = flags.baseline_micro_batch or work.micro_batch
    if jax.default_backend() == "cpu":  # in turns, so that a drift in speed touches both
        runs = with_baseline(work, runs, micro_batch, "cpu")
    elif torch.cuda.is_available():  # ours first, since both may not fit at once
        runs = with_baseline(work, list(runs), micro_batch, "cuda")

    measured = []
    for figures, _ in runs:
        measured.append(figures)
        print(", ".join(f"{name} {value:.6g}" for name, value in figures.items()), flush=True)
    middle = medians(measured)
    ratios = {
        f"{x}_ratio": round(middle[f"baseline_{x}"] / middle[x], 3)
        if "baseline_step" in middle
        else None
        for x in ("step", "rollout")
    }
    print(json.dumps(ratios | {name: round(value, 3) for name, value in middle.items()}))


if __name__ == "__main__":
    main()
