"""Advantage estimators. Each takes a `Batch`, and answers by episode, by turn or by token.

To add one, write it here or in a file of your own: docs/extending.md has both ways.
"""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ragen_jax.algos import calls
from ragen_jax.algos.records import Batch, ByEpisode, ByToken, ByTurn
from ragen_jax.algos.statistics import (
    Peers,
    among,
    centered,
    last_of,
    standardize,
    whiten,
    z_scores,
)
from ragen_jax.extensions import estimators


def estimate(batch: Batch, report: calls.Report) -> tuple[ByToken, ByToken | None]:
    """Each trained token's advantage by `algorithm.estimator`, and the critic's target A + V."""
    assert batch.kept is not None
    estimator, trained = batch.settings.estimator, batch.mask & batch.kept[:, None, None, None]
    answer = calls.per_episode_turn_or_token(estimator, batch, report)
    advantages = jnp.where(trained, jnp.expand_dims(answer, tuple(range(answer.ndim, 4))), 0)
    targets = None if batch.values is None else advantages + batch.values
    return whiten(advantages, trained) if estimator.traits.whiten else advantages, targets


@estimators.register("gae", critic=True, whiten=True, outcome_reward=True)
def gae(batch: Batch) -> ByToken:
    """A_t = d_t + gamma lam A_t+1, with d_t = r_t + gamma V_t+1 - V_t (arXiv 1506.02438).

    This is PPO's estimator. `t` counts sampled tokens only, so it steps across observations.
    """
    settings = batch.settings
    return _gae(batch.token_rewards, batch.values, batch.mask, settings.gamma, settings.lam)


@estimators.register("bi_level_gae", critic=True, whiten=True, by_turn=True)
def bi_level_gae(batch: Batch) -> ByToken:
    """GAE over turn ends gives each turn a return, to end a GAE inside it (arXiv 2504.20073)."""
    settings, rewards, values = batch.settings, batch.token_rewards, batch.values
    assert values is not None
    ends = last_of(batch.mask)
    returns = _gae(rewards, values, ends, settings.turn_gamma, settings.lam) + values
    each_turn = (x[..., None, :] for x in (jnp.where(ends, returns, rewards), values, batch.mask))
    rewards, values, mask = each_turn
    return _gae(rewards, values, mask, settings.gamma, settings.lam)[..., 0, :]


@estimators.register("grpo", compares=True, aggregation="seq-mean-token-mean")
def grpo(batch: Batch, *, min_std: float = 0.0) -> ByEpisode:
    """A = (R - mean) / (std + 1e-6) within a group (Shao et al. 2024, arXiv 2402.03300)."""
    advantages = z_scores(batch.returns, batch.counted, min_std)
    if batch.settings.kl_in == "reward" and batch.tied is not None:
        # Where only the KL tells episodes apart, the std would undo its coefficient.
        advantages *= ~batch.tied[:, None]
    return advantages


@estimators.register("dr_grpo", compares=True, aggregation="seq-mean-token-sum")
def dr_grpo(batch: Batch) -> ByEpisode:
    """A = R - mean(R) within a group (Liu et al. 2025, arXiv 2503.20783)."""
    return centered(batch.returns, among(batch.counted, batch.returns))


@estimators.register("rloo", compares=True)
def rloo(batch: Batch) -> ByEpisode:
    """A = R - the mean of the group's other episodes (Ahmadian et al. 2024, arXiv 2402.14740)."""
    members = batch.counted.sum(-1, keepdims=True)
    return dr_grpo(batch) * members / jnp.maximum(members - 1, 1)


@estimators.register("gigpo", compares=True, by_turn=True)
def gigpo(batch: Batch) -> ByTurn:
    """A = R - mean(R) + omega (G - mean(G)) (Feng et al. 2025, arXiv 2505.10978).

    Each turn is a sample: it has its episode's return R, and its own discounted return G. The
    mean of R is over the group's turns, and that of G over those from the same state. The mode
    `mean_std_norm` divides each term by the std over the same turns.
    """
    settings, rewards = batch.settings, batch.rewards
    _, discounted = jax.lax.scan(
        lambda later, reward: (reward + settings.turn_gamma * later,) * 2,
        jnp.zeros(rewards.shape[1::-1]),
        rewards.T,
        reverse=True,
    )
    by_episode = jnp.stack([rewards, jnp.abs(rewards)]).sum(-1, keepdims=True)
    returns, magnitudes, discounted, states, played = (
        jnp.broadcast_to(x, rewards.shape).reshape(len(x), -1)
        for x in (*by_episode, discounted.T, batch.states, batch.played)
    )

    def relative(values: Array, peers: Peers) -> Array:
        deviations = centered(values, peers, magnitudes)
        by_std = settings.gigpo_mode == "mean_std_norm"
        return standardize(deviations, peers) if by_std else deviations

    in_group, in_state = among(played, returns), among(played, returns, states)
    found = relative(returns, in_group) + settings.turn_weight * relative(discounted, in_state)
    return found.reshape(rewards.shape)


def _gae(rewards: Array, values: Array | None, mask: Array, gamma: float, lam: float) -> Array:
    """Along the last two axes, turn and token, taken as one."""
    assert values is not None
    chex.assert_equal_shape([rewards, values, mask])

    # With C_t = V_t + lam A_t, the recursion is C_t = gamma lam C_t+1 + lam r_t + (1 - lam) V_t.
    # Such linear maps compose, so the scan takes log(tokens) steps.
    def after(later: tuple[Array, Array], own: tuple[Array, Array]) -> tuple[Array, Array]:
        return own[0] * later[0], own[0] * later[1] + own[1]

    slopes = jnp.where(mask, gamma * lam, 1.0)
    offsets = jnp.where(mask, lam * rewards + (1 - lam) * values, 0.0)
    maps = tuple(x.reshape(-1, x.shape[-2] * x.shape[-1]) for x in (slopes, offsets))
    _, carried = jax.lax.associative_scan(after, maps, reverse=True, axis=1)
    following = jnp.pad(carried[:, 1:], [(0, 0), (0, 1)]).reshape(mask.shape)
    return jnp.where(mask, rewards + gamma * following - values, 0.0)
