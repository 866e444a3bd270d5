"""The policy as an agent: it reads each message into its KV cache, and samples a reply."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool

from ragen_jax.engine.context import KVContext
from ragen_jax.engine.engine import Engine
from ragen_jax.engine.sampler import Generation, Sampling
from ragen_jax.envs.episode import TurnResult
from ragen_jax.envs.vector import Outcomes, Reply, VectorEnv
from ragen_jax.models.decoder import Params
from ragen_jax.rollout.budget import TokenBudget
from ragen_jax.rollout.context import PastTurn, TurnSize, frame_ids
from ragen_jax.rollout.episodes import Keys
from ragen_jax.rollout.trajectories import Dialogue, Trajectories, Turns
from ragen_jax.sharding import PyTree, constrain
from ragen_jax.text.codec import Codec
from ragen_jax.text.span import Span, Text, Tokens, concatenate, cut, resize, take, when


@dataclass(frozen=True)
class RolloutConfig:
    """All that is static about a rollout."""

    engine: Engine
    envs: VectorEnv
    budget: TokenBudget
    sampling: Sampling
    rows_per_prefix: int  # the episodes whose first prompts are the same, and so run once


class RolloutState(NamedTuple):
    """What the model carries from one turn to the next."""

    kv: KVContext
    history: Span  # as the `Context` keeps it
    message: Text  # of the coming turn
    prompt: Tokens
    prefilled: Array  # how much of that prompt the cache has already
    truncated: Bool[Array, " rows"]
    too_long: Bool[Array, " rows"]
    system_prefixes: Tokens  # one for each run of `rows_per_prefix` rows
    extras: PyTree = None  # a method's own


class Sampled(NamedTuple):
    """One turn's replies, as ids."""

    generation: Generation
    live: Bool[Array, " rows"]  # those that replied
    last: Bool[Array, " rows"]  # there is no room for a further turn


Record = tuple[Tokens, Tokens, Turns]  # a turn's prompt, reply and results


