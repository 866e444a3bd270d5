"""StraTA behind the `Method` seam."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Key

from ragen_jax.algos.calls import Report
from ragen_jax.algos.filters import Selection
from ragen_jax.algos.records import Batch
from ragen_jax.envs.vector import VectorEnv
from ragen_jax.learner.batches import SubBatch
from ragen_jax.learner.config import LearnerConfig
from ragen_jax.methods.base import Lesson, Method, Plan
from ragen_jax.methods.strata import credit, prompts, text
from ragen_jax.methods.strata.agent import StrataAgent
from ragen_jax.methods.strata.config import StrataConfig
from ragen_jax.methods.strata.demonstrations import play_planned
from ragen_jax.methods.strata.lessons import lessons
from ragen_jax.models.decoder import Params
from ragen_jax.rollout.context import Context
from ragen_jax.rollout.model_agent import RolloutConfig
from ragen_jax.rollout.planning import Survey, plan_budget
from ragen_jax.rollout.trajectories import Trajectories, Transcripts
from ragen_jax.text.codec import Codec
from ragen_jax.text.format import as_strings
from ragen_jax.text.messages import shown, with_text_added
from ragen_jax.text.parse import END_THINK
from ragen_jax.text.span import Tokens
from ragen_jax.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class StraTA(Method):
    """Strategies are compared within a task, and turns within a strategy."""

    name = "StraTA"

    config: StrataConfig
    measured: credit.Measured = None  # type: ignore[assignment]  # until `plan`

    def plan(self, tokenizer: Tokenizer, codec: Codec, envs: VectorEnv, found: Survey) -> Plan:
        config = self.config
        codec = prompts.with_tables(codec, tokenizer, envs.config, config)
        longest = max(len(tokenizer.encode_plain(x)) for one in found.messages for x in one)
        asking = prompts.asking(codec, codec.extras.strategy)
        most = prompts.most_written(codec, config, codec.extras.strategy, config.max_strategy)
        budget = plan_budget(tokenizer, asking, envs, found, 2**31, most, Context(1))
        room = budget.usual_suffix + longest // 2
        if envs.on_host:  # a task may be far longer than those seen
            room = max(budget.usual_suffix, envs.config.max_context - budget.prefix)
        measured = credit.Measured(
            budget=replace(budget, suffix=min(budget.suffix, room)),
            return_ranges=tuple((x.levels or x.env).return_range for x in envs.specs),
            system_lengths=tuple(codec.system_prefixes.length.tolist()),
        )
        judging = longest * 5 // 4  # no survey has last messages
        judging += codec.after_reply.capacity + prompts.judging_tokens(codec, config)
        around = *codec.extras.around_strategy, *[codec.extras.line_end] * bool(codec.chat)
        return Plan(
            method=replace(self, measured=measured),
            codec=codec,
            rows_per_prefix=envs.group_size // config.strategies,
            prefix_tokens=config.max_strategy + sum(x.capacity for x in around),
            epilogue_tokens=judging * bool(config.max_judgment),
        )

    def agent(self, config: RolloutConfig, params: Params, codec: Codec) -> StrataAgent:
        return StrataAgent(config, params, codec, self.config, self.measured.budget)

    def sub_batches(
        self,
        config: LearnerConfig,
        trajectories: Trajectories,
        batch: Batch,
        selection: Selection,
        report: Report,
    ) -> list[SubBatch]:
        results = credit.scaled_returns(self.config, self.measured, config, trajectories)
        report["strata"] = credit.describe(trajectories, results)
        turns = credit.of_turns(self.config, config, trajectories, batch, results, selection)
        return [
            turns,
            credit.of_strategies(self.config, self.measured, config, trajectories, results, turns),
        ]

    def demonstrate(self, envs: VectorEnv, key: Key[Array, ""], first_group: int) -> Transcripts:
        return play_planned(envs, key, first_group)

    def lessons(
        self, codec: Codec, episodes: Lesson, transcripts: Transcripts, *, only_rl: bool = False
    ) -> list[Lesson]:
        return lessons(self.config, self.measured.budget, codec, episodes, transcripts, only_rl)

    def vocabulary(self, envs: VectorEnv, episodes: int) -> tuple[list[str], tuple[str, ...]]:
        envs, texts = envs.briefly(), []
        asks = self.config.max_reasoning > 0, envs.config.is_chat
        fixed = [text.strategy_request(*asks), text.judgment_request(*asks)]
        fixed.append(text.BEFORE_STRATEGY)
        for first in range(0, 1 if envs.on_host else episodes, envs.groups):
            played = play_planned(envs, jax.random.key(0), first)
            parts = [played.extras.strategies, text.write_judgment(played.extras.strays)]
            parts += [played.last_messages] * (not envs.preambles)  # those would be JSON
            texts += [x for part in parts for x in as_strings(part)]
            texts += fixed * envs.groups
        return texts, text.TAGS

    def annotate(
        self, episode: Trajectories, history: list[dict[str, Any]], spell: Callable[[Tokens], str]
    ) -> dict[str, Any]:
        strategy, judgment = episode.extras
        plan, closed, _ = (written := spell(strategy.tokens)).partition(text.END_STRATEGY)
        ending = text.END_STRATEGY * (not closed) + text.AFTER_STRATEGY
        _add_strategy(history[0], text.BEFORE_STRATEGY + written + ending)
        spent = [episode.dialogue.replies, *(x.tokens for x in (strategy, strategy.reasoning) if x)]
        metrics: dict[str, Any] = {"strategy": plan, "strategy_is_valid": bool(strategy.valid)}
        metrics["total_tokens"] = sum(int(x.length.sum()) for x in spent)
        if strategy.reasoning:
            metrics["strategy_reasoning"] = spell(strategy.reasoning.tokens).partition(END_THINK)[0]
        if judgment and judgment.reasoning:
            metrics["judgment_reasoning"] = _of_parts(judgment.reasoning, spell, END_THINK)
        if judgment:
            verdict = _of_parts(judgment.tokens, spell, text.END_JUDGMENT)
            metrics |= {"judgment": verdict, "judgment_is_valid": bool(judgment.readable)}
            for turn, flagged in zip(history[:-1], judgment.flagged.tolist(), strict=False):
                turn["flagged"] = flagged
        return metrics


def _add_strategy(first: dict[str, Any], strategy: str) -> None:
    """Where the model read it."""
    if "messages" not in first:
        first["state"] = strategy + first["state"]
        return
    messages = with_text_added(first["messages"], "\n" + strategy)
    first |= {"messages": messages, "state": shown(messages)}


def _of_parts(texts: Tokens, spell: Callable[[Tokens], str], end: str) -> str:
    """A line for each part of an episode. All but the first say where their numbers begin."""
    return "\n".join(
        f"From turn {turn + 1}: " * bool(turn)
        + spell(Tokens(*(x[turn] for x in texts))).partition(end)[0]
        for turn in np.flatnonzero(texts.length)
    )
