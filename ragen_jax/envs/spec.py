"""An environment as a batch holds it: under a tag, with its groups and its levels."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from ragen_jax.envs import episode
from ragen_jax.envs.base import Environment
from ragen_jax.envs.config import AnyEnvironment, Split
from ragen_jax.envs.episode import EpisodeState
from ragen_jax.envs.host.environment import HostEnvironment
from ragen_jax.envs.levels import Levels
from ragen_jax.errors import InputError
from ragen_jax.text.format import literal


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    """One tag's environment, and how many of a batch's groups play it."""

    tag: str
    env: AnyEnvironment
    groups: int
    levels: Levels | None = None  # instead of the environment's own
    in_order: bool = False  # group n plays level n, and not a random one

    def __post_init__(self) -> None:
        if self.groups < 1:
            raise InputError(
                f"Tag {self.tag} has {self.groups} groups. Give it at least 1, or remove the tag."
            )

    @property
    def on_host(self) -> bool:
        """Whether it is a Python class, and not a game in JAX."""
        return isinstance(self.env, HostEnvironment)

    @property
    def device_env(self) -> Environment:
        """`env`, which must be a game in JAX."""
        if not isinstance(self.env, Environment):
            raise InputError(f"{self.tag} is a host environment, and this needs one in JAX.")
        return self.env

    @property
    def host_env(self) -> HostEnvironment:
        """`env`, which must be a Python class."""
        assert isinstance(self.env, HostEnvironment)
        return self.env

    @property
    def count(self) -> int:
        """Of its tasks or levels; 0 if they are generated."""
        return self.host_env.traits.task_count if self.on_host else len(self.levels or ())

    @property
    def gives_verdict(self) -> bool:
        """Whether the environment says what is a success. Without that there is no such figure."""
        return not self.on_host or self.host_env.gives_verdict

    def verdict(self, success: bool | None) -> bool | None:
        """Of an episode, once all are played. One that ended before the first verdict has lost."""
        if self.on_host and self.host_env.traits.gives_verdict:
            return success
        return bool(success) if self.gives_verdict else None

    @property
    def has_solver(self) -> bool:
        """Whether the environment has a solver for states of this size."""

        def solve(key: PRNGKeyArray) -> Any:
            return self.device_env.solve(self.start("any", (key, jnp.int32(0))).state)

        if self.on_host:
            return self.host_env.traits.has_solver
        return jax.eval_shape(solve, jax.random.key(0)) is not None

    @property
    def checks_reasoning(self) -> bool:
        """Whether the environment can tell true facts from false ones, for the grounding bonus."""

        def ground(key: PRNGKeyArray) -> Any:
            return self.device_env.ground(self.device_env.reset(key), literal(""))

        return not self.on_host and bool(jax.eval_shape(ground, jax.random.key(0)))

    @property
    def acts_at_random(self) -> bool:
        """Whether there is a random policy to compare with."""
        return not self.on_host or self.host_env.traits.acts_at_random

    def with_levels(self, levels: Levels, in_order: bool) -> "EnvSpec":
        """The same environment on these levels. In order, each gets one group."""
        told = self.env.custom_instruction or levels.instruction
        env = dataclasses.replace(self.device_env, custom_instruction=told)
        return EnvSpec(self.tag, env, len(levels) if in_order else self.groups, levels, in_order)

    def start(self, split: Split, group: tuple[PRNGKeyArray, Array]) -> EpisodeState:
        """From a group's key and its number."""
        key, number = group
        if self.levels is None:
            return episode.start(self.device_env, split, key)
        count = len(self.levels)
        index = number % count if self.in_order else jax.random.randint(key, (), 0, count)
        return episode.start_from(self.device_env, self.levels.at(index))
