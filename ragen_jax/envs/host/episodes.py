"""Episodes of host environments, under the rules that `envs.episode` keeps on the device."""

import contextlib
import dataclasses
import math
import random
import re
import unicodedata
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from ragen_jax.envs.config import (
    ACTIONS_LEFT,
    INVALID_WARNING,
    REWARD,
    EpisodeConfig,
    Split,
    system_prompt,
)
from ragen_jax.envs.host.environment import HostEnvironment
from ragen_jax.envs.host.processes import EpisodeFailed, EpisodeProcess
from ragen_jax.envs.host.protocol import Ending, Observation, Step
from ragen_jax.envs.host.server import Failure
from ragen_jax.text.messages import Message
from ragen_jax.text.parse import ANSWER, END_THINK, STOP

CUT_MARK = "\n[cut: too long]"
FRAME_BYTES = 128  # the most that a message adds to an observation
_PREAMBLE = 32  # bytes, such as "That is wrong."

# The first group is atomic: if no stop follows the first answer tag, none follows a later one.
_WITH_REASONING = re.compile(rf"(?>(.*?){END_THINK}\s*{ANSWER})(.*?){STOP}".encode(), re.DOTALL)
_ANSWER_ONLY = re.compile(rf"()(.*?){STOP}".encode(), re.DOTALL)


class Start(NamedTuple):
    env: HostEnvironment
    seed: int  # shared by a group
    luck: int  # of this episode alone
    level: str | None = None  # instead of the seed's


class HostTurn(NamedTuple):
    """As `TurnResult`. The defaults are those of an episode that has ended."""

    reward: float = 0.0
    penalty: float = 0.0
    valid: bool = False
    effective: bool = False
    think_length: int = 0
    actions: str = ""


