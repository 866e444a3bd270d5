"""Reads a plain Python environment: its traits, and what its `reset` and `step` return.

Nothing that an episode's process imports may import JAX, which cannot be forked.
"""

import dataclasses
import inspect
import math
import numbers
import random
import sys
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from ragen_jax.text.messages import Message, as_messages

VALIDATION_ONE_IN = 5
SPLIT_TRIES = 64  # all miss the validation split less than once in a million
_VERDICTS = ("success", "won", "is_success")
_READ_BY_US = (*_VERDICTS, "action_is_valid", "action_is_effective")
_MOST_METRICS = 64  # of one `info`
_ALIKE_STARTS = 4  # after that many, a game is taken to have only one


@dataclasses.dataclass(frozen=True)
class Traits:
    """Attributes that an environment may have. docs/custom-environments.md describes them."""

    instruction: str = ""
    notation: str = ""
    example_actions: tuple[str, ...] = ("action",)
    splits_answer: bool = True
    trims_answer: bool = True
    splits_content: bool = True
    reward_places: int = 1
    return_range: tuple[float, float] = (0.0, 1.0)
    out_of_actions_reward: float = 0.0
    task_count: int = 0
    notice: str = ""
    acts_at_random: bool = False
    has_solver: bool = False
    gives_verdict: bool = False
    logged_info: tuple[str, ...] = ()
    shows_invalid: bool = False
    pays_format_penalty: bool = True
    own_system_prompts: bool = False
    tool_schemas: tuple[dict[str, Any], ...] = ()
    finishes: bool = False


Observation = str | list[Message]


class Step(NamedTuple):
    observation: Observation
    reward: float
    done: bool
    success: bool | None  # None if the environment does not say
    valid: bool
    effective: bool
    metrics: dict[str, float]


class Ending(NamedTuple):
    """What an environment makes of a whole episode."""

    reward: float | None = 0.0  # None if it cannot tell, and the episode is then left out
    success: bool | None = None
    metrics: Mapping[str, float | str] = {}
    sample: Any = None  # for `score_batch`, which then gives the real ending
    unjudged: bool = False  # its verdict is unknown, and not a failure


def is_for_validation(content: str) -> bool:
    """Whether a task is among the one in five that training never plays."""
    return zlib.crc32(content.encode(errors="replace")) % VALIDATION_ONE_IN == 0


