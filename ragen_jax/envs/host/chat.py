"""A host episode in the chat format: observations as they are, and a whole reply as the action."""

import dataclasses

from ragen_jax.envs.config import INVALID_WARNING, EpisodeConfig, system_prompt
from ragen_jax.envs.host.environment import HostEnvironment
from ragen_jax.envs.host.episodes import HostEpisode, HostTurn
from ragen_jax.envs.host.protocol import Observation, Step
from ragen_jax.envs.host.server import Failure
from ragen_jax.names import END_THINK, THINK
from ragen_jax.text.messages import Message, Preamble, pack, read_calls, split_reasoning, unpack


def preamble_of(env: HostEnvironment, config: EpisodeConfig) -> Preamble:
    """`custom_instruction` takes the place of any system prompt that a chat brings."""
    varies = env.traits.own_system_prompts and not env.custom_instruction
    return Preamble(None if varies else system_prompt(env, config), env.traits.tool_schemas)


@dataclasses.dataclass
class ChatEpisode(HostEpisode):
    """Its `observation` is packed messages."""

    def __post_init__(self) -> None:
        self._open(self.observation)

    @property
    def message(self) -> str:
        return self.observation

    def as_reply(self, reasoning: str, actions: list[str]) -> str:
        thinks = self.config.enable_think and bool(reasoning)
        return f"{THINK}{reasoning}{END_THINK}" * thinks + "".join(actions[:1])

    def _play(self, reply: bytes, last: bool) -> HostTurn:
        think_length, (answer,) = self._read(reply)
        calls = read_calls(answer)[1] if self.env.traits.tool_schemas else []
        if calls and last and not self.failure:  # they are not run, as no result would be read
            self.observation, self.done = pack([]), True
            return HostTurn(valid=not any(x.fault for x in calls), think_length=think_length)
        return super()._play(reply, last)

    def _read(self, reply: bytes) -> tuple[int, list[str]]:
        """Without a think block, the collapse measures take all of a reply for its reasoning."""
        answer = split_reasoning(reply.decode(errors="replace"))[1]
        if (think_length := reply.find(END_THINK.encode())) < 0:
            think_length = len(reply) * self.config.enable_think
        return think_length, [answer.strip() if self.env.traits.trims_answer else answer]

    def _shows_invalid(self, step: Step) -> bool:
        return True

    def _taken(self, step: Step) -> Step:
        said = step.observation or INVALID_WARNING.strip() * (not step.valid)
        return super()._taken(step._replace(observation=said))

    def _as_chat(self) -> list[Message]:
        return unpack(self.observation)[0]

    def _open(self, observation: Observation) -> None:
        messages, preamble = _as_list(observation), preamble_of(self.env, self.config)
        has_own = messages[0]["role"] == "system"
        if has_own:
            own = messages[0] | {"content": self.config.guided(messages[0]["content"])}
            messages = [own, *messages[1:]]
        if has_own and preamble.system not in (None, messages[0]["content"]):
            if not self.env.custom_instruction:
                self.failure = Failure("reset gives a system prompt, so set own_system_prompts")
            messages, has_own = messages[1:], False
        if not has_own and (system := system_prompt(self.env, self.config)):
            messages = [{"role": "system", "content": system}, *messages]
        self.observation = pack(messages, preamble)

    def _show(self, observation: Observation) -> None:
        if self.done and not observation:
            self.observation = pack([])
            return
        messages = _as_list(observation)
        self.observation = pack(
            [x | {"content": self._within_limit(x["content"])} for x in messages]
        )


def _as_list(observation: Observation) -> list[Message]:
    return (
        [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
    )
