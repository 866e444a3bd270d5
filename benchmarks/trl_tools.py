"""Times a step with a tool against TRL's GRPOTrainer: same weights, environment class and batch.

It starts from a run of `lockers:smollm2-135m`, whose episodes are a call and an answer. Rewards are
random, so that every episode is trained on. Needs `pip install trl`. The last line printed is JSON.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOTrainer
from trl.chat_template_utils import qwen3_template
from trl_baseline import InTurns, trl_settings
from workload import timed

import ragen_jax
from ragen_jax.cli.runtime import keep_compiled_programs
from ragen_jax.envs.host.questions.lockers import Lockers
from ragen_jax.training import start
from ragen_jax.training.compiling import make_host_step, place_inputs
from ragen_jax.training.experiment import build_experiment

GROUPS, GROUP_SIZE, RATE = 4, 8, 1e-7  # a rate at which noise does not change the replies


def noise(completions: list, **_: object) -> list[float]:
    return [random.SystemRandom().random() for _ in completions]


class OurStep:
    """Each call takes a step, and gives its time and its counts."""

    def __init__(self, model: Path, micro_batch: int) -> None:
        settings = {
            "model.path": str(model),
            "model.remat": "none",
            "envs.Lockers.reward": noise,
            "envs.Lockers.success": "noise",
            "warm_start.steps": 0,
            "train.groups": GROUPS,
            "train.group_size": GROUP_SIZE,
            "train.minibatch": GROUPS * GROUP_SIZE,
            "train.micro_batch": micro_batch,
            "optimizer.actor_rate": RATE,
        }
        made = build_experiment(ragen_jax.load_config("lockers:smollm2-135m", settings))
        self.state, frozen = start.new_state(made, start.initial_actor(made))
        self.step = make_host_step(made.step, made.mesh, self.state)
        self.inputs = frozen, *place_inputs(made.codec, 0, made.mesh)
        self.max_reply = made.config.rollout.max_reply

    def __call__(self) -> dict[str, float]:
        seconds, (self.state, report) = timed(self.step, self.state, *self.inputs)
        counts = {x: float(report["train"][x]) for x in ("tokens", "tools/calls", "kept_groups")}
        return {"step": seconds} | counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", required=True)
    parser.add_argument("--micro_batch", type=int, default=8, choices=(1, 2, 4, 8, 16, 32))
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    keep_compiled_programs()
    with tempfile.TemporaryDirectory() as scratch:
        ragen_jax.export(flags.workdir, model := Path(scratch, "model"))
        ours, tokenizer = OurStep(model, flags.micro_batch), AutoTokenizer.from_pretrained(model)
        tokenizer.response_template = qwen3_template  # our template writes calls as Qwen's does
        settings = trl_settings(
            model,
            scratch,
            repeats=flags.repeats,
            episodes=GROUPS * GROUP_SIZE,
            micro_batch=flags.micro_batch,
            num_generations=GROUP_SIZE,
            max_completion_length=2 * ours.max_reply,
            max_tool_calling_iterations=1,
            learning_rate=RATE,
            gradient_checkpointing=False,
        )
        trainer = GRPOTrainer(
            str(model),
            noise,
            settings,
            Dataset.from_list([{"prompt": [{"role": "user", "content": ""}]}] * GROUPS),
            processing_class=tokenizer,
            callbacks=[timer := InTurns(ours)],
            environment_factory=Lockers,
        )
        trainer.train()
    result = timer.result(trainer)
    result["trl_calls"] = trainer.state.log_history[-1]["tools/call_frequency"]
    print(json.dumps({name: round(value, 2) for name, value in result.items()}))


if __name__ == "__main__":
    main()
