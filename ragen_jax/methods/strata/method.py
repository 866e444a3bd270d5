"""StraTA behind the `Method` seam."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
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
        config, reasons = self.config, self.config.max_reasoning > 0
        codec = prompts.with_tables(codec, tokenizer, envs.config.enable_think, config)
        longest = max(len(tokenizer.encode_plain(x)) for one in found.messages for x in one)

        def most_written(request: prompts.Request, cap: int) -> int:
            tags = codec.extras.end_of_reasoning.capacity + request.tag.capacity
            return cap + reasons * (config.max_reasoning + tags)

        strategy, judgment = codec.extras.strategy, codec.extras.judgment
        asking, most = prompts.asking(codec, strategy), most_written(strategy, config.max_strategy)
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
        judging += codec.after_reply.capacity + judgment.before_reply.capacity
        judging += most_written(judgment, config.max_judgment)
        return Plan(
            method=replace(self, measured=measured),
            codec=codec,
            rows_per_prefix=envs.group_size // config.strategies,
            prefix_tokens=config.max_strategy
            + sum(x.capacity for x in codec.extras.around_strategy),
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
        reasons = self.config.max_reasoning > 0
        fixed = [text.strategy_request(reasons), text.judgment_request(reasons)]
        fixed.append(text.BEFORE_STRATEGY)
        for first in range(0, 1 if envs.on_host else episodes, envs.groups):
            shown = play_planned(envs, jax.random.key(0), first)
            parts = shown.extras.strategies, shown.extras.judgments, shown.last_messages
            texts += [x for part in parts for x in as_strings(part)]
            texts += fixed * envs.groups
        return texts, text.TAGS

    def annotate(
        self, episode: Trajectories, history: list[dict[str, Any]], spell: Callable[[Tokens], str]
    ) -> dict[str, Any]:
        strategy, judgment = episode.extras
        plan, closed, _ = (written := spell(strategy.tokens)).partition(text.END_STRATEGY)
        ending = text.END_STRATEGY * (not closed) + text.AFTER_STRATEGY
        history[0]["state"] = text.BEFORE_STRATEGY + written + ending + history[0]["state"]
        metrics = {"strategy": plan, "strategy_is_valid": bool(strategy.valid)}
        if strategy.reasoning:
            metrics["strategy_reasoning"] = spell(strategy.reasoning.tokens).partition(END_THINK)[0]
        if judgment and judgment.reasoning:
            metrics["judgment_reasoning"] = spell(judgment.reasoning).partition(END_THINK)[0]
        if judgment:
            verdict = spell(judgment.tokens).partition(text.END_JUDGMENT)[0]
            metrics |= {"judgment": verdict, "judgment_is_valid": bool(judgment.readable)}
            for turn, flagged in zip(history[:-1], judgment.flagged.tolist(), strict=False):
                turn["flagged"] = flagged
        return metrics
