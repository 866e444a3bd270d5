"""What the benchmarks against TRL's GRPOTrainer share: its settings, and timing in turns."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from torch_baseline import faster_dtype
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workload import medians


class InTurns(TrainerCallback):
    """Times each of TRL's steps, and takes one of ours after it, which gives its own figures."""

    def __init__(self, our_step: Callable[[], dict[str, float]]) -> None:
        self.our_step, self.began, self.runs = our_step, 0.0, []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        theirs = time.perf_counter() - self.began
        self.runs.append(self.our_step() | {"trl_step": theirs})
        print(self.runs[-1], flush=True)

    def result(self, trainer: GRPOTrainer) -> dict[str, float]:
        """Medians of all steps but the first."""
        result = medians(self.runs[1:])
        result["trl_tokens"] = trainer.state.num_input_tokens_seen / trainer.args.max_steps
        return result | {"step_ratio": result["trl_step"] / result["step"]}


def trl_settings(
    model: Path, output_dir: str, *, repeats: int, episodes: int, micro_batch: int, **more: Any
) -> GRPOConfig:
    """One update a step, in whichever type is faster on this machine."""
    on_cpu = jax.default_backend() == "cpu"
    return GRPOConfig(
        output_dir=output_dir,
        max_steps=1 + repeats,  # the first warms up
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=episodes // micro_batch,
        model_init_kwargs={"dtype": "float32"},
        bf16=faster_dtype(model, "cpu" if on_cpu else "cuda") == "bfloat16",
        use_cpu=on_cpu,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **more,
    )
