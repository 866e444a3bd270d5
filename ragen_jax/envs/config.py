"""What episodes on the device and on the host share: their rules, and their prompt."""

import dataclasses
import math
from typing import Any, Literal, TypeAlias

from ragen_jax.envs.base import Environment
from ragen_jax.envs.host.environment import HostEnvironment
from ragen_jax.errors import InputError
from ragen_jax.text.parse import opening_tag

AnyEnvironment: TypeAlias = Environment | HostEnvironment
Split: TypeAlias = Literal["train", "val", "any"]

INVALID_WARNING = "Your last reply was invalid.\n"
REWARD = "Reward: "
ACTIONS_LEFT = "Actions left: "


@dataclasses.dataclass(frozen=True)
class EpisodeConfig:
    """What holds for every environment of a batch. The caller's loop enforces `max_turns`."""

    max_turns: int = 5
    max_actions_per_turn: int = 2
    format_penalty: float = -0.1
    enable_think: bool = True
    action_separator: str = "||"
    actions_left: str = "playable"
    max_context: int = 3600
    format: str = "ragen"
    guidance: str = ""  # on how to play, which an evaluation adds to the system prompt

    def __post_init__(self) -> None:
        separator = self.action_separator
        for setting, fits, expected in (
            ("max_turns", self.max_turns >= 1, "at least 1"),
            ("max_actions_per_turn", self.max_actions_per_turn >= 1, "at least 1"),
            ("format_penalty", -math.inf < self.format_penalty <= 0, "0 or negative, like -0.1"),
            ("action_separator", separator.split() == [separator], "text without spaces, like ||"),
        ):
            if not fits:
                value = getattr(self, setting)
                raise InputError(f"Setting {setting} is {value!r}, but must be {expected}.")

    @property
    def is_chat(self) -> bool:
        """Whether messages are plain, and a whole reply is one action."""
        return self.format == "chat"

    @property
    def opening_tag(self) -> str:
        """What every reply is forced to start with."""
        return opening_tag(self.enable_think, self.is_chat)

    def guided(self, instruction: str) -> str:
        """With any `guidance` after it."""
        return "\n".join(filter(None, [instruction, self.guidance]))

    def splits_answer(self, env: AnyEnvironment) -> bool:
        """Whether a reply can hold several actions."""
        return env.splits_answer and not self.is_chat

    def actions_per_turn(self, env: AnyEnvironment) -> int:
        """The most actions of one reply that are run."""
        return min(self.max_actions_per_turn, env.max_actions) if self.splits_answer(env) else 1

    def most_left(self, env: AnyEnvironment, turns: Any) -> Any:
        """The most actions that the agent is told it has, after so many `turns`."""
        playable = (self.max_turns - turns) * self.actions_per_turn(env)
        return playable if self.actions_left == "playable" else env.max_actions


def system_prompt(env: AnyEnvironment, config: EpisodeConfig) -> str:
    """The game's rules and notation and, unless it is a plain chat, the format of a reply."""
    if config.is_chat:
        own = "\n".join(filter(None, [env.instruction, env.notation]))
        return config.guided(env.custom_instruction or own)
    limit = config.actions_per_turn(env)
    amount = f"up to {limit} actions split by {config.action_separator}"
    thinking = "your reasoning</think><answer>" if config.enable_think else ""
    answer = f" {config.action_separator} ".join(env.example_actions[:limit])
    lines = (
        env.custom_instruction.strip() or env.instruction,
        config.guided(env.notation),
        f"Keep a reply within {env.token_hint} tokens." if env.token_hint else "",
        f"Reply with {amount if limit > 1 else 'one answer'}, in this form:",
        f"{config.opening_tag}{thinking}{answer}</answer>",
    )
    return "\n".join(filter(None, lines))
