"""The step as compiled, sharded programs: one, or with host environments a few."""

from collections.abc import Callable

import jax
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Key

from ragen_jax import step
from ragen_jax.algos.calls import Report
from ragen_jax.evaluation.metrics import means_of
from ragen_jax.learner.samples import SAMPLE, with_info
from ragen_jax.learner.state import Frozen, TrainState
from ragen_jax.sharding import PyTree, replicated, weight_shardings
from ragen_jax.step import StepConfig
from ragen_jax.text.codec import Codec
from ragen_jax.text.span import Text, Tokens

Step = Callable[..., tuple[TrainState, Report]]


def make_step(config: StepConfig, mesh: Mesh, like: TrainState) -> jax.stages.Wrapped:
    """`step(state, frozen, codec, seed) -> (state, report)`; the state passed in is consumed."""
    return _compiled(step.train_step, config, mesh, like)


def make_learn(config: StepConfig, mesh: Mesh, like: TrainState) -> jax.stages.Wrapped:
    """The step after its rollout: `learn(state, frozen, trajectories, seed)`."""
    return _compiled(step.learn, config, mesh, like)


def make_host_step(config: StepConfig, mesh: Mesh, like: TrainState) -> Step:
    """The step for host environments. The state is consumed only once the episodes are played."""
    learn = make_learn(config, mesh, like)

    def train_step(
        state: TrainState, frozen: Frozen, codec: Codec, seed: Key[Array, ""]
    ) -> tuple[TrainState, Report]:
        with jax.set_mesh(mesh):
            trajectories = step.play(config, state, frozen, codec, seed)
        state, report = learn(state, frozen, trajectories._replace(info=None), seed)
        # Its names come and go, and each set of them would be a program of its own.
        report["train"] |= means_of(trajectories.info)
        if SAMPLE in report and trajectories.info is not None:
            report[SAMPLE] = with_info(report[SAMPLE], trajectories.info)
        return state, report

    return train_step


def place_inputs(codec: Codec, seed: int, mesh: Mesh) -> tuple[Codec, Key[Array, ""]]:
    """The step's last two arguments, on every device."""
    # `device_put` cannot spread a key over several hosts.
    key = jax.jit(lambda: jax.random.key(seed), out_shardings=replicated(mesh))()
    return jax.device_put(codec, replicated(mesh)), key


def input_shapes(codec: Codec, mesh: Mesh) -> tuple[Codec, Key[Array, ""]]:
    """The same as shapes alone, for a program that will not be run."""
    if codec.host_tokenizer:
        codec = _Uncalled(**vars(codec))
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated(mesh)),
        (codec, jax.random.key(0)),
    )


@struct.dataclass
class _Uncalled(Codec):
    """A call to the host cannot be compiled for a card that is not here. This has its buffers."""

    def encode(self, text: Text) -> Tokens:
        return Tokens(text.data.astype("int32"), text.length)


def _compiled(
    function: Step, config: StepConfig, mesh: Mesh, like: TrainState
) -> jax.stages.Wrapped:
    def on_mesh(state: TrainState, *inputs: PyTree) -> tuple[TrainState, Report]:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return function(config, state, *inputs)

    on_mesh.__name__ = function.__name__
    shardings = weight_shardings(mesh, like), replicated(mesh)
    options = config.rollout.engine.network.platform.compiler_options
    return jax.jit(on_mesh, out_shardings=shardings, donate_argnums=0, compiler_options=options)
