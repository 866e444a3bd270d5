"""The seam between agents and environments: a batch of episodes to reset, observe and step."""

import contextlib
import dataclasses
import enum
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar, get_args

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, Key

from ragen_jax.envs.config import EpisodeConfig, Split, system_prompt
from ragen_jax.envs.episode import TurnResult
from ragen_jax.envs.order import Place
from ragen_jax.envs.spec import EnvSpec
from ragen_jax.errors import InputError, unknown
from ragen_jax.text.messages import Preamble
from ragen_jax.text.span import Text

Episodes = TypeVar("Episodes")  # all rows' states. They have `done`, a boolean a row


class Reply(NamedTuple):
    """An agent's answer to each row's message."""

    text: Text  # what follows the forced opening tag
    given: Bool[Array, " rows"]  # a row without a reply is over
    last: Bool[Array, " rows"] | bool = False  # the episode ends with this turn
    ids: Sequence[Sequence[int]] | None = None  # on the host: what each row's chat has gained


class Outcomes(NamedTuple):
    """How each episode ended. `Trajectories` has the same fields, and says what they mean."""

    success: Bool[Array, " rows"]
    num_actions: Int[Array, " rows"]
    split_fallback: Bool[Array, " rows"]
    failed: Bool[Array, " rows"] | None = None
    measures: dict[str, Float[Array, " rows"]] | None = None
    info: np.ndarray | None = None
    final_rewards: Float[Array, " rows"] | None = None  # to be added to the last turn's


class Script(enum.IntEnum):
    """Ways to reply without a model."""

    RANDOM = 0
    DEMONSTRATION = 1  # random actions too, for an environment that demonstrates nothing
    SILENT = 2  # empty replies, which bring out the messages that follow an invalid one


@dataclasses.dataclass(frozen=True)
class VectorEnv(ABC, Generic[Episodes]):
    """Groups of episodes that share a start. A group's rows are adjacent, and so are a tag's."""

    on_host: ClassVar[bool]  # if so, its methods cannot be traced

    specs: tuple[EnvSpec, ...]
    group_size: int
    config: EpisodeConfig
    split: Split
    shows_solutions: bool = False  # demonstrations take the solver's actions
    whole_texts: bool = False  # no text is cut to a static size, so no compiled agent can read it

    def __post_init__(self) -> None:
        if not self.specs:
            raise InputError("The list of environment tags is empty. Name at least one.")
        if self.group_size < 1:
            raise InputError(f"Setting group_size is {self.group_size}, but must be at least 1.")
        if self.split not in get_args(Split):
            raise unknown("split", self.split, get_args(Split))
        if others := [spec.tag for spec in self.specs if spec.on_host != self.on_host]:
            raise InputError(
                f"{self.specs[0].tag} and {others[0]} cannot share a batch: one runs on the host "
                "and one on the device. Train on them in separate runs."
            )

    @abstractmethod
    def reset(
        self, key: Key[Array, ""], first_group: Any = 0, place: Place | None = None
    ) -> tuple[Episodes, Key[Array, " rows"]]:
        """New episodes for the groups numbered from `first_group`, and a key for each episode.

        From a run's `place`, levels and tasks are taken in that run's order.
        """

    @abstractmethod
    def reset_each(self, seeds: Any, levels: Any) -> tuple[Episodes, Key[Array, " rows"]]:
        """For one tag: each row is what `reset` plays first under its seed, or else its level.

        On the device a level is a number among the spec's; on the host, a `Drawing` or None.
        """

    @abstractmethod
    def observe(self, episodes: Episodes) -> Text:
        """The user message of each row's next turn."""

    @abstractmethod
    def state_hashes(self, episodes: Episodes) -> np.ndarray:
        """Of each row's state, on the host. An episode's first one names its level."""

    @abstractmethod
    def step(
        self, episodes: Episodes, reply: Reply, keys: Key[Array, " rows"]
    ) -> tuple[Episodes, TurnResult]:
        """Parses each reply and runs its actions. A row without one gives zeros."""

    @abstractmethod
    def outcomes(self, episodes: Episodes) -> Outcomes:
        """What is known of each episode once it is over."""

    @abstractmethod
    def scripted(self, script: ArrayLike, episodes: Episodes, keys: Key[Array, " rows"]) -> Text:
        """Each row's next reply under a `Script`."""

    @property
    @abstractmethod
    def alphabet(self) -> str | None:
        """Every non-ASCII character of a message or a demonstration; None if any can occur."""

    @property
    @abstractmethod
    def message_capacity(self) -> int:
        """The most bytes of a message."""

    def closing(self, episodes: Episodes) -> contextlib.AbstractContextManager:
        """On leaving this, whatever the episodes hold is given back."""
        return contextlib.nullcontext()

    def briefly(self) -> Self:
        """As many episodes as start-up can afford to play for a look at their text."""
        return self

    def endings(self, episodes: Episodes) -> list[dict[str, Any]]:
        """The outcomes as plain data, for `ragen-jax score`."""
        found = self.outcomes(episodes)
        own = {"success": found.success, "num_actions": found.num_actions}
        columns = {name: x.tolist() for name, x in ((found.measures or {}) | own).items()}
        return [
            {name: x[row] for name, x in columns.items() if math.isfinite(x[row])}
            for row in range(self.rows)
        ]

    @property
    def groups(self) -> int:
        """Of all tags."""
        return sum(spec.groups for spec in self.specs)

    @property
    def rows(self) -> int:
        """The number of episodes."""
        return self.groups * self.group_size

    @property
    def group_specs(self) -> np.ndarray:
        """Each group's index in `specs`."""
        return np.repeat(np.arange(len(self.specs)), [spec.groups for spec in self.specs])

    @property
    def instructions(self) -> tuple[str, ...]:
        """Each tag's complete system prompt."""
        return tuple(system_prompt(spec.env, self.config) for spec in self.specs)

    @property
    def preambles(self) -> tuple[Preamble, ...]:
        """Each tag's, if its messages are packed; otherwise none."""
        return ()

    @property
    def waited(self) -> float:
        """The seconds that the host has waited for these environments so far."""
        return 0.0

    @property
    def actions_capacity(self) -> int:
        """The most bytes of `TurnResult.actions`."""
        separator = len(self.config.action_separator.encode()) + 2
        return max(
            self.config.actions_per_turn(spec.env) * (spec.env.action_capacity + separator)
            for spec in self.specs
        )
