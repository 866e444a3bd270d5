"""Shows what a run would train on and what it would need, without weights or a run folder."""

import time
from pathlib import Path

import jax
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from ragen_jax.config.validation import validate
from ragen_jax.engine.kernels import explaining_kernels
from ragen_jax.engine.launches import Program
from ragen_jax.engine.targets import JAX_SHARE, Card, Target
from ragen_jax.errors import InputError
from ragen_jax.evaluation.transcript import format_tokens
from ragen_jax.files import write_text
from ragen_jax.learner.state import Frozen, TrainState, actor_of
from ragen_jax.models.architecture import Architecture
from ragen_jax.models.huggingface import locate_model
from ragen_jax.models.shapes import SHAPES, STAND_IN_VOCABULARY
from ragen_jax.rollout.trajectories import Dialogue, Transcripts
from ragen_jax.sharding import placed_like
from ragen_jax.text.codec import Codec
from ragen_jax.text.tokenizer import Tokenizer
from ragen_jax.training import console, memory, start
from ragen_jax.training.compiling import input_shapes, make_step
from ragen_jax.training.experiment import Experiment, build_experiment, named_model
from ragen_jax.training.host_plan import plan_host_step
from ragen_jax.training.warm_start import tokenize

_SHOWN_TURNS = 5  # under a window, or as many as it takes for the window to move
_MOST_SHARE = 0.95  # of a card: the driver and NCCL need the rest


def dry_run(config: ConfigDict, target: Target | None = None, hlo: Path | None = None) -> None:
    """Compiles the step for `target`, or else for the devices here, and writes it to `hlo`."""
    validate(config)
    experiment = build_experiment(config, _without_weights(config), target)
    on_host = experiment.rollout.envs.on_host  # its step is several programs, shaped by play
    if on_host and hlo:
        raise InputError("--hlo needs an environment in JAX, whose step is one program.")
    state, frozen = placed_like(experiment.mesh, start.state_shapes(experiment))
    console.setting(experiment)
    _show_episode(experiment)
    _show_sharding(state, frozen)
    _show_reckoning(experiment, state, frozen)
    if on_host:
        if target:
            _plan_host_step(experiment, state, frozen, target)
        return
    print("\nCompiling the step ...", flush=True)
    began = time.process_time()
    with explaining_kernels(experiment.rollout.engine.network.kernel):
        step = _compile_step(experiment, state, frozen, target)
    print(f"Compiling took {time.process_time() - began:.0f} CPU seconds.")
    platform = experiment.rollout.engine.network.platform
    console.memory(step, platform)
    if hlo:
        write_text(hlo, step.as_text() or "")
    if target:
        _show_fit(target.card, memory.compiled_bytes(step) or 0)
    if platform.name == "gpu":
        _show_launches(Program(step.as_text() or ""))
    elif platform.name == "cpu":
        print("It was compiled for a CPU. --target=h100 compiles it for a GPU that is not here.")


def _plan_host_step(
    experiment: Experiment, state: TrainState, frozen: Frozen, target: Target
) -> None:
    """Its programs run one after another, so it needs what the largest does."""
    print("\nCompiling the step's programs. On a device, with all that is kept between them:")
    sizes = []
    with explaining_kernels(experiment.rollout.engine.network.kernel):
        for name, size in plan_host_step(experiment, state, frozen, target):
            print(f"  {name:<42}{size / 1e9:>7.2f} GB", flush=True)
            sizes.append(size)
    _show_fit(target.card, max(sizes))


def _compile_step(
    experiment: Experiment, state: TrainState, frozen: Frozen, target: Target | None
) -> jax.stages.Compiled:
    """From shapes alone."""
    mesh = experiment.mesh
    inputs = input_shapes(experiment.codec, mesh)
    step = make_step(experiment.step, mesh, state)
    return step.lower(state, frozen, *inputs).compile(target.compiler_options if target else None)


