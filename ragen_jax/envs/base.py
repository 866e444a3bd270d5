"""What a device environment provides: pure functions of one episode, vmapped by the caller."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from ragen_jax.envs.levels import Drawing, Levels, playable
from ragen_jax.envs.settings import Settings
from ragen_jax.errors import InputError
from ragen_jax.text.span import Text

State = TypeVar("State")


class Outcome(NamedTuple):
    """What one action did. An action that is not `valid` is skipped: the rest is then ignored."""

    reward: Float[Array, ""]
    done: Bool[Array, ""]
    success: Bool[Array, ""]
    valid: Bool[Array, ""]
    effective: Bool[Array, ""]


class Demonstration(NamedTuple):
    reasoning: Text
    actions: Text  # one row an action


class Solution(NamedTuple):
    length: Int[Array, ""]  # -1 if there is none
    actions: Text  # one row an action; rows past `length` are empty


class Grounding(NamedTuple):
    """Counts of distinct facts about the state in one turn's reasoning."""

    true: Int[Array, "*rows"]
    false: Int[Array, "*rows"]
    possible: Int[Array, "*rows"]  # how many there are to state


@dataclasses.dataclass(frozen=True, kw_only=True)
class Environment(Settings, ABC, Generic[State]):
    """A game and its settings. `State` is any pytree of fixed-shape arrays.

    Subclasses are frozen dataclasses whose fields are the settings. Finished episodes, the action
    budget and format penalties are handled outside, in `episode.py`.
    """

    splits_answer: ClassVar[bool] = True  # False: the whole answer is one action
    splits_content: ClassVar[bool] = True  # False: validation draws what training draws
    action_capacity: ClassVar[int] = 32  # bytes of an action that `step` gets to see
    reward_places: ClassVar[int] = 1  # decimals of the reward that a message shows
    reward_digits: ClassVar[int] = 3  # and the most digits before the point
    example_actions: ClassVar[tuple[str, ...]] = ("action",)

    @property
    @abstractmethod
    def instruction(self) -> str:
        """The rules of the game under these settings, without the reply format."""

    @property
    def notation(self) -> str:
        """The lines of the system prompt that explain observations and actions."""
        return ""

    @property
    def return_range(self) -> tuple[float, float]:
        """The least and the most that an episode's rewards can sum to."""
        return 0.0, 1.0

    @property
    def fewest_actions(self) -> int:
        """No episode succeeds with fewer. A smaller budget gets a warning."""
        return 1

    @property
    def alphabet(self) -> str:
        """Every non-ASCII character that this environment can write."""
        return ""

    @abstractmethod
    def reset(self, key: PRNGKeyArray) -> State:
        """The state that an episode starts in."""

    @abstractmethod
    def step(self, state: State, action: Text, key: PRNGKeyArray) -> tuple[State, Outcome]:
        """The state after one action, and its reward."""

    @abstractmethod
    def render(self, state: State) -> Text:
        """The state as the agent sees it. It starts and ends with a non-space."""

    @abstractmethod
    def random_action(self, state: State, key: PRNGKeyArray) -> Text:
        """One action, for the random baseline and the warm start."""

    def demonstrate(self, state: State, key: PRNGKeyArray, count: int) -> Demonstration | None:
        """True facts about the state, and `count` naive actions that depend on them."""
        return None

    def plan(self, state: State, key: PRNGKeyArray, count: int) -> Demonstration | None:
        """As `demonstrate`, for the strategy of a whole episode."""
        return self.demonstrate(state, key, count)

    def advances(self, state: State, action: Text) -> Bool[Array, ""]:
        """Whether one action heads for the goal, as far as the facts of `demonstrate` tell."""
        return jnp.array(False)

    def solve(self, state: State) -> Solution | None:
        """A shortest solution, for reports and the supervised baseline. None without a solver."""
        return None

    def ground(self, state: State, reasoning: Text) -> Grounding | None:
        """Checks what the reasoning says about the state. None if the environment cannot."""
        return None

    def measures(self, state: State) -> dict[str, Float[Array, ""]]:
        """Figures of an episode that ends in this state, whose means are logged by these names."""
        return {}

    def find_levels(self, text: str, source: str) -> Iterator[Drawing]:
        """The levels drawn in a file's text."""
        raise InputError(f"{source}: {type(self).__name__} cannot be given levels.")

    def read_level(self, drawing: Drawing) -> Any:
        """One that `find_levels` found, as NumPy arrays. It raises `drawing.fault` if it is odd."""
        raise InputError(f"{type(self).__name__} cannot be given levels.")

    def stack_levels(self, levels: Sequence[Any], drawings: Sequence[Drawing]) -> Levels:
        """What `read_level` made of each of the `drawings`."""
        raise InputError(f"{type(self).__name__} cannot be given levels.")

    def read_levels(self, drawings: Sequence[Drawing]) -> Levels:
        """Those of a collection. Its odd ones are left out, with a warning."""
        return self.stack_levels(*playable(self.read_level, drawings))

    def content_hash(self, state: State) -> UInt32[Array, ""]:
        """Equal for states that are the same to the agent."""
        return hash_array(self.render(state).data)


def hash_array(values: Int[Array, "..."]) -> UInt32[Array, ""]:
    """A hash of the entries and their positions."""
    positions = jnp.arange(1, values.size + 1, dtype=jnp.uint32)
    return _scramble(_scramble(_scramble(positions) + values.ravel().astype(jnp.uint32)).sum())


def _scramble(bits: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    for _ in range(2):
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x9E3779B1)  # 2^32 / the golden ratio
    return bits ^ (bits >> 16)


def non_ascii(string: str) -> str:
    """Its distinct characters beyond ASCII, sorted."""
    return "".join(sorted({character for character in string if not character.isascii()}))
