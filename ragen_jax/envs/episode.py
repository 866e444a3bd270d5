"""One episode of a device environment: its messages, its action budget and the format penalty."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from ragen_jax.envs.base import Demonstration, Environment, Grounding
from ragen_jax.envs.config import ACTIONS_LEFT, INVALID_WARNING, REWARD, EpisodeConfig, Split
from ragen_jax.envs.host.protocol import SPLIT_TRIES, VALIDATION_ONE_IN
from ragen_jax.envs.sampling import draw_until_accepted
from ragen_jax.errors import InputError
from ragen_jax.text.format import decimal, integer, join, literal
from ragen_jax.text.parse import parse_chat_reply, parse_reply, split_actions
from ragen_jax.text.span import Text, cut, flatten, when

Tree = TypeVar("Tree")


class EpisodeState(NamedTuple):
    """One episode, or a batch. In a `VectorEnv`, `state` is a tuple with an entry a tag."""

    state: Any
    state_hash: UInt32[Array, "*rows"]
    done: Bool[Array, "*rows"]
    success: Bool[Array, "*rows"]
    num_turns: Int[Array, "*rows"]
    num_actions: Int[Array, "*rows"]
    last_reward: Float[Array, "*rows"]
    last_invalid: Bool[Array, "*rows"]
    split_fallback: Bool[Array, "*rows"]  # the retries ran out, so the start is of the other split


class TurnResult(NamedTuple):
    """What one reply did."""

    state_hash: UInt32[Array, "*rows"]  # of the state that the turn began in
    reward: Float[Array, "*rows"]  # from the environment alone
    penalty: Float[Array, "*rows"]
    valid: Bool[Array, "*rows"]  # well formed, with at least one action and no unknown one
    effective: Bool[Array, "*rows"]  # some action had an effect
    think_length: Int[Array, "*rows"]  # in bytes
    actions: Text  # those that were run, split by the separator
    grounding: Grounding


def start(env: Environment, split: Split, key: PRNGKeyArray) -> EpisodeState:
    """A new episode whose initial state belongs to `split`."""

    def draw(key: PRNGKeyArray) -> tuple[Any, Bool[Array, ""]]:
        state = env.reset(key)
        return state, is_for_validation(env, state) == (split == "val")

    if split == "any" or not env.splits_content:
        state, in_split = env.reset(key), jnp.array(True)
    else:
        state, in_split = draw_until_accepted(draw, key, SPLIT_TRIES)
    return start_from(env, state)._replace(split_fallback=~in_split)


def is_for_validation(env: Environment, state: Any) -> Bool[Array, ""]:
    """Whether a start is among the one in five that training never plays."""
    return env.content_hash(state) % VALIDATION_ONE_IN == 0


def start_from(env: Environment, state: Any) -> EpisodeState:
    """A new episode in a given state."""
    no, zero = jnp.array(False), jnp.int32(0)
    return EpisodeState(
        state=state,
        state_hash=env.content_hash(state),
        done=no,
        success=no,
        num_turns=zero,
        num_actions=zero,
        last_reward=jnp.float32(0),
        last_invalid=no,
        split_fallback=no,
    )


def message(env: Environment, config: EpisodeConfig, episode: EpisodeState) -> Text:
    """What the agent reads before its next reply."""
    if config.is_chat:
        return env.render(episode.state)
    left = env.max_actions - episode.num_actions
    left = jnp.clip(config.most_left(env, episode.num_turns), 0, left)
    reward = join(REWARD, decimal(episode.last_reward, env.reward_places, env.reward_digits), "\n")
    return join(
        when(episode.last_invalid, literal(INVALID_WARNING)),
        when(episode.num_turns > 0, reward),
        env.render(episode.state),
        f"\n{ACTIONS_LEFT}",
        integer(left, len(str(env.max_actions))),
    )


def play_turn(
    env: Environment, config: EpisodeConfig, episode: EpisodeState, reply: Text, key: PRNGKeyArray
) -> tuple[EpisodeState, TurnResult]:
    """Runs the actions of a reply. A finished episode stays as it is and gives zeros."""
    parsed = (parse_chat_reply if config.is_chat else parse_reply)(reply, config.enable_think)
    separator = config.action_separator if config.splits_answer(env) else None
    limit = config.actions_per_turn(env)
    actions = split_actions(parsed.answer, separator, limit, env.action_capacity)
    given = parsed.well_formed & (actions.length > 0)

    def run(
        before: EpisodeState, slot: tuple[Text, Array, PRNGKeyArray]
    ) -> tuple[EpisodeState, tuple]:
        action, is_given, step_key = slot
        state, outcome = env.step(before.state, action, step_key)
        after = before._replace(
            state=state,
            done=outcome.done | (before.num_actions + 1 >= env.max_actions),
            success=outcome.success,
            num_actions=before.num_actions + 1,
        )
        runs = is_given & outcome.valid & ~before.done
        reward = jnp.where(runs, outcome.reward, 0).astype(jnp.float32)
        return _select(runs, after, before), (reward, outcome.valid, runs, outcome.effective)

    slots = (actions, given, jax.random.split(key, limit))
    played, (rewards, known, ran, effective) = jax.lax.scan(run, episode, slots)
    valid = given.any() & (known | ~given).all()
    played = played._replace(
        state_hash=env.content_hash(played.state),
        num_turns=episode.num_turns + 1,
        last_reward=rewards.sum(),
        last_invalid=~valid,
    )
    penalty = jnp.where(valid, 0, jnp.float32(config.format_penalty))
    reasoning = cut(reply, 0, parsed.think_length)
    grounding = env.ground(episode.state, reasoning) if config.enable_think else None
    result = TurnResult(
        state_hash=episode.state_hash,
        reward=rewards.sum(),
        penalty=penalty,
        valid=valid,
        effective=(ran & effective).any(),
        think_length=parsed.think_length,
        actions=as_answer(config, when(ran, actions)),
        grounding=grounding or Grounding(*jnp.zeros(3, jnp.int32)),
    )
    return _select(episode.done, (episode, jax.tree.map(jnp.zeros_like, result)), (played, result))


def demonstration(
    env: Environment, episode: EpisodeState, key: PRNGKeyArray, count: int
) -> Demonstration:
    """Random actions, for an environment that demonstrates nothing."""
    return env.demonstrate(episode.state, key, count) or _random_play(env, episode, key, count)


def demonstrated_reply(
    env: Environment, config: EpisodeConfig, episode: EpisodeState, key: PRNGKeyArray
) -> Text:
    """The reply that the warm start teaches in this state."""
    return as_reply(config, demonstration(env, episode, key, config.actions_per_turn(env)))


def solved_reply(
    env: Environment, config: EpisodeConfig, episode: EpisodeState, key: PRNGKeyArray
) -> Text:
    """The demonstration's reasoning, with the solver's next actions."""
    count, solution = config.actions_per_turn(env), env.solve(episode.state)
    if solution is None:
        raise InputError(
            f"warm_start.actions is 'solver', but {type(env).__name__} has no solver for these "
            "settings. Use 'naive'."
        )
    shown = env.demonstrate(episode.state, key, count)
    actions = jax.tree.map(lambda x: x[:count], solution.actions)
    return as_reply(config, Demonstration(shown.reasoning if shown else literal(""), actions))


def random_reply(
    env: Environment, config: EpisodeConfig, episode: EpisodeState, key: PRNGKeyArray
) -> Text:
    """A well-formed reply of random actions."""
    return as_reply(config, _random_play(env, episode, key, config.actions_per_turn(env)))


def _random_play(
    env: Environment, episode: EpisodeState, key: PRNGKeyArray, count: int
) -> Demonstration:
    actions = jax.vmap(env.random_action, (None, 0))(episode.state, jax.random.split(key, count))
    return Demonstration(literal(""), actions)


def as_reply(config: EpisodeConfig, shown: Demonstration) -> Text:
    """The reply as it follows the forced opening tag."""
    answer = as_answer(config, shown.actions)
    if config.is_chat:
        thought = join("<think>", shown.reasoning, "</think>")
        return join(when(config.enable_think & (shown.reasoning.length > 0), thought), answer)
    if config.enable_think:
        return join(shown.reasoning, "</think><answer>", answer, "</answer>")
    return join(answer, "</answer>")


def as_answer(config: EpisodeConfig, actions: Text) -> Text:
    """The actions that are not empty, with the separator between them."""
    separator, given = literal(f" {config.action_separator} "), actions.length > 0
    separated = join(when(given & (jnp.cumsum(given) > 1), separator), actions)
    return flatten(separated, len(given) * separated.capacity - separator.capacity)


def _select(condition: Bool[Array, ""], chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)
