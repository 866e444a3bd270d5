"""One training step as one compiled, sharded program."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Key

from ragen_jax.models.decoder import Params
from ragen_jax.rollout.episode import Rollout, roll_out
from ragen_jax.rollout.trajectories import Trajectories
from ragen_jax.sharding import replicated, weight_shardings
from ragen_jax.text.codec import Codec
from ragen_jax.training.objective import Metrics
from ragen_jax.training.state import TrainState
from ragen_jax.training.update import Learner, update


def make_step(rollout: Rollout, learner: Learner, mesh: Mesh, like: TrainState) -> Callable:
    """`step(state, frozen, codec, seed) -> (state, metrics)`; the state passed in is consumed."""

    def train_step(
        state: TrainState, frozen: dict[str, Params], codec: Codec, seed: Key[Array, ""]
    ) -> tuple[TrainState, Metrics]:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            key = jax.random.fold_in(seed, state.step)
            trajectories = roll_out(rollout, state.trainable["actor"], codec, key)
            state, metrics = update(learner, state, frozen, trajectories)
            return state._replace(step=state.step + 1), metrics | _describe(trajectories)

    shardings = weight_shardings(mesh, like), replicated(mesh)
    return jax.jit(train_step, out_shardings=shardings, donate_argnums=0)


def _describe(trajectories: Trajectories) -> Metrics:
    turns = jnp.maximum(trajectories.played.sum(), 1)
    tokens = trajectories.dialogue.replies.length.sum()
    return {
        "reward": trajectories.returns.mean(),
        "success": trajectories.success.mean(),
        "num_actions": trajectories.num_actions.mean(),
        "valid": trajectories.turns.valid.sum() / turns,
        "entropy": trajectories.turns.entropies.sum() / jnp.maximum(tokens, 1),
        "reply_tokens": tokens / turns,
        "truncated": trajectories.truncated.mean(),
        "split_fallback": trajectories.split_fallback.mean(),
    }