class Player:
    """One instance of an environment. Each episode gets a copy, by a fork."""

    def __init__(self, kind: type, settings: Mapping[str, Any], offered: Mapping[str, Any]) -> None:
        """Of the `offered` arguments, the class gets those that it names."""
        self._env = kind(**settings, **_named_by(kind, offered))
        found = {name: getattr(self._env, name, None) for name in vars(Traits())}
        given = {name: _as_trait(name, value) for name, value in found.items() if value is not None}
        given["acts_at_random"] = hasattr(self._env, "random_action")
        given["has_solver"] = callable(getattr(self._env, "solver_action", None))
        finish = getattr(self._env, "finish", None)  # a game may have a move of that name
        given["finishes"] = callable(finish) and "messages" in inspect.signature(finish).parameters
        if "split" in inspect.signature(kind).parameters:
            given.setdefault("splits_content", False)
        # Upstream RAGEN's environments and Gymnasium's discrete ones take a number for each name.
        owners = self._env, getattr(self._env, "config", None)
        lookup: Any = next(filter(None, (getattr(x, "action_lookup", None) for x in owners)), {})
        self._actions = {str(name).lower(): action for action, name in lookup.items()}
        if names := tuple(map(str, lookup.values())):
            given = {"notation": f"Actions: {', '.join(names)}", "example_actions": names} | given
        self.traits = Traits(**given)
        self._shown: Observation = ""
        _seed_globals(0)  # NumPy imports its generators at first use, which each fork would repeat

    def reset(self, seed: int, luck: int, split: str) -> tuple[Observation, bool]:
        """The first observation, and whether it is of the wrong split after all tries."""
        redraws, seen = random.Random(seed), set()
        for tries in range(1, SPLIT_TRIES + 1):
            _seed_globals(seed)
            by_name = "seed" in inspect.signature(self._env.reset).parameters
            self._observe(self._env.reset(seed=seed) if by_name else self._env.reset(seed))
            any_will_do = split == "any" or not self.traits.splits_content
            if fits := any_will_do or is_for_validation(str(self._shown)) == (split == "val"):
                break
            seen.add(str(self._shown))
            if tries >= _ALIKE_STARTS and len(seen) == 1:
                break
            seed = redraws.getrandbits(31)
        self._reseed(luck)
        return self._shown, not fits

    def load(self, level: str, luck: int) -> tuple[Observation, bool]:
        if not hasattr(self._env, "load"):
            raise LookupError(f"{type(self._env).__name__} takes a seed, and no level.")
        self._observe(self._env.load(level))
        self._reseed(luck)
        return self._shown, False

    def step(self, action: str) -> Step:
        if self._actions and action.lower() not in self._actions:
            return Step(self._shown, 0.0, False, None, False, False, {})
        result, before = self._env.step(self._actions.get(action.lower(), action)), self._shown
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            raise TypeError(f"step returned {result!r:.80}, not (observation, reward, done, info)")
        observation, reward, terminated, *truncated, info = result
        self._observe(observation)
        info = info or {}
        return Step(
            self._shown,
            _as_reward("step", reward),
            done=bool(terminated or any(truncated)),
            success=_verdict("step", info),
            valid=bool(info.get("action_is_valid", True)),
            effective=bool(info.get("action_is_effective", self._shown != before)),
            metrics=self._metrics(info),
        )

    def finish(self, messages: list[Message], offered: Mapping[str, Any]) -> Ending:
        """Of the `offered` arguments, the environment's `finish` gets those that it names."""
        result = self._env.finish(messages=messages, **_named_by(self._env.finish, offered))
        if isinstance(result, Ending):
            return result
        reward, info = result if isinstance(result, tuple) else (result, {})
        reward = _as_reward("finish", 0.0 if reward is None else reward)
        return Ending(reward, _verdict("finish", info), self._metrics(info))

    def score_batch(self, samples: list[Any], step: int) -> list[Ending]:
        return self._env.score_batch(samples, step)

    def refuses(self, actions: list[str], known: str) -> bool:
        """Whether any of the actions that come after the episode's end is unknown.

        Without names to look up, only `step` can tell. It is believed if it still takes the
        action that is `known`, since some games refuse everything once they are over.
        """
        if self._actions:
            return any(action.lower() not in self._actions for action in actions)
        return any(not self.step(action).valid for action in actions) and self.step(known).valid

    def demonstrate(self, seed: int, count: int, at_random: bool) -> tuple[str, list[str]]:
        """Reasoning and actions; failing that random actions, or else the prompt's examples."""
        rng = random.Random(seed)
        if hasattr(self._env, "demonstrate") and not at_random:
            reasoning, actions = self._env.demonstrate(rng, count)
            return str(reasoning), list(map(str, actions))
        if self.traits.acts_at_random:
            return "", [str(self._env.random_action(rng)) for _ in range(count)]
        return "", rng.choices(self.traits.example_actions, k=count)

    def solve(self, seed: int) -> tuple[str, list[str]]:
        """The demonstration's reasoning, if there is one, with the solver's next action."""
        if not isinstance(action := self._env.solver_action(), str):
            raise TypeError(f"solver_action returned {action!r:.80}, and not text")
        reasons = hasattr(self._env, "demonstrate")
        return self.demonstrate(seed, 1, at_random=False)[0] if reasons else "", [action]

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()

    def _metrics(self, info: Mapping[Any, Any]) -> dict[str, float]:
        """Those of `logged_info` keep their names, and every other number is `info/NAME`."""
        logged = self.traits.logged_info
        others = [
            (f"info/{name}", float(x))
            for name, x in info.items()
            if _is_number(x) and name not in (*logged, *_READ_BY_US)
        ]
        return {x: float(info[x]) for x in logged if x in info} | dict(others[:_MOST_METRICS])

    def _observe(self, observation: Any) -> None:
        if isinstance(observation, tuple) and [type(x) for x in observation[1:]] == [dict]:
            observation = observation[0]
        if isinstance(observation, list) and all(map(_has_role, observation or [None])):
            self._shown = as_messages(observation, "the observation")
            return
        if not isinstance(observation, str) and hasattr(self._env, "render"):
            observation = self._env.render()
        if not isinstance(observation, str):
            raise TypeError(f"an observation must be text, and this is {observation!r:.80}")
        self._shown = observation

    def _reseed(self, luck: int) -> None:
        """The episodes of a group share their start, and must not share their luck."""
        _seed_globals(luck)
        inner = getattr(self._env, "unwrapped", self._env)
        if hasattr(inner, "np_random"):
            inner.np_random = sys.modules["numpy"].random.default_rng(luck)


def _named_by(function: Any, offered: Mapping[str, Any]) -> dict[str, Any]:
    return {k: x for k, x in offered.items() if k in inspect.signature(function).parameters}


def _has_role(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value


def _is_number(value: Any) -> bool:
    """NumPy's booleans are no `Real`."""
    is_flag = getattr(value, "dtype", None) == "bool" and not value.shape
    return (is_flag or isinstance(value, numbers.Real)) and -1e38 < value < 1e38


def _as_reward(method: str, value: Any) -> float:
    if not math.isfinite(reward := float(value)):
        raise ValueError(f"{method} returned the reward {reward}")
    return reward


def _verdict(method: str, info: Mapping[str, Any]) -> bool | None:
    verdict = next((info[name] for name in _VERDICTS if info.get(name) is not None), None)
    if isinstance(verdict, str | list | tuple | dict):  # any of which would be true
        raise TypeError(f"{method} gave the verdict {verdict!r:.60}, and not True or False")
    return None if verdict is None else bool(verdict)


def _as_trait(name: str, value: Any) -> Any:
    kind = type(getattr(Traits, name))
    if callable(value) or (kind is str) != isinstance(value, str):
        raise TypeError(
            f"{name} is {value!r:.60}, but must be an attribute of type {kind.__name__}"
        )
    return kind(value)


def _seed_globals(seed: int) -> None:
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
