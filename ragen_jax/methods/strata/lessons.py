"""StraTA's demonstrations as training sequences: episodes, strategies and judgments."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from ragen_jax.methods.base import Lesson
from ragen_jax.methods.strata import prompts
from ragen_jax.methods.strata.config import StrataConfig
from ragen_jax.methods.strata.prompts import Request, as_turns
from ragen_jax.rollout.budget import TokenBudget
from ragen_jax.rollout.context import Context, frame_message, whole_chat
from ragen_jax.rollout.trajectories import Dialogue, Transcripts
from ragen_jax.text.codec import Codec
from ragen_jax.text.format import join
from ragen_jax.text.parse import END_THINK
from ragen_jax.text.span import Text, Tokens, concatenate, resize, when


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

    def exchange(
        request: Request, before: list[Tokens], message: Text, facts: Text, text: Tokens
    ) -> tuple[Tokens, Tokens]:
        """The prompts and replies of a request: one turn, or with reasoning two."""
        prompt = concatenate([*before, frame_message(prompts.asking(codec, request), message)])
        if not config.max_reasoning:
            return as_turns(prompt), as_turns(text)
        reasoning = resize(codec.encode(join(facts, END_THINK)), config.max_reasoning)
        tags = prompts.after_reasoning(codec, request, reasoning)
        return as_turns(prompt, tags), as_turns(reasoning, text)

    def judging(before: list[Tokens]) -> tuple[Tokens, Tokens]:
        judgments = resize(codec.encode(written.judgments), config.max_judgment)
        before, nothing = [*before, codec.after_reply], when(False, written.facts)
        return exchange(
            codec.extras.judgment, before, transcripts.last_messages, nothing, judgments
        )

    first = jax.tree.map(lambda x: x[:, 0], transcripts.messages)
    strategies = resize(codec.encode(written.strategies), config.max_strategy)
    writing = exchange(codec.extras.strategy, [], first, written.facts, strategies)
    others = [(strategy_budget, Dialogue(system, *writing))]

    prefix = prompts.strategy_prefix(codec, strategies)
    after_system = budget.context.windowed | (jnp.arange(asked.length.shape[1]) == 0)
    asked = concatenate([when(after_system & (asked.length > 0), as_turns(prefix)), asked])
    if config.max_judgment and not only_rl:
        room = budget.epilogue
        longer = replace(budget, suffix=budget.suffix + room, worst_case=budget.worst_case + room)
        if budget.context.windowed:  # no turn's sequence has the whole episode
            episode = whole_chat(codec, transcripts.messages, replies, longer.suffix)
            longer = replace(longer, context=Context(1), worst_case=longer.prefix + longer.suffix)
            others.append((longer, Dialogue(system, *judging([prefix, episode]))))
        else:  # as further turns, after any that were not played
            budget, (asked, replies) = longer, map(_joined, (asked, replies), judging([]))
    return [(budget, Dialogue(system, asked, replies)), *others]


def _joined(turns: Tokens, later: Tokens) -> Tokens:
    capacity = max(turns.capacity, later.capacity)
    parts = resize(turns, capacity), resize(later, capacity)
    return jax.tree.map(lambda *x: jnp.concatenate(x, 1), *parts)
