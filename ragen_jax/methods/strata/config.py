"""StraTA's static settings, and the arrays that it adds to a rollout."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Array, Bool, Float

from ragen_jax.text.span import Tokens


@dataclass(frozen=True)
class StrataConfig:
    """The `strata` settings, as they apply to training or to evaluation."""

    strategies: int  # for a task; its episodes are dealt evenly to them
    candidates: int  # that they are chosen from
    encoder: str  # of the candidates; without one, the policy's hidden states serve
    top_fraction: float
    judgment_penalty: float
    min_std: float
    max_strategy: int
    max_judgment: int  # 0 is no judgment
    max_reasoning: int  # before a strategy and before a judgment; 0 is none
    swapped: bool = False  # each task plays under the strategies of the task before it


class Reasoning(NamedTuple):
    """What the policy wrote before a strategy. It is trained on, and no episode sees it."""

    prompts: Tokens  # what came between the system prefix and the reasoning
    tokens: Tokens
    log_probs: Float[Array, "episode token"]


class Strategies(NamedTuple):
    """What each episode was played under. Its strategy prefix has these ids, untrainable there."""

    reasoning: Reasoning | None
    prompts: Tokens  # what came between that, or else the system prefix, and the strategy
    tokens: Tokens
    log_probs: Float[Array, "episode token"]
    valid: Bool[Array, " episode"]
    diversity_before: Float[Array, " episode"]  # of its task's candidates
    diversity_after: Float[Array, " episode"]  # of those chosen


class Judgments(NamedTuple):
    """They are no part of the dialogue, and so never trained on.

    Under a window an episode may be judged in parts. Each part's texts are at its first turn.
    """

    reasoning: Tokens | None  # [episode, turn]
    tokens: Tokens  # [episode, turn]
    readable: Bool[Array, " episode"]  # all of its parts are
    flagged: Bool[Array, "episode turn"]


class Extras(NamedTuple):
    """`Trajectories.extras`."""

    strategies: Strategies
    judgments: Judgments | None