@dataclasses.dataclass
class HostEpisode:
    """In RAGEN's format."""

    env: HostEnvironment
    config: EpisodeConfig
    rng: random.Random  # of scripted play
    step: int = 0  # of training, which `finish` may ask for
    process: EpisodeProcess | None = None
    observation: str = "The environment did not start."
    failure: Failure | None = None
    done: bool = False
    success: bool = False
    split_fallback: bool = False
    num_actions: int = 0
    num_turns: int = 0
    last_turn: HostTurn | None = None
    longest: int = 0  # bytes of an observation
    cut: bool = False  # some observation was
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    ending: Ending = dataclasses.field(default_factory=Ending)
    # Kept only for an environment that has `finish`:
    history: list[Message] = dataclasses.field(default_factory=list)
    ids: list[int] = dataclasses.field(default_factory=list)  # from the first reply on

    def begin(self, start: Start, split: Split) -> None:
        """Forks the environment and resets it."""
        self.process = EpisodeProcess(self.env.server, self.env.time_limit)
        if start.level is None:
            found = self._call("reset", start.seed, start.luck, split)
        else:
            found = self._call("load", start.level, start.luck)
        if found:
            self._open(found[0])
            self.split_fallback = found[1]
        # The task is never cut, nor is a later observation that says it again.
        self.longest = max(self.env.max_observation, len(self.observation.encode()) + _PREAMBLE)

    @property
    def failed(self) -> bool:
        return self.failure is not None or self.ending.reward is None

    @property
    def state_hash(self) -> int:
        return zlib.crc32(self.observation.encode())

    @property
    def verdict(self) -> bool | None:
        return self.success if self.env.gives_verdict and not self.ending.unjudged else None

    @property
    def measures(self) -> dict[str, float]:
        """The environment's own, and ours. Success is NaN if it gives no verdict."""
        return {name: self.metrics.get(name, 0.0) for name in self.env.traits.logged_info} | {
            "success": math.nan if self.verdict is None else float(self.verdict),
            "cut_observations": float(self.cut),
        }

    @property
    def info(self) -> dict[str, Any]:
        """The further figures that this episode happens to have, by names such as `info/x`."""
        return {k: x for k, x in self.metrics.items() if k not in self.env.traits.logged_info}

    @property
    def message(self) -> str:
        """What the agent reads before its next reply."""
        lines = ""
        if turn := self.last_turn:
            places = self.env.traits.reward_places
            reward = f"{round(turn.reward, places) + 0.0:.{places}f}"[:32]
            lines = f"{INVALID_WARNING * (not turn.valid)}{REWARD}{reward}\n"
        left = self.env.max_actions - self.num_actions
        left = min(left, self.config.most_left(self.env, self.num_turns))
        return f"{lines}{self.observation}\n{ACTIONS_LEFT}{left}".lstrip()

    def play_turn(self, reply: bytes, last: bool = False, ids: Sequence[int] = ()) -> HostTurn:
        """`reply` is what follows any forced tag. `ids` are its own, after those of its message."""
        if self.done:
            return HostTurn()
        if self.env.traits.finishes:
            text = self.config.opening_tag + reply.decode(errors="replace")
            self.history += [*self._as_chat(), {"role": "assistant", "content": text}]
            self.ids += ids or reply  # where no model plays, bytes stand in
        self.last_turn = self._play(reply, last or self.num_turns + 1 >= self.config.max_turns)
        self.num_turns += 1
        if self.done or last:
            self.finish()
        return self.last_turn

    def _play(self, reply: bytes, last: bool) -> HostTurn:
        think_length, actions = self._read(reply)
        steps, valid = list[tuple[str, Step]](), bool(actions)
        for index, action in enumerate(actions):
            if self.done:
                valid = valid and not self._refuses(actions[index:], steps[-1][0])
                break
            if not (step := self._call("step", action)):
                break
            valid &= step.valid
            steps.append((action, self._taken(step)))
        if self.failure:  # its cause may hold a credential, and this text is saved with rollouts
            self._show("The environment failed.")
            self.done, self.success, valid = True, False, True  # the reply is not to blame
        ran = [(action, step) for action, step in steps if step.valid]
        pays = self.env.traits.pays_format_penalty and not valid
        return HostTurn(
            reward=sum(step.reward for _, step in steps),
            penalty=self.config.format_penalty if pays else 0.0,
            valid=valid,
            effective=any(step.effective for _, step in ran),
            think_length=think_length,
            actions=f" {self.config.action_separator} ".join(action for action, _ in ran),
        )

    def demonstrate(self, count: int = 0, at_random: bool = False) -> tuple[str, list[str]]:
        """Reasoning and `count` actions, or else a turn's, as the environment would show them."""
        seed, count = self.rng.getrandbits(32), count or self.config.actions_per_turn(self.env)
        shown = None if self.done else self._call("demonstrate", seed, count, at_random)
        return shown or ("", [])

    def solve(self) -> tuple[str, list[str]]:
        """As `demonstrate`, with the one action that the solver would take now."""
        shown = None if self.done else self._call("solve", self.rng.getrandbits(32))
        return shown or ("", [])

    def as_reply(self, reasoning: str, actions: list[str]) -> str:
        """The reply as it follows the forced opening tag."""
        thought = f"{reasoning}{END_THINK}{ANSWER}" * self.config.enable_think
        return thought + f" {self.config.action_separator} ".join(actions) + STOP

    def finish(self) -> None:
        """Lets the environment judge the whole episode, once, and ends it."""
        if history := self.history:
            self.history, offered = [], {"completion_ids": self.ids, "step": self.step}
            self.take_ending(self._call("finish", history + self._as_chat(), offered) or Ending())
        self.end()

    def take_ending(self, ending: Ending) -> None:
        self.ending, self.metrics = ending, self.metrics | dict(ending.metrics)
        self._take_verdict(ending.success)

    def end(self) -> None:
        """Ends the episode and its process."""
        self.done = True
        if self.process:
            self.process.end()

    def _taken(self, step: Step) -> Step:
        """An invalid action uses none of the budget, but its reward counts, and so does an end."""
        self.num_actions += step.valid
        self.done = step.done or self.num_actions >= self.env.max_actions
        self.metrics |= step.metrics
        if step.valid or step.done or self._shows_invalid(step):
            self._show(step.observation)
        self._take_verdict(step.success)
        if self.done and not step.done:
            return step._replace(reward=step.reward + self.env.traits.out_of_actions_reward)
        return step

    def _take_verdict(self, success: bool | None) -> None:
        if success is not None:
            self.success, self.env.gives_verdict = success, True

    def _shows_invalid(self, step: Step) -> bool:
        return self.env.traits.shows_invalid and bool(step.observation)

    def _as_chat(self) -> list[Message]:
        """`message`, and before the first turn the system prompt too."""
        system = [{"role": "system", "content": system_prompt(self.env, self.config)}]
        return [*system[self.num_turns :], {"role": "user", "content": self.message}]

    def _refuses(self, actions: list[str], known: str) -> bool:
        """The episode is over, so nothing that goes wrong here is a failure of it."""
        with contextlib.suppress(EpisodeFailed):
            return bool(self.process and self.process.call("refuses", actions, known))
        return False

    def _read(self, reply: bytes) -> tuple[int, list[str]]:
        """The reasoning's length in bytes, and the actions."""
        parts = (_WITH_REASONING if self.config.enable_think else _ANSWER_ONLY).match(reply)
        if not parts:
            return 0, []
        separator = self.config.action_separator.encode()
        pieces = parts[2].split(separator) if self.env.splits_answer else [parts[2]]
        actions = [x.strip() if self.env.traits.trims_answer else x for x in pieces if x.strip()]
        limit = self.config.actions_per_turn(self.env)
        return len(parts[1]), [action.decode(errors="replace") for action in actions[:limit]]

    def _call(self, method: str, *arguments: Any) -> Any:
        """None once the episode has failed."""
        if self.process and not self.failure:
            try:
                return self.process.call(method, *arguments)
            except EpisodeFailed as error:
                self.failure = error.failure
        return None

    def _open(self, observation: Observation) -> None:
        self.observation = self._tidied(observation)

    def _show(self, observation: Observation) -> None:
        self.observation = self._within_limit(self._tidied(observation))

    def _within_limit(self, text: str) -> str:
        if len(data := text.encode(errors="replace")) > self.longest:
            data, self.cut = data[: self.longest - len(CUT_MARK)] + CUT_MARK.encode(), True
        return data.decode(errors="ignore")

    def _tidied(self, observation: Observation) -> str:
        if not isinstance(observation, str):
            self.failure = Failure("it gives chat messages, which need rollout.format=chat")
            return self.observation
        return unicodedata.normalize("NFC", observation).strip().encode(errors="replace").decode()