@struct.dataclass
class ModelAgent:
    """An `Agent`, and a pytree of the weights and the tokenizer's tables.

    `open`, `generate` and `close` are `begin`, `reply` and `finish` on arrays alone, so that they
    can be compiled between the steps of host environments.
    """

    traceable: ClassVar[bool] = True

    config: RolloutConfig = struct.field(pytree_node=False)
    params: Params
    codec: Codec  # `system_prefixes` has a row for each tag
    weights: Params | None = struct.field(default=None, kw_only=True)  # those that decoding takes

    def prepared(self) -> Self:
        """With the weights cast and arranged for decoding, which is done once a rollout."""
        return dataclasses.replace(self, weights=self.config.engine.prepare(self.params))

    @property
    def edge_codec(self) -> Codec:
        """For the `ids` that `open` and `close` take, of messages that a method may add to."""
        return self.codec

    def begin(self, episodes: Any, messages: Text, keys: Keys) -> RolloutState:
        firsts = first_rows(messages, self.config.envs.group_size)
        return self.open(messages, self.edge_codec.encode(firsts), keys)

    def reply(
        self, state: RolloutState, episodes: Any, keys: Keys
    ) -> tuple[RolloutState, Reply, Sampled]:
        state, sampled = self.generate(state, episodes.done, keys)
        with jax.named_scope("environment"):
            text = self.codec.decode(sampled.generation.tokens)
        return state, Reply(text, sampled.live, sampled.last), sampled

    def observe(
        self,
        state: RolloutState,
        sampled: Sampled,
        result: TurnResult,
        messages: Text,
        ids: Tokens | None = None,
    ) -> tuple[RolloutState, Record]:
        """`ids` are those of the `messages`, if the host has encoded them."""
        reply, live = sampled.generation, sampled.live
        turns = Turns(
            log_probs=reply.log_probs,
            entropies=reply.entropies,
            rewards=result.reward,
            penalties=result.penalty,
            valid=result.valid,
            effective=result.effective,
            cut=live & ~reply.stopped,
            state_hashes=result.state_hash,
            think_lengths=_tokens_within(self.codec, reply.tokens, result.think_length),
            grounding=result.grounding,
            messages=when(live, state.message),
            actions=result.actions,
        )
        turn = PastTurn(state.message, state.prompt, reply.tokens, result.actions)
        record = when(live, state.prompt), reply.tokens, turns
        return self._next_prompt(state, turn, messages, ids), record

    def finish(
        self, state: RolloutState, records: Record, episodes: Any, keys: Keys
    ) -> Trajectories:
        outcomes = self.config.envs.outcomes(episodes)
        return self.close(state, records, outcomes, self.edge_codec.encode(state.message), keys)

    def open(
        self, messages: Text, ids: Tokens, keys: Keys, prefixes: Tokens | None = None
    ) -> RolloutState:
        """Prefills what episodes share. `ids` are of each group's first message, or each run's.

        `prefixes` come between the system prefix and that message, one for each run of rows.
        """
        config, codec, size = self.config, self.codec, self.config.rows_per_prefix
        envs, budget, runs = config.envs, config.budget, config.envs.group_size // size
        tags = jnp.asarray(envs.group_specs.repeat(runs))
        prompts = repeat_rows(frame_ids(codec, ids), len(tags) // len(ids.length))
        shared = take(codec.system_prefixes, tags)
        kv, prefilled = config.engine.open_context(
            self.params,
            codec.system_prefixes,
            tags,
            concatenate([prefixes, prompts]) if prefixes else prompts,
            group_size=size,
            size=budget.context_size,
        )
        if prefixes:
            shared = concatenate([shared, prefixes])
            prefilled -= prefixes.length.repeat(size)
        # A prompt that fills the context ends its episode, so no more of one need be kept.
        capacity = min(prompts.capacity + codec.after_reply.capacity, budget.prefix + budget.suffix)
        capacity = budget.suffix if budget.context.windowed else capacity
        turn_size = TurnSize(messages.capacity, budget.reply, envs.actions_capacity)
        return RolloutState(
            kv=kv,
            history=constrain(budget.context.no_history(codec, envs.rows, turn_size), "rows"),
            message=messages,
            prompt=resize(repeat_rows(prompts, size), capacity),
            prefilled=prefilled,
            truncated=jnp.zeros(envs.rows, bool),
            too_long=~budget.has_room(shared.length, prompts.length).repeat(size),
            system_prefixes=shared,
        )

    def generate(
        self, state: RolloutState, done: Bool[Array, " rows"], keys: Keys
    ) -> tuple[RolloutState, Sampled]:
        """Prefills each prompt, and samples a reply in the room that is left."""
        budget, going = self.config.budget, ~done & ~state.too_long
        unseen = cut(state.prompt, state.prefilled, state.prompt.length)
        filled = state.prompt.length if budget.context.windowed else state.kv.length + unseen.length
        room = jnp.where(going, budget.suffix - filled, 0)
        kv, reply = self.sample(self.codec, state.kv, unseen, keys, room=room, cap=budget.reply)
        out_of_room = going & (room < budget.reply) & ~reply.stopped
        state = state._replace(kv=kv, truncated=state.truncated | out_of_room)
        return state, Sampled(reply, room > 0, out_of_room | state.too_long)

    def sample(
        self, codec: Codec, kv: KVContext, prompt: Tokens, keys: Keys, *, room: Array, cap: int
    ) -> tuple[KVContext, Generation]:
        """Appends `prompt` and samples up to `cap` tokens, for the rows with `room` after it."""
        assert self.weights is not None
        engine = self.config.engine
        return engine.generate(
            self.weights,
            engine.prefill(self.weights, kv, when(room > 0, prompt)),
            codec=codec,
            keys=keys,
            max_new_tokens=jnp.clip(room, 0, cap),
            max_reply=cap,
            sampling=self.config.sampling,
        )

    def close(
        self, state: RolloutState, records: Record, outcomes: Outcomes, ids: Tokens, keys: Keys
    ) -> Trajectories:
        """`ids` are those of the last messages, for a method that goes on from them."""
        (prompts, replies, turns), ended = records, outcomes._asdict()
        if (final := ended.pop("final_rewards")) is not None:
            is_last = (
                jnp.arange(turns.rewards.shape[1]) == (replies.length > 0).sum(-1)[:, None] - 1
            )
            turns = turns._replace(rewards=turns.rewards + is_last * final[:, None])
        shared = repeat_rows(state.system_prefixes, self.config.rows_per_prefix)
        return Trajectories(
            Dialogue(shared, prompts, replies),
            turns,
            truncated=state.truncated,
            too_long=state.too_long,
            last_messages=state.message,
            **ended,
        )

    @jax.named_scope("render")
    def _next_prompt(
        self, state: RolloutState, turn: PastTurn, message: Text, ids: Tokens | None
    ) -> RolloutState:
        context, kv = self.config.budget.context, state.kv
        history = context.remember(self.codec, state.history, turn)
        prompt = resize(context.prompt(self.codec, history, message, ids), state.prompt.capacity)
        if context.windowed:  # later keys cannot be kept, since they saw turns now forgotten
            kv = kv.rewound(state.system_prefixes.length, prompt.data[:, 0])
        prefilled = jnp.full_like(state.prefilled, context.windowed)
        return state._replace(
            kv=kv, history=history, message=message, prompt=prompt, prefilled=prefilled
        )


def first_rows(tree: PyTree, every: int) -> PyTree:
    """The first of each run of `every` rows."""
    return jax.tree.map(lambda x: x.reshape(-1, every, *x.shape[1:])[:, 0], tree)


def repeat_rows(tree: PyTree, count: int) -> PyTree:
    """Each row `count` times running."""
    return jax.tree.map(lambda x: jnp.repeat(x, count, 0), tree)


def _tokens_within(codec: Codec, tokens: Tokens, byte_count: Array) -> Array:
    """How many leading tokens start within the first `byte_count` bytes."""
    sizes = codec.spellings.length[tokens.data]
    return jnp.sum(tokens.mask & (jnp.cumsum(sizes, -1) - sizes < byte_count[:, None]), -1)
