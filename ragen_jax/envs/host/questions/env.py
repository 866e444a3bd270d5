"""The type `questions`. An episode is a prompt, any tool calls, and a reply that has none."""

import copy
import inspect
import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from ragen_jax import user_code
from ragen_jax.envs.host.protocol import Ending
from ragen_jax.envs.host.questions import builtin
from ragen_jax.envs.host.questions.prompts import EMPTY_PROMPT, Question, read_question
from ragen_jax.envs.host.questions.rewards import Reward, Sample, check_arguments, score
from ragen_jax.envs.host.questions.tools import Toolbox, schemas_of
from ragen_jax.envs.host.task_table import Tasks
from ragen_jax.envs.host.tasks import TaskSet, require
from ragen_jax.errors import InputError, unknown
from ragen_jax.text.messages import Message, parsed, read_calls, write_call

CODE_SETTINGS = ("reward", "tools", "environment_factory", "demonstrate")
_NO_DEMONSTRATION = "I do not know."


class Questions(TaskSet[Question]):
    """docs/questions.md describes its settings."""

    max_actions = 10**6  # turns are the limit
    time_limit = 600.0
    trims_answer = False
    pays_format_penalty = False
    return_range = -math.inf, math.inf  # a user's reward functions can give anything

    def __init__(
        self,
        data: str = "",
        val_data: str = "",
        prompt_column: str = "prompt",
        reward: str = "",
        reward_weights: str = "",
        success: str = "",
        tools: str = "",
        tool_seconds: float = 30.0,
        environment_factory: str = "",
        demonstrate: str = "",
        run_without_sandbox: bool = False,
        split: str = "any",
    ) -> None:
        self.check_settings(data, reward, reward_weights, tool_seconds, environment_factory)
        self._seconds, self._columns, self._prompt_column = tool_seconds, list[str](), prompt_column
        self._factory = environment_factory and _load(environment_factory, "environment")
        self._demonstrate = demonstrate and _load(demonstrate, "function")
        self._tools = [
            builtin.python_tool(tool_seconds, run_without_sandbox)
            if x == "python"
            else _load(x, "tool")
            for x in listed(tools)
        ]
        self._environment = self._factory() if self._factory else None
        self.tool_schemas = schemas_of([*self._tools, *_methods(self._environment)])
        self.splits_content = not data
        if data:
            settings = {"column": prompt_column, "has_environment": bool(self._factory)}
            self.serve(read_question, data, val_data, split, lambda: (), **settings)
        self._rewards = self._choose_rewards(listed(reward), _weights(reward, reward_weights))
        self._verdict = success or next((x for x in listed(reward) if x in builtin.REWARDS), "")
        if self._verdict not in ("", *(names := [x.name for x in self._rewards])):
            raise unknown("reward function in the setting success:", success, names)
        self.gives_verdict = bool(self._verdict)

    @staticmethod
    def check_settings(
        data: str,
        reward: str,
        reward_weights: str,
        tool_seconds: float,
        environment_factory: str,
        **_: object,
    ) -> None:
        require(bool(data or environment_factory), "data", data, "a file of rows with a prompt")
        choices = f"FILE.py:FUNCTION, or one of {', '.join(builtin.REWARDS)}"
        named = all(":" in x or x in builtin.REWARDS for x in listed(reward))
        require(named and bool(reward or environment_factory), "reward", reward, choices)
        require(0 < tool_seconds <= 10**6, "tool_seconds", tool_seconds, "above 0")
        _weights(reward, reward_weights)

    def take(self, tasks: Tasks[Question], split: str) -> None:
        """A system prompt that all rows share is the environment's, and so is run only once."""
        columns, systems = dict[str, None](), set[str]()
        for task in tasks:
            columns |= dict.fromkeys(task.columns)
            if len(systems) < 2:
                systems.add(
                    first["content"] if (first := task.messages[0])["role"] == "system" else ""
                )
        self._columns, self.own_system_prompts = list(columns), len(systems) > 1
        self.instruction = "" if self.own_system_prompts else systems.pop()
        if self._factory and tasks.of_split(split) is None:  # placeholders, so `reset` makes tasks
            self.tasks, self.splits_content = tasks, True
        else:
            super().take(tasks, split)

    def reset(self, seed: int) -> Any:
        return super().reset(seed) if hasattr(self, "tasks") else self.begin(None)

    def begin(self, task: Question | None) -> Any:
        self._task = task or Question("", "", "", EMPTY_PROMPT, {})
        self._row = dict.fromkeys(self._columns) | self._task.columns
        self._chat = self._task.messages
        # Made in the episode's own process, so that it shares no connection.
        self._environment = self._factory() if self._factory else None
        self._toolbox = Toolbox([*self._tools, *_methods(self._environment)], self._seconds)
        if self._environment is not None:
            _seed_generators(self._environment)
            row = self._row | ({self._prompt_column: self._task.prompt} if task else {})
            added = self._toolbox.wait_for(self._environment.reset(**copy.deepcopy(row)))
            if not isinstance(added, str | None):
                raise InputError(f"reset returned {added!r:.60}, and not text or None.")
            self._chat[-1] = self._chat[-1] | {"content": self._chat[-1]["content"] + (added or "")}
        self._prompt = list(self._chat)
        return self._prompt

    def step(self, action: str) -> tuple[Any, float, bool, dict[str, Any]]:
        calls = read_calls(action)[1] if self.tool_schemas else []
        results = self._toolbox.run(calls)
        self._chat += [parsed(action), *results]
        info = {"action_is_valid": not any(x.fault for x in calls), "action_is_effective": True}
        return results or "", 0.0, not calls, info

    def demonstrate(self, rng: random.Random, count: int) -> tuple[str, list[str]]:
        reply = self._demonstrate(self._chat, rng) if self._demonstrate else _NO_DEMONSTRATION
        return "", [
            reply if isinstance(reply, str) else write_call(reply["name"], reply["arguments"])
        ]

    def finish(self, messages: list[Message], completion_ids: list[int], step: int) -> Ending:
        """Without an environment of the user's, the whole batch is scored in one call."""
        replies = [at for at, x in enumerate(messages) if x["role"] == "assistant"]
        first = replies[sum(x["role"] == "assistant" for x in self._prompt)]
        completion: Any = messages[first : replies[-1] + 1]  # a last result was never read
        prompt: Any = self._prompt
        if isinstance(self._task.prompt, str):
            prompt, completion = prompt[0]["content"], completion[-1]["content"]
        elif self.tool_schemas:
            completion = [
                parsed(x["content"]) if x["role"] == "assistant" else x for x in completion
            ]
        sample = Sample(prompt, completion, completion_ids, self._row)
        counts = {
            f"tools/{k}": float(x) for k, x in self._toolbox.counts.items() if self.tool_schemas
        }
        if self._environment is None:
            return Ending(metrics=counts, sample=sample)
        more = {"environments": [self._environment]}
        (ending,) = score(
            self._rewards, [sample], step, self._verdict, more, self._toolbox.wait_for
        )
        return ending._replace(metrics=counts | dict(ending.metrics))

    def score_batch(self, samples: list[Sample], step: int) -> list[Ending]:
        return score(self._rewards, samples, step, self._verdict, {}, Toolbox([], 1).wait_for)

    def _choose_rewards(self, names: list[str], weights: list[float]) -> list[Reward]:
        rewards: list[Reward] = []
        for name, weight in zip(names, weights, strict=True):
            function = builtin.REWARDS.get(name) or _load(name, "reward function")
            name = user_code.plain_name(name)
            count = sum(x.name.partition("#")[0] == name for x in rewards)
            rewards.append(Reward(name + f"#{count + 1}" * bool(count), function, weight))
        if "maths" in names:
            builtin.is_right("1/2", "0.5")  # loads the parser once, for all episodes
        if hasattr(self._environment, "get_reward"):
            rewards.append(Reward(type(self._environment).__name__, self._own_reward))
        if not rewards:
            raise InputError("the setting reward is empty, and the environment has no get_reward.")
        for reward in rewards:
            check_arguments(reward, self._columns + ["environments"] * bool(self._factory))
        return rewards

    def _own_reward(self, environments: list[Any]) -> list[Any]:
        return [self._toolbox.wait_for(x.get_reward()) for x in environments]


