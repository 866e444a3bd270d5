"""Times one GRPO step against the usual design (torch_baseline.py), on the same tokens.

Replies are held to one length and no episode ends early, so both sides do equal work. The last
line printed is JSON, with `step_ratio` and `rollout_ratio`.
"""

import argparse
import dataclasses
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import Mesh
from ml_collections import ConfigDict
from torch_baseline import TorchBaseline, faster_dtype

from ragen_jax.config import build
from ragen_jax.config.loading import apply, load_config
from ragen_jax.envs.arena import Task
from ragen_jax.envs.base import Outcome
from ragen_jax.envs.episode import INVALID_WARNING
from ragen_jax.envs.sokoban import Sokoban
from ragen_jax.envs.sokoban.rules import Level
from ragen_jax.models.huggingface import load_params, locate_model, read_architecture
from ragen_jax.rollout.episode import Rollout, roll_out
from ragen_jax.rollout.planning import survey
from ragen_jax.rollout.sampler import Sampling
from ragen_jax.rollout.trajectories import Trajectories
from ragen_jax.sharding import init_sharded, make_mesh
from ragen_jax.text.chat import opening_ids
from ragen_jax.text.codec import Codec
from ragen_jax.text.span import Text
from ragen_jax.text.tokenizer import Tokenizer
from ragen_jax.training.experiment import build_learner
from ragen_jax.training.step import Diagnostics, make_step

PROMPT_TOKENS = 300


@dataclasses.dataclass(frozen=True, kw_only=True)
class EndlessSokoban(Sokoban):
    filler_words: int = 0

    @property
    def instruction(self) -> str:
        return super().instruction + " push" * self.filler_words

    def step(self, state: Level, action: Text, key: jax.Array) -> tuple[Level, Outcome]:
        state, outcome = super().step(state, action, key)
        return state, outcome._replace(done=jnp.array(False))


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--groups", type=int, default=4)
    parser.add_argument("--group_size", type=int, default=8)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--reply_tokens", type=int, default=32)
    parser.add_argument("--micro_batch", type=int, default=8)
    parser.add_argument("--baseline_micro_batch", type=int, default=2)
    parser.add_argument("--remat", action="store_true", help="on both sides")
    parser.add_argument("--repeats", type=int, default=3)
    return parser.parse_args()


def benchmark_config(flags: argparse.Namespace) -> ConfigDict:
    settings = {
        "model.remat": flags.remat,
        "rollout.max_turns": flags.turns,
        "rollout.max_reply": flags.reply_tokens,
        "train.groups": flags.groups,
        "train.group_size": flags.group_size,
        "train.minibatch": flags.groups * flags.group_size,
        "train.micro_batch": flags.micro_batch,
        "algorithm.estimator": "grpo",
        "filter.value": 1.0,
        "filter.skip_tied_batch": False,  # replies held to one length may all be invalid
    }
    return apply(load_config("sokoban:qwen2.5-0.5b")[0], settings)


def fixed_work(config: ConfigDict, model: Path, mesh: Mesh) -> tuple[Rollout, Codec]:
    tokenizer, arena = Tokenizer.load(model), build.build_arena(config, "train")
    filler = PROMPT_TOKENS - len(opening_ids(tokenizer, arena.instructions[0]))
    budget = max(10, arena.rules.max_turns * arena.rules.max_actions_per_turn)
    env = EndlessSokoban(observation_format="grid_coord", filler_words=filler, max_actions=budget)
    arena = dataclasses.replace(arena, tasks=(Task("CoordSokoban", env, arena.groups),))
    decoder = build.build_decoder(config, read_architecture(model), mesh)
    found = survey(arena, 256)
    rollout, codec = build.build_rollout(config, decoder, tokenizer, arena, found, Sampling())

    # The context is as long as these episodes need, as the baseline's tensors are.
    bare = {text.removeprefix(INVALID_WARNING) for texts in found.messages for text in texts}
    message = max(len(tokenizer.encode(INVALID_WARNING + text)) for text in bare) + 2
    prompt = message + int(codec.before_reply.length + codec.after_reply.length)
    turns = arena.rules.max_turns
    own = 2 + (turns - 1) * prompt + turns * rollout.layout.reply
    rollout = dataclasses.replace(rollout, layout=dataclasses.replace(rollout.layout, own=own))
    never = jnp.zeros_like
    return rollout, codec.replace(is_end=never(codec.is_end), stop_table=never(codec.stop_table))


def turn_prompts(played: Trajectories) -> list[list[list[int]]]:
    """The ids that precede each reply, for the baseline to run on."""
    openings, prompts, _ = jax.device_get(played.dialogue)
    episodes = [
        [ids[:length].tolist() for ids, length in zip(*episode, strict=True)]
        for episode in zip(*prompts, strict=True)
    ]
    for turns, ids, length in zip(episodes, *openings, strict=True):
        turns[0] = ids[:length].tolist() + turns[0]
    return episodes


def timed(function: Callable, *arguments: object) -> tuple[float, object]:
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start, result


def main() -> None:
    flags = parse_flags()
    config, model, mesh = benchmark_config(flags), locate_model(flags.model), make_mesh(1, 1, 1)
    rollout, codec = fixed_work(config, model, mesh)
    learner = build_learner(config, rollout, codec.vocab_size, mesh)
    actor, key = load_params(model, rollout.decoder, mesh), jax.random.key(0)
    state = init_sharded(mesh, lambda actor: learner.optimizer.initial_state(actor, None), actor)
    step = (
        make_step(rollout, learner, Diagnostics(), mesh, state)
        .lower(state, {}, codec, key)
        .compile()
    )
    play = jax.jit(roll_out, static_argnums=0).lower(rollout, actor, codec, key).compile()

    device = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"
    dtype = faster_dtype(model, device)
    baseline = TorchBaseline(
        model,
        dtype,
        micro_batch=flags.baseline_micro_batch,
        remat=flags.remat,
        learning_rate=config.optimizer.actor_rate,
        device=device,
    )
    # Our warm-up is compiling. The baseline's is a short step, which allocates Adam's state.
    baseline.step([[list(range(PROMPT_TOKENS))]] * 2, 4, 2)
    print(f"ours: {rollout.decoder.dtype} on {jax.devices()[0].device_kind}; ", end="")
    print(f"baseline: {dtype} on {device}; remat {flags.remat}", flush=True)

    runs = []
    for _ in range(flags.repeats):
        rollout_seconds, played = timed(play, actor, codec, key)
        step_seconds, (state, report) = timed(step, state, {}, codec, key)
        metrics = report["train"]
        held = np.all(played.dialogue.replies.length == flags.reply_tokens)
        if not held or metrics["truncated"] or metrics["skipped"] or metrics["kept_groups"] < 1:
            sys.exit(f"Our side did less than the whole work: {metrics}")
        theirs = baseline.step(turn_prompts(played), flags.reply_tokens, flags.group_size)
        runs.append(
            {
                "step": step_seconds,
                "rollout": rollout_seconds,
                "sampled_tokens": int(played.dialogue.replies.length.sum()),
                "episode_tokens": sum(int(part.length.sum()) for part in played.dialogue),
                **{f"baseline_{name}": value for name, value in theirs.items()},
            }
        )
        print(", ".join(f"{name} {value:.6g}" for name, value in runs[-1].items()), flush=True)

    medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    ratios = {f"{x}_ratio": medians[f"baseline_{x}"] / medians[x] for x in ("step", "rollout")}
    print(json.dumps({name: round(value, 2) for name, value in (ratios | medians).items()}))


if __name__ == "__main__":
    main()
