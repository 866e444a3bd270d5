"""A GRPO step whose work is fixed: replies are held to one length and no episode ends early."""

import argparse
import dataclasses
import functools
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jax
import jax.numpy as jnp
import numpy as np

from ragen_jax import build
from ragen_jax.cli.runtime import keep_compiled_programs
from ragen_jax.config.loading import apply, load_python_config
from ragen_jax.engine.sampler import Sampling
from ragen_jax.envs.base import Outcome
from ragen_jax.envs.sokoban import Sokoban
from ragen_jax.envs.sokoban.rules import Level
from ragen_jax.envs.spec import EnvSpec
from ragen_jax.envs.vector import VectorEnv
from ragen_jax.learner.measures import DiagnosticsConfig
from ragen_jax.learner.state import TrainState
from ragen_jax.mesh import make_mesh
from ragen_jax.methods.starpo import StarPO
from ragen_jax.models.architecture import Architecture
from ragen_jax.models.huggingface import load_params, locate_model, read_architecture
from ragen_jax.models.shapes import SHAPES, STAND_IN_VOCABULARY
from ragen_jax.rollout.model_agent import ModelAgent
from ragen_jax.rollout.planning import survey
from ragen_jax.rollout.policy import roll_out
from ragen_jax.rollout.trajectories import Trajectories
from ragen_jax.sharding import init_sharded, placed_like
from ragen_jax.step import StepConfig
from ragen_jax.text.builtin import train_tokenizer
from ragen_jax.text.chat import system_prefix_ids
from ragen_jax.text.span import Text
from ragen_jax.text.tokenizer import Tokenizer
from ragen_jax.training.compiling import make_step
from ragen_jax.training.experiment import build_learner
from ragen_jax.training.memory import compiled_bytes
from ragen_jax.training.throughput import mesh_peak

FILLER = " push"
TINY = "tiny"  # a model for rehearsals
RANDOM_MODELS = SHAPES | {
    TINY: Architecture(2048, 64, 2, 4, 2, 16, 128, rope_theta=1e6, qkv_bias=True)
}
USUAL_MICRO_BATCH = 2 if jax.default_backend() == "cpu" else 8

Prompts = list[list[list[int]]]  # [episode][turn]: the ids that precede that turn's reply


@dataclasses.dataclass(frozen=True, kw_only=True)
class EndlessSokoban(Sokoban):
    filler_words: int = 0

    @property
    def instruction(self) -> str:
        return super().instruction + FILLER * self.filler_words

    def step(self, state: Level, action: Text, key: jax.Array) -> tuple[Level, Outcome]:
        state, outcome = super().step(state, action, key)
        return state, outcome._replace(done=jnp.array(False))


