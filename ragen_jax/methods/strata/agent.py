"""What StraTA adds to a rollout: strategies before the episodes, and judgments after them."""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Key

from ragen_jax.engine.context import KVContext
from ragen_jax.engine.sampler import Generation
from ragen_jax.envs.keys import turn_keys
from ragen_jax.envs.vector import Outcomes
from ragen_jax.methods.strata import prompts
from ragen_jax.methods.strata.config import Extras, Judgments, Reasoning, StrataConfig, Strategies
from ragen_jax.methods.strata.maths import diversity, spread_out
from ragen_jax.methods.strata.parts import Episodes, read_part
from ragen_jax.methods.strata.prompts import Request
from ragen_jax.methods.strata.text import is_strategy, read_judgment, without_closing
from ragen_jax.rollout.budget import TokenBudget
from ragen_jax.rollout.context import close_reply, frame_ids
from ragen_jax.rollout.episodes import Keys
from ragen_jax.rollout.model_agent import ModelAgent, Record, RolloutState, first_rows, repeat_rows
from ragen_jax.rollout.trajectories import Trajectories
from ragen_jax.sharding import constrain
from ragen_jax.text.codec import Codec
from ragen_jax.text.span import Text, Tokens, at_turn, concatenate, cut, resize

_BYTES_A_TOKEN = 8  # that the sentence encoder reads, which is twice the usual