def _without_weights(config: ConfigDict) -> tuple[Architecture, Tokenizer | None]:
    """The model, or the known shape of one that cannot be downloaded."""
    if config.model.path in SHAPES:
        try:
            locate_model(config.model.path, weights=False)
        except InputError:
            print(
                f"{config.model.path} cannot be downloaded. This uses its known shape and a "
                "stand-in tokenizer, so token counts are rough."
            )
            config.builtin.vocab_size = STAND_IN_VOCABULARY
            return SHAPES[config.model.path], None
    return named_model(config, weights=False)[:2]


def _show_episode(experiment: Experiment) -> None:
    plan, budget = start.warm_start_config(experiment), experiment.rollout.budget

    @jax.jit
    def dialogues(codec: Codec, shown: Transcripts) -> list[Dialogue]:
        return [dialogue for _, dialogue in tokenize(plan, codec, shown, only_rl=True)]

    shown = plan.method.demonstrate(plan.envs, jax.random.key(0), 0)
    dialogue, *others = jax.device_get(dialogues(experiment.codec, shown))
    print("\nA scripted episode as the model sees it. It is trained on the tokens in [[ ]].")
    for other in others:
        print(format_tokens(other, 0, experiment.tokenizer), end="\n\n")
    turns = min(plan.envs.config.max_turns, max(_SHOWN_TURNS, budget.context.turns + 1))
    for row in range(turns if budget.context.windowed else 1):
        if dialogue.replies.length[row].any():
            print(format_tokens(dialogue, row, experiment.tokenizer), end="\n\n")
    context = experiment.config.rollout.max_context
    verdict = "fits" if budget.worst_case <= context else "would be truncated"
    print(
        f"Worst case: {budget.worst_case} tokens, with the longest messages seen and every reply "
        f"at rollout.max_reply. With rollout.max_context={context} it {verdict}."
    )


def _show_sharding(state: TrainState, frozen: Frozen) -> None:
    print(f"\n{'actor weight':<30}{'shape':<22}on each device")
    for name, weight in flatten_dict(actor_of(state, frozen), sep="/").items():
        part = weight.sharding.shard_shape(weight.shape)
        print(f"{name:<30}{weight.shape!s:<22}{part!s:<22}{weight.dtype}")


def _show_reckoning(experiment: Experiment, state: TrainState, frozen: Frozen) -> None:
    rollout, learner, mesh = experiment.rollout, experiment.learner, experiment.mesh
    _, shapes = memory.micro_batch_shapes(rollout, learner, mesh)
    listed = ", or ".join(f"{rows} x {width} tokens" for width, rows in shapes)
    print(f"\nA micro-batch of the update has, on each device: {listed}.")
    breakdown = memory.reckon(rollout, learner, mesh, state, frozen)
    print("Memory a device, reckoned from shapes:")
    for stage, parts in breakdown._asdict().items():
        for name, size in parts.items():
            print(f"  {stage:<9}{name:<33}{size / 1e9:>7.2f} GB")
    print(f"  {'peak':<42}{breakdown.peak / 1e9:>7.2f} GB", flush=True)


def _show_fit(card: Card, planned: int) -> None:
    share = planned / (card.gigabytes * 1e9)
    if share <= JAX_SHARE:
        verdict = f"It fits in the {JAX_SHARE:.0%} that JAX takes by default."
    elif share <= _MOST_SHARE:
        verdict = f"It fits with XLA_CLIENT_MEM_FRACTION={_MOST_SHARE}."
    else:
        verdict = f"It does not fit. {memory.MEMORY_ADVICE}"
    print(f"That is {share:.0%} of the {card.gigabytes} GB of one {card.name}. {verdict}")
    print("The plan has XLA's attention and no autotuning, since cuDNN and tuning need the card.")


def _show_launches(program: Program) -> None:
    print(
        f"\n{'stage':<14}{'launches':>9}{'waits':>7}   for one round of each loop of unknown length"
    )
    for stage, cost in program.by_stage().items():
        print(f"{stage:<14}{cost.launches:>9,}{cost.waits:>7,}")
    token = program.token()
    print(
        f"A token launches {token.launches} kernels and copies {token.copied_bytes / 1e6:.0f} MB. "
        f"The host waits {token.waits} times inside it, and once after it."
    )
