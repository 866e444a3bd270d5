"""Advantage estimators. Token arrays are `[episode, turn, token]`, masked to the sampled tokens."""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def centered(returns: Float[Array, "group member"]) -> Float[Array, "group member"]:
    """R - mean(R), exactly 0 in a tied group.

    Sums of the same rewards in another order differ in their last bits, and a float32 mean of
    equal numbers need not equal them. Dividing by the std would blow either up to order 1.
    """
    spread = jnp.ptp(returns, axis=-1, keepdims=True)
    tied = spread <= 1e-6 * jnp.maximum(jnp.abs(returns).max(-1, keepdims=True), 1.0)
    return jnp.where(tied, 0.0, returns - returns.mean(-1, keepdims=True))


def group_std(returns: Float[Array, "group member"]) -> Float[Array, " group"]:
    """The sample standard deviation; 0 for a group of one."""
    return jnp.sqrt(jnp.square(centered(returns)).sum(-1) / max(returns.shape[-1] - 1, 1))


def grpo(returns: Float[Array, "group member"]) -> Float[Array, "group member"]:
    """A = (R - mean) / (std + 1e-6) within a group (Shao et al. 2024, arXiv 2402.03300)."""
    return centered(returns) / (group_std(returns)[:, None] + 1e-6)


def on_last_token(
    returns: Float[Array, " episode"], mask: Bool[Array, "episode turn token"]
) -> Float[Array, "episode turn token"]:
    flat = mask.reshape(len(mask), -1)
    last = flat & (jnp.cumsum(flat, -1) == flat.sum(-1, keepdims=True))
    return (last * returns[:, None]).reshape(mask.shape)


def gae(rewards: Array, values: Array, mask: Array, gamma: float, lam: float) -> Array:
    """A_t = d_t + gamma lam A_t+1, with d_t = r_t + gamma V_t+1 - V_t (arXiv 1506.02438).

    `t` counts sampled tokens only, so the recursion steps across observations.
    """
    chex.assert_equal_shape([rewards, values, mask])

    def back(
        later: tuple[Array, Array], token: tuple[Array, ...]
    ) -> tuple[tuple[Array, Array], Array]:
        (next_value, next_advantage), (reward, value, sampled) = later, token
        advantage = reward + gamma * (next_value + lam * next_advantage) - value
        carried = jnp.where(sampled, value, next_value), jnp.where(sampled, advantage, later[1])
        return carried, jnp.where(sampled, advantage, 0.0)

    by_token = tuple(x.reshape(len(mask), -1).T for x in (rewards, values, mask))
    zeros = jnp.zeros(len(mask))
    return jax.lax.scan(back, (zeros, zeros), by_token, reverse=True)[1].T.reshape(mask.shape)


def whiten(x: Array, mask: Array) -> Array:
    """Zero mean and unit sample variance over the masked entries; 0 elsewhere."""
    count = mask.sum()
    deviation = jnp.where(mask, x - jnp.sum(x, where=mask) / jnp.maximum(count, 1), 0.0)
    variance = jnp.square(deviation).sum() / jnp.maximum(count - 1, 1)
    return deviation * jax.lax.rsqrt(variance + 1e-8)
