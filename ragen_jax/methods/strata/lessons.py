"""StraTA's demonstrations as training sequences: episodes, strategies and judgments."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ragen_jax.methods.base import Lesson
from ragen_jax.methods.strata import prompts
from ragen_jax.methods.strata.config import StrataConfig
from ragen_jax.methods.strata.parts import Episodes, read_part
from ragen_jax.methods.strata.prompts import Request, as_turns
from ragen_jax.methods.strata.text import write_judgment
from ragen_jax.rollout.budget import TokenBudget
from ragen_jax.rollout.context import Context, close_reply
from ragen_jax.rollout.trajectories import Dialogue, Transcripts
from ragen_jax.text.codec import Codec
from ragen_jax.text.format import join
from ragen_jax.text.parse import END_THINK
from ragen_jax.text.span import Text, Tokens, at_turn, concatenate, cut, resize, when

_Turns = tuple[Tokens, Tokens]  # the prompts and the replies


def lessons(
    config: StrataConfig,
    strategy_budget: TokenBudget,
    codec: Codec,
    episodes: Lesson,
    transcripts: Transcripts,
    only_rl: bool,
) -> list[Lesson]:
    """See `Method.lessons`."""
    (budget, (system, asked, replies)), written = episodes, transcripts.extras
    plain, edges = replace(codec, chat=None), prompts.open_ended(codec)

    def exchange(request: Request, prompt: list[Tokens], facts: Text, text: Tokens) -> _Turns:
        """One turn, or with reasoning two."""
        if not config.max_reasoning:
            return as_turns(concatenate(prompt)), as_turns(text)
        reasoning = resize(plain.encode(join(facts, END_THINK)), config.max_reasoning)
        tags = prompts.after_reasoning(codec, request, reasoning)
        return as_turns(concatenate(prompt), tags), as_turns(reasoning, text)

    def judging(prompt: list[Tokens], strays: Array) -> _Turns:
        text = resize(plain.encode(write_judgment(strays)), config.max_judgment)
        return exchange(codec.extras.judgment, prompt, when(False, written.facts), text)

    first, request = edges.encode(at_turn(transcripts.messages, 0)), codec.extras.strategy
    strategies = resize(plain.encode(written.strategies), config.max_strategy)
    writing = exchange(request, [first, request.before_reply], written.facts, strategies)
    others = [(strategy_budget, Dialogue(system, *writing))]

    # The strategy is in the first prompt, which under a window every turn's begins with.
    opens = (budget.context.windowed | (jnp.arange(asked.length.shape[1]) == 0)) & (
        asked.length > 0
    )
    prefix = prompts.strategy_prefix(codec, strategies)
    if codec.chat:
        rest = cut(asked, opens * asked.length[:, :1], asked.length)
        opening = as_turns(prompts.with_strategy(codec, first, strategies))
        asked, prefix = concatenate([when(opens, opening), rest]), when(False, prefix)
    shown = Episodes(
        Dialogue(system, asked, replies), transcripts.messages, transcripts.last_messages
    )
    asked = concatenate([when(opens, as_turns(prefix)), asked])
    if config.max_judgment and not only_rl:
        more = budget.epilogue
        longer = replace(budget, suffix=budget.suffix + more, worst_case=budget.worst_case + more)
        if budget.context.windowed:  # no turn's sequence has the episode, or its first part
            room = longer.suffix - prompts.judging_tokens(codec, config)
            start = jnp.zeros_like(shown.turns)
            part = read_part(codec, budget.context, shown, start, room, longer.suffix)
            prompt = [prefix, part.tokens, prompts.judging(codec, part.stop == shown.turns)]
            strays = written.strays & (jnp.arange(asked.length.shape[1]) < part.stop[:, None])
            longer = replace(longer, context=Context(1), worst_case=longer.prefix + longer.suffix)
            others.append((longer, Dialogue(system, *judging(prompt, strays))))
        else:  # as further turns, after any that were not played
            closing = close_reply(codec, at_turn(replies, shown.turns - 1))
            last = edges.encode(transcripts.last_messages)
            later = judging([closing, last, codec.extras.judgment.before_reply], written.strays)
            budget, (asked, replies) = longer, map(_joined, (asked, replies), later)
    return [(budget, Dialogue(system, asked, replies)), *others]


def _joined(turns: Tokens, later: Tokens) -> Tokens:
    capacity = max(turns.capacity, later.capacity)
    parts = resize(turns, capacity), resize(later, capacity)
    return jax.tree.map(lambda *x: jnp.concatenate(x, 1), *parts)
