"""The arithmetic that a step needs."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ragen_jax.learner.batches import SubBatch
from ragen_jax.models.architecture import Architecture
from ragen_jax.rollout.budget import TokenBudget
from ragen_jax.rollout.trajectories import Dialogue


def step_flops(sub_batch: SubBatch, lora: bool) -> Float[Array, ""]:
    """Of rollout and update. Only what the update could train on counts, and no recomputation."""
    config, algorithm = sub_batch.config, sub_batch.config.algorithm
    shape = config.scorer.engine.decoder.architecture
    layers, head = forward_flops(shape, config.budget, sub_batch.dialogue, config.group_size)
    kept = sub_batch.mask.reshape(len(layers), -1).any(-1)
    trained = (layers + head + layers * (algorithm.critic == "separate")) * (2 if lora else 3)
    scored = layers * bool(algorithm.critic) + (layers + head) * algorithm.needs_reference
    return jnp.sum(layers + head + kept * (config.epochs * trained + scored))


def forward_flops(
    shape: Architecture, budget: TokenBudget, dialogue: Dialogue, group_size: int
) -> tuple[Float[Array, " group"], Float[Array, " group"]]:
    """Of the layers and of the output head, on real tokens only and on each prefix once."""
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    weights = shape.width * (2 * queries + 2 * keys + 3 * shape.mlp_width)

    def up_to(tokens: Array) -> Array:
        tokens = tokens.astype(jnp.float32)
        beyond = jnp.maximum(tokens - shape.window, 0)  # the pairs that a sliding layer masks
        masked = len(shape.sliding_layers) * 2 * queries * beyond * (beyond + 1)
        return shape.layers * 2 * tokens * (weights + queries * (tokens + 1)) - masked

    shared, prompts, replies = (part.length for part in dialogue)
    ends = shared[:, None] + prompts + replies
    if not budget.context.windowed:
        ends = (shared + jnp.sum(prompts + replies, -1))[:, None]
    shared = budget.shared_length(shared, prompts[:, 0])
    layers = jnp.sum(up_to(ends) - up_to(shared)[:, None], -1) + up_to(shared) / group_size
    head = 2.0 * shape.width * shape.vocab_size * replies.sum(-1)
    return layers.reshape(-1, group_size).sum(-1), head.reshape(-1, group_size).sum(-1)