@struct.dataclass
class StrataAgent(ModelAgent):
    """Its keys for strategies and for judgments are those of turns that are never played."""

    strata: StrataConfig = struct.field(pytree_node=False)
    budget: TokenBudget = struct.field(pytree_node=False)  # of writing a strategy

    @property
    def edge_codec(self) -> Codec:
        return prompts.open_ended(self.codec)

    def open(
        self, messages: Text, ids: Tokens, keys: Keys, prefixes: Tokens | None = None
    ) -> RolloutState:
        envs = self.config.envs
        own_keys = first_rows(turn_keys(keys, envs.config.max_turns)[0], envs.group_size)
        strategies = self._propose(ids, own_keys)
        if self.codec.chat:
            ids = repeat_rows(ids, self.strata.strategies)
            ids = prompts.with_strategy(self.codec, ids, strategies.tokens)
        else:
            prefixes = prompts.strategy_prefix(self.codec, strategies.tokens)
        state = super().open(messages, ids, keys, prefixes)
        strategies = repeat_rows(strategies, self.config.rows_per_prefix)
        system = self.codec.system_prefixes.length[envs.group_specs.repeat(envs.group_size)]
        fits = self.budget.has_room(system, (strategies.reasoning or strategies).prompts.length)
        return state._replace(too_long=state.too_long | ~fits, extras=strategies)

    def close(
        self, state: RolloutState, records: Record, outcomes: Outcomes, ids: Tokens, keys: Keys
    ) -> Trajectories:
        trajectories, judgments = super().close(state, records, outcomes, ids, keys), None
        if self.strata.max_judgment and self.config.budget.context.windowed:
            judgments = self._judge_in_parts(state, trajectories, keys)
        elif self.strata.max_judgment:
            judgments = self._judge_whole(state, trajectories, ids, keys)
        return trajectories._replace(extras=Extras(state.extras, judgments))

    @jax.named_scope("strategies")
    def _propose(self, messages: Tokens, keys: Key[Array, " group"]) -> Strategies:
        """From each group's first message, `strata.strategies` adjacent rows."""
        strata, budget, request = self.strata, self.budget, self.codec.extras.strategy
        codec = prompts.asking(self.codec, request)
        tags, count = jnp.asarray(self.config.envs.group_specs), strata.candidates
        asked = frame_ids(codec, messages)
        kv, prefilled = self.config.engine.open_context(
            self.params,
            codec.system_prefixes,
            tags,
            asked,
            group_size=count,
            size=budget.context_size,
        )
        asked = repeat_rows(asked, count)
        keys = constrain(jax.vmap(lambda key: jax.random.split(key, count))(keys).ravel(), "rows")
        unseen = cut(asked, prefilled, asked.length)
        _, thought, written = self._write(
            request, kv, unseen, keys, length=budget.suffix, cap=strata.max_strategy
        )

        if encoder := codec.extras.encoder:
            texts = resize(codec.decode(written.tokens), _BYTES_A_TOKEN * strata.max_strategy)
            embeddings = jax.vmap(lambda x: encoder.embed(without_closing(x)))(texts)
        else:
            embeddings = written.hidden_sums / jnp.maximum(written.tokens.length, 1)[:, None]
        choose = functools.partial(_choose, strata.strategies, centred=not encoder)
        chosen, before, after = jax.vmap(choose)(embeddings.reshape(len(tags), count, -1))

        def of_chosen(x: Array) -> Array:
            by_group = x.reshape(len(tags), count, *x.shape[1:])
            return jax.lax.collapse(jax.vmap(lambda own, at: own[at])(by_group, chosen), 0, 2)

        asked, thought, written = jax.tree.map(of_chosen, (asked, thought, written))
        valid, reasoning = jax.vmap(is_strategy)(codec.decode(written.tokens)), None
        if thought:
            reasoning = Reasoning(asked, thought.tokens, thought.log_probs)
            asked = prompts.after_reasoning(codec, request, thought.tokens)
            valid &= prompts.is_closed(codec, thought.tokens)
        spreads = repeat_rows((before, after), strata.strategies)
        found = Strategies(reasoning, asked, written.tokens, written.log_probs, valid, *spreads)
        if strata.swapped:
            found = jax.tree.map(lambda x: jnp.roll(x, strata.strategies, 0), found)
        return found

    @jax.named_scope("judgments")
    def _judge_whole(
        self, state: RolloutState, trajectories: Trajectories, messages: Tokens, keys: Keys
    ) -> Judgments:
        """The cache has the episode, which the last of its `messages` and the request follow."""
        played, request = trajectories.played, self.codec.extras.judgment
        count = played.sum(-1)
        closing = close_reply(self.codec, at_turn(trajectories.dialogue.replies, count - 1))
        asked = concatenate([closing, messages, request.before_reply])
        found = self._judge(state.kv, asked, keys, 0, count, played.shape[1])[1]
        texts = jax.tree.map(lambda x: x[:, None], found[:2])
        return found._replace(reasoning=texts[0], tokens=texts[1])

    @jax.named_scope("judgments")
    def _judge_in_parts(
        self, state: RolloutState, trajectories: Trajectories, keys: Keys
    ) -> Judgments:
        """The cache has forgotten the episode. Read whole, a long one would cost its square."""
        codec, budget, turns = self.codec, self.config.budget, trajectories.played.shape[1]
        episodes = Episodes(trajectories.dialogue, trajectories.turns.messages, state.message)
        length = budget.suffix + budget.epilogue
        room = length - prompts.judging_tokens(codec, self.strata)

        def add_part(loop: tuple) -> tuple:
            number, first, kv, so_far = loop
            part = read_part(codec, budget.context, episodes, first, room, length)
            asked = concatenate([part.tokens, prompts.judging(codec, part.stop == episodes.turns)])
            kv = kv.rewound(state.system_prefixes.length, asked.data[:, 0])
            asked = cut(asked, jnp.ones_like(asked.length), asked.length)
            kv, found = self._judge(kv, asked, keys, number, part.stop - first, turns)
            return number + 1, part.stop, kv, _with_part(so_far, found, first, part.stop)

        def no_texts(cap: int) -> Tokens:
            counts = jnp.zeros(trajectories.played.shape, jnp.int32)
            return Tokens(jnp.zeros((*counts.shape, cap), jnp.int32), counts)

        reasoning = no_texts(self.strata.max_reasoning) if self.strata.max_reasoning else None
        tokens, flagged = no_texts(self.strata.max_judgment), jnp.zeros_like(trajectories.played)
        blank = constrain(Judgments(reasoning, tokens, episodes.turns > 0, flagged), "rows")
        start = jnp.int32(0), jnp.zeros_like(episodes.turns), state.kv, blank
        return jax.lax.while_loop(lambda x: (x[1] < episodes.turns).any(), add_part, start)[-1]

    def _judge(
        self, kv: KVContext, asked: Tokens, keys: Keys, part: ArrayLike, count: Array, turns: int
    ) -> tuple[KVContext, Judgments]:
        """Of the `count` replies that the judge has read, which it numbers from 1."""
        budget, cap = self.config.budget, self.strata.max_judgment
        keys = turn_keys(keys, self.config.envs.config.max_turns + 1 + part)[0]
        length = jnp.where(count > 0, budget.suffix + budget.epilogue, 0)
        request = self.codec.extras.judgment
        kv, thought, written = self._write(request, kv, asked, keys, length=length, cap=cap)
        tokens = written.tokens
        readable, listed = jax.vmap(read_judgment, (0, None))(self.codec.decode(tokens), turns)
        listed &= jnp.arange(turns) < count[:, None]
        return kv, Judgments(thought.tokens if thought else None, tokens, readable, listed)

    def _write(
        self,
        request: Request,
        kv: KVContext,
        prompt: Tokens,
        keys: Keys,
        *,
        length: ArrayLike,
        cap: int,
    ) -> tuple[KVContext, Generation | None, Generation]:
        """Reasoning, if there is to be any, and then the text. A row's `kv` can hold `length`."""
        codec, thought = prompts.asking(self.codec, request), None
        room = length - kv.length - prompt.length
        if most := self.strata.max_reasoning:
            own_keys, keys = jax.vmap(jax.random.split, out_axes=1)(keys)
            thinking = prompts.for_reasoning(codec)
            kv, thought = self.sample(thinking, kv, prompt, own_keys, room=room, cap=most)
            prompt = prompts.after_reasoning(codec, request, thought.tokens)
            room -= thought.tokens.length + prompt.length
        kv, written = self.sample(codec, kv, prompt, keys, room=room, cap=cap)
        return kv, thought, written


def _with_part(so_far: Judgments, part: Judgments, first: Array, stop: Array) -> Judgments:
    put = jax.vmap(lambda at, texts, text: texts.at[at].set(text, mode="drop"))
    reasoning, tokens = jax.tree.map(functools.partial(put, first), so_far[:2], part[:2])
    readable = so_far.readable & (part.readable | (first == stop))
    flagged = so_far.flagged | jax.vmap(jnp.roll)(part.flagged, first)
    return Judgments(reasoning, tokens, readable, flagged)


def _choose(count: int, embeddings: Array, centred: bool) -> tuple[Array, Array, Array]:
    chosen, distances = spread_out(embeddings, count, centred)
    if count == len(embeddings):  # in their own order, which rounding cannot change
        chosen = jnp.arange(count)
    return chosen, diversity(distances), diversity(distances[chosen][:, chosen])
