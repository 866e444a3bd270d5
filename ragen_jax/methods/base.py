"""The seam behind which a method keeps all that is particular to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from jaxtyping import Array, Key

from ragen_jax.algos.calls import Report
from ragen_jax.algos.filters import Selection
from ragen_jax.algos.records import Batch
from ragen_jax.envs.vector import VectorEnv
from ragen_jax.learner.batches import SubBatch
from ragen_jax.learner.config import LearnerConfig
from ragen_jax.models.decoder import Params
from ragen_jax.rollout.budget import TokenBudget
from ragen_jax.rollout.model_agent import ModelAgent, RolloutConfig
from ragen_jax.rollout.planning import Survey
from ragen_jax.rollout.trajectories import Dialogue, Trajectories, Transcripts
from ragen_jax.text.codec import Codec
from ragen_jax.text.span import Tokens
from ragen_jax.text.tokenizer import Tokenizer

Lesson = tuple[TokenBudget, Dialogue]  # sequences of one kind, for supervised training


class Plan(NamedTuple):
    """A method that has seen the tokenizer, with what it needs of the rollout."""

    method: "Method"
    codec: Codec
    rows_per_prefix: int
    prefix_tokens: int = 0  # the most that it puts between the system prefix and the first message
    epilogue_tokens: int = 0  # the most that it reads and samples after the whole episode


class Method(ABC):
    """How episodes are played, and which sequences of them are trained on.

    A subclass is a frozen dataclass, since it is a constant of the compiled step. Its own arrays
    ride in the `extras` of `Trajectories`, `Transcripts` and `Codec`.
    """

    name: ClassVar[str]

    @abstractmethod
    def agent(self, config: RolloutConfig, params: Params, codec: Codec) -> ModelAgent:
        """The policy, as it plays under this method."""

    @abstractmethod
    def sub_batches(
        self,
        config: LearnerConfig,
        trajectories: Trajectories,
        batch: Batch,
        selection: Selection,
        report: Report,
    ) -> list[SubBatch]:
        """What the update trains on, each with its rewards. The first sets the minibatches."""

    @abstractmethod
    def demonstrate(self, envs: VectorEnv, key: Key[Array, ""], first_group: int) -> Transcripts:
        """Scripted episodes, for the warm start."""

    def plan(self, tokenizer: Tokenizer, codec: Codec, envs: VectorEnv, found: Survey) -> Plan:
        """At start-up, before any of the methods that take a `Codec` or a config."""
        return Plan(self, codec, envs.group_size)

    def lessons(
        self, codec: Codec, episodes: Lesson, transcripts: Transcripts, *, only_rl: bool = False
    ) -> list[Lesson]:
        """What the warm start teaches, given the plain `episodes`, which stay first.

        With `only_rl`, it leaves out the replies that RL samples and never trains on.
        """
        return [episodes]

    def vocabulary(self, envs: VectorEnv, episodes: int) -> tuple[list[str], tuple[str, ...]]:
        """Further text for the built-in tokenizer to learn from, and tags for it to keep whole."""
        return [], ()

    def annotate(
        self, episode: Trajectories, history: list[dict[str, Any]], spell: Callable[[Tokens], str]
    ) -> dict[str, Any]:
        """An evaluated episode's further metrics. It may add to the turns of `history`."""
        return {}