def listed(setting: str) -> list[str]:
    """The names in a setting that takes several."""
    return [name.strip() for name in setting.split(",") if name.strip()]


def _load(reference: str, kind: str) -> Callable:
    return user_code.load(reference, kind, callable)


def _weights(reward: str, setting: str) -> list[float]:
    count = len(listed(reward))
    try:
        weights = list(map(float, listed(setting))) or [1.0] * count
    except ValueError:
        weights = [math.nan]
    fits = len(weights) == count and all(map(math.isfinite, weights))
    require(fits, "reward_weights", setting, f"empty, or a number for each of the {count} rewards")
    return weights


def _seed_generators(environment: Any) -> None:
    """TRL resets one instance many times. A new one would draw the same each time, or unseeded."""
    for value in getattr(environment, "__dict__", {}).values():
        if isinstance(value, random.Random | np.random.RandomState):
            value.seed(random.getrandbits(32))
        elif isinstance(value, np.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(random.getrandbits(32)).state


def _methods(environment: Any) -> list[Callable]:
    """As in TRL, every public method is a tool, but for these two."""
    if environment is None:
        return []
    if not hasattr(environment, "reset"):
        raise InputError(f"the environment {type(environment).__name__} has no method reset.")
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    own = ("reset", "get_reward")
    return [getattr(environment, x) for x in names if not x.startswith("_") and x not in own]
