"""A rollout of the policy: as one program, or as a few between the steps of host environments."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
from jax.typing import ArrayLike
from jaxtyping import Array, Key

from ragen_jax.envs.episode import TurnResult
from ragen_jax.envs.order import Place
from ragen_jax.envs.vector import Reply
from ragen_jax.rollout.episodes import Agent, Keys, run_episodes
from ragen_jax.rollout.model_agent import ModelAgent, Record, RolloutState, Sampled, first_rows
from ragen_jax.rollout.trajectories import Trajectories
from ragen_jax.sharding import PyTree, constrain, fetched
from ragen_jax.text.format import as_text
from ragen_jax.text.span import Text, Tokens
from ragen_jax.text.tokenizer import Tokenizer


@jax.named_scope("rollout")
def roll_out(
    agent: ModelAgent, key: Key[Array, ""], first_group: ArrayLike = 0, place: Place | None = None
) -> Trajectories:
    """Plays one batch of episodes. For host environments, call it under `jax.set_mesh`."""
    envs = agent.config.envs
    player: Agent[Trajectories] = _Staged.of(agent) if envs.on_host else agent.prepared()
    return run_episodes(envs, player, *envs.reset(key, first_group, place))


class _Turn(NamedTuple):
    state: RolloutState
    messages: Tokens | None  # the latest ones' ids, on the host; None before the first reply
    text: Text  # of the latest ones


@dataclass(frozen=True)
class _Staged:
    """Each stage of a `ModelAgent` as a program of its own. The cache stays on the device.

    Text is encoded out here where it can be, since a program with a callback is never cached.
    """

    traceable: ClassVar[bool] = False

    agent: ModelAgent
    tokenizer: Tokenizer

    @staticmethod
    def of(agent: ModelAgent) -> "_Staged":
        assert agent.codec.host_tokenizer is not None
        return _Staged(replace(agent, weights=prepare_stage(agent)), agent.codec.host_tokenizer)

    def begin(self, episodes: Any, messages: Text, keys: Keys) -> _Turn:
        firsts = first_rows(messages, self.agent.config.envs.group_size)
        ids = self.agent.edge_codec.encode_on_host(firsts)
        return _Turn(open_stage(self.agent, messages, ids, keys), None, messages)

    def reply(self, turn: _Turn, episodes: Any, keys: Keys) -> tuple[_Turn, Reply, Sampled]:
        state, sampled = generate_stage(self.agent, turn.state, episodes.done, keys)
        tokens, live, last = fetched((sampled.generation.tokens, sampled.live, sampled.last))
        ids, spellings = _as_lists(tokens), self.tokenizer.token_bytes
        texts = [b"".join(spellings[x] for x in own) for own in ids]
        if turn.messages:
            ids = [read + own for read, own in zip(_as_lists(turn.messages), ids, strict=True)]
        return turn._replace(state=state), Reply(as_text(texts), live, last, ids), sampled

    def observe(
        self, turn: _Turn, sampled: Sampled, result: TurnResult, messages: Text
    ) -> tuple[_Turn, Record]:
        ids = self.agent.codec.encode_on_host(messages)
        state, record = observe_stage(self.agent, turn.state, sampled, result, messages, ids)
        return _Turn(state, ids, messages), record

    def finish(self, turn: _Turn, records: Record, episodes: Any, keys: Keys) -> Trajectories:
        outcomes = self.agent.config.envs.outcomes(episodes)
        ids = self.agent.edge_codec.encode_on_host(turn.text)
        inputs = turn.state, records, outcomes._replace(info=None), ids, keys
        return close_stage(self.agent, *inputs)._replace(info=outcomes.info)


def _as_lists(tokens: Tokens) -> list[list[int]]:
    return [ids[:length].tolist() for ids, length in zip(*tokens, strict=True)]


def _placed(state: RolloutState) -> RolloutState:
    """The same sharding after every stage, or the next one would be compiled again."""
    return constrain(state._replace(kv=None), "rows")._replace(kv=state.kv.placed())  # type: ignore[arg-type]


@jax.jit
def prepare_stage(agent: ModelAgent) -> PyTree:
    """The weights that decoding takes."""
    return agent.prepared().weights


@jax.jit
def open_stage(agent: ModelAgent, messages: Text, *inputs: PyTree) -> RolloutState:
    """`ModelAgent.open`. A first message that fills its room was cut, so it is too long."""
    state = agent.open(messages, *inputs)
    return _placed(state._replace(too_long=state.too_long | (messages.length == messages.capacity)))


@partial(jax.jit, donate_argnums=1)
def generate_stage(agent: ModelAgent, state: RolloutState, done: Array, keys: Keys) -> PyTree:
    """`ModelAgent.generate`."""
    state, sampled = agent.generate(state, done, constrain(keys, "rows"))
    return _placed(state), constrain(sampled, "rows")


@partial(jax.jit, donate_argnums=1)
def observe_stage(agent: ModelAgent, state: RolloutState, *inputs: PyTree) -> PyTree:
    """`ModelAgent.observe`."""
    state, record = agent.observe(state, *inputs)
    return _placed(state), constrain(record, "rows")


@jax.jit
def close_stage(agent: ModelAgent, *inputs: PyTree) -> Trajectories:
    """`ModelAgent.close`."""
    return constrain(agent.close(*inputs), "rows")