@dataclasses.dataclass(frozen=True)
class Work:
    """Each field is a flag. A Qwen2.5 id or "tiny" is a shape with random weights, offline."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    task: str = "sokoban"
    groups: int = 4
    group_size: int = 8
    turns: int = 5
    reply_tokens: int = 32
    prompt_tokens: int = 300  # Sokoban's instructions are filled up to this
    context: int = 0  # 0 is as long as the episodes need, as a baseline's tensors are
    micro_batch: int = USUAL_MICRO_BATCH  # goes to `train.micro_batch` as it is
    remat: str = "none"
    fsdp: int = 1
    attention: str = "auto"
    tuning: str = "auto"

    @property
    def random_shape(self) -> Architecture | None:
        return RANDOM_MODELS.get(self.model)

    @property
    def folder(self) -> Path:
        """Of a model that has real weights."""
        return locate_model(self.model)

    @property
    def sampled_tokens(self) -> int:
        return self.groups * self.group_size * self.turns * self.reply_tokens

    def parse(
        self, parser: argparse.ArgumentParser, repeats: int = 3
    ) -> tuple["Work", argparse.Namespace]:
        defaults = dataclasses.asdict(self)
        for name, value in defaults.items():
            parser.add_argument(f"--{name}", type=type(value), default=value)
        parser.add_argument("--repeats", type=int, default=repeats)
        flags = parser.parse_args()
        return Work(**{name: getattr(flags, name) for name in defaults}), flags


class Ours:
    """Our side. A program is compiled when it is first needed, outside the time taken.

    No weights exist until something runs, so many of these can compile beside one card.
    """

    def __init__(self, work: Work) -> None:
        keep_compiled_programs()
        settings = {
            "model.remat": work.remat,
            "model.attention": work.attention,
            "model.tuning": work.tuning,
            "rollout.max_turns": work.turns,
            "rollout.max_reply": work.reply_tokens,
            "rollout.max_context": work.context or 2**15,
            "train.groups": work.groups,
            "train.group_size": work.group_size,
            "train.minibatch": work.groups * work.group_size,
            "train.micro_batch": work.micro_batch,
            "algorithm.estimator": "grpo",
            "filter.value": 1.0,
            "filter.skip_tied_batch": False,  # replies held to one length may all be invalid
        }
        self.work, self.mesh, self.key = work, make_mesh(1, work.fsdp), jax.random.key(0)
        self.config = apply(load_python_config(f"{work.task}:qwen2.5-0.5b")[0], settings)
        self._plan()
        self.learner = build_learner(self.config, self.rollout, self.codec, self.mesh)
        self.options = self.rollout.engine.network.platform.compiler_options  # as in a step
        self.dtype = jnp.dtype(self.rollout.engine.decoder.dtype)

    def _plan(self) -> None:
        work, envs = self.work, build.build_envs(self.config, "train")
        if work.random_shape:
            texts = [text for episode in survey(envs, 64).messages for text in episode]
            architecture = work.random_shape
            tokenizer = train_tokenizer(texts, STAND_IN_VOCABULARY)
        else:
            folder = work.folder
            architecture, tokenizer = read_architecture(folder), Tokenizer.load(folder)
        if not work.context:
            self.config.rollout.max_context = architecture.positions or 2**15
        if work.task == "sokoban":
            envs = _endless(envs, tokenizer, work.prompt_tokens)
        engine = build.build_engine(self.config, architecture, self.mesh)
        found = survey(dataclasses.replace(build.with_groups(envs, 32), group_size=1), 1024)
        _, rollout, codec = build.build_rollout(
            self.config, StarPO(), engine, tokenizer, envs, found, Sampling()
        )
        if not work.context:
            budget = dataclasses.replace(rollout.budget, suffix=rollout.budget.usual_suffix)
            rollout = dataclasses.replace(rollout, budget=budget)
        never = {name: jnp.zeros_like(getattr(codec, name)) for name in ("is_end", "stop_table")}
        self.tokenizer, self.rollout, self.codec = tokenizer, rollout, codec.replace(**never)

    def _initial_state(self, actor: Any) -> TrainState:
        return self.learner.optimizer.initial_state(actor, None, 0)

    @functools.cached_property
    def state(self) -> TrainState:
        if self.work.random_shape:
            actor = init_sharded(self.mesh, self.rollout.engine.decoder.initial_params, self.key)
        else:
            actor = load_params(self.work.folder, self.rollout.engine.decoder, self.mesh)
        return init_sharded(self.mesh, self._initial_state, actor)

    @property
    def state_shapes(self) -> TrainState:
        actor = jax.eval_shape(self.rollout.engine.decoder.initial_params, self.key)
        return placed_like(self.mesh, jax.eval_shape(self._initial_state, actor))

    def _lower_step(self) -> jax.stages.Lowered:
        state = self.state_shapes
        config = StepConfig(StarPO(), self.rollout, self.learner, DiagnosticsConfig())
        step = make_step(config, self.mesh, state)
        return step.lower(state, {}, self.codec, self.key)

    def _lower_rollout(self) -> jax.stages.Lowered:
        agent = ModelAgent(self.rollout, self.state_shapes.trainable["actor"], self.codec)
        with jax.set_mesh(self.mesh):
            return jax.jit(roll_out, compiler_options=self.options).lower(agent, self.key)

    @functools.cached_property
    def compiled_step(self) -> jax.stages.Compiled:
        return self._lower_step().compile()

    @functools.cached_property
    def compiled_rollout(self) -> jax.stages.Compiled:
        return self._lower_rollout().compile()

    def compile(self) -> None:
        """Compiles now, and side by side, what `play` and `step` would later."""
        with ThreadPoolExecutor() as pool:
            step = pool.submit(self._lower_step().compile)
            self.compiled_rollout = self._lower_rollout().compile()
            self.compiled_step = step.result()

    def play(self) -> tuple[float, Trajectories]:
        """Seconds and episodes of the rollout that the next step begins with."""
        key = jax.random.split(jax.random.fold_in(self.key, self.state.step))[0]
        agent = ModelAgent(self.rollout, self.state.trainable["actor"], self.codec)
        seconds, trajectories = timed(self.compiled_rollout, agent, key)
        return seconds, jax.device_get(trajectories)

    def step(self) -> tuple[float, dict[str, float]]:
        seconds, (self.state, report) = timed(
            self.compiled_step, self.state, {}, self.codec, self.key
        )
        metrics, due = jax.tree.map(float, report["train"]), self.work.sampled_tokens
        if metrics["sampled_tokens"] != due or metrics["skipped"] or metrics["kept_groups"] < 1:
            sys.exit(f"Our side did less than the whole work: {metrics}")
        return seconds, metrics

    def planned_bytes(self) -> int | None:
        return compiled_bytes(self.compiled_step)

    def measure(self) -> tuple[dict[str, float], Prompts]:
        """The figures of one step, and the prompts that it played."""
        rollout_seconds, trajectories = self.play()
        seconds, metrics = self.step()
        peak = mesh_peak(self.mesh, self.rollout.engine.network)
        figures = {
            "step": seconds,
            "rollout": rollout_seconds,
            "sampled_tokens": metrics["sampled_tokens"],
            "episode_tokens": metrics["tokens"],
            "padding": metrics["padding"],
            "log_prob_gap": metrics["log_prob_gap"],
            "peak_gflops": peak / 1e9,
            "share_of_peak": metrics["flops"] / seconds / peak,
        }
        return figures, turn_prompts(trajectories)


def _endless(envs: VectorEnv, tokenizer: Tokenizer, prompt_tokens: int) -> VectorEnv:
    missing = prompt_tokens - len(
        system_prefix_ids(tokenizer, envs.instructions[0], envs.config.enable_think)
    )
    env = EndlessSokoban(
        observation_format="grid_coord",
        filler_words=max(0, missing // len(tokenizer.encode(FILLER))),
        max_actions=max(10, envs.config.max_turns * envs.config.max_actions_per_turn),
    )
    return dataclasses.replace(envs, specs=(EnvSpec("CoordSokoban", env, envs.groups),))


def turn_prompts(trajectories: Trajectories) -> Prompts:
    """The ids that precede each reply, for a baseline to run on."""
    system_prefixes, prompts, _ = trajectories.dialogue
    episodes = [
        [ids[:length].tolist() for ids, length in zip(*episode, strict=True)]
        for episode in zip(*prompts, strict=True)
    ]
    for turns, ids, length in zip(episodes, *system_prefixes, strict=True):
        turns[0] = ids[:length].tolist() + turns[0]
    return episodes


def timed(function: Callable, *arguments: object) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start, result


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {name: float(np.median([run[name] for run in runs])) for name in runs[0]}
