"""Episodes of Python environments behind the same seam: seeds going out, and arrays coming back."""

import contextlib
import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Key

from ragen_jax.envs.base import Grounding
from ragen_jax.envs.episode import TurnResult
from ragen_jax.envs.host.batch import HostBatch
from ragen_jax.envs.host.chat import preamble_of
from ragen_jax.envs.host.episodes import FRAME_BYTES, HostEpisode, HostTurn, Start
from ragen_jax.envs.keys import batch_keys
from ragen_jax.envs.levels import Drawing
from ragen_jax.envs.order import Place, task_numbers
from ragen_jax.envs.vector import Outcomes, Reply, Script, VectorEnv
from ragen_jax.text.format import as_bytes, as_text
from ragen_jax.text.messages import Preamble
from ragen_jax.text.span import Text

SCRIPTED_BYTES = 4096  # of a reply
_BYTES_A_TOKEN = 8  # twice what prose has, so a start that the context has room for is whole
_BRIEF_EPISODES, _BRIEF_TURNS = 16, 3


@dataclasses.dataclass(frozen=True)
class HostVectorEnv(VectorEnv[HostBatch]):
    """Its episodes are processes, which `step` changes in place. Its arrays are NumPy's."""

    on_host = True
    alphabet = None

    @property
    def message_capacity(self) -> int:
        later = max(spec.host_env.max_observation for spec in self.specs)
        return max(later, _BYTES_A_TOKEN * self.config.max_context) + FRAME_BYTES

    @property
    def preambles(self) -> tuple[Preamble, ...]:
        specs = self.specs if self.config.is_chat else ()
        return tuple(preamble_of(spec.host_env, self.config) for spec in specs)

    @property
    def waited(self) -> float:
        return max(spec.host_env.waited for spec in self.specs)

    def reset(
        self, key: Key[Array, ""], first_group: int = 0, place: Place | None = None
    ) -> tuple[HostBatch, Array]:
        # Seeds follow a run's order, or else each other, so a data set gives each another task.
        base = _first_seed(key)
        seeds = base + first_group + np.arange(self.groups)
        if place:
            specs = enumerate(self.specs)
            seeds = np.concatenate([task_numbers(place, at, x.groups, x.count) for at, x in specs])
        starts = [
            Start(self.specs[at].host_env, int(seeds[group]), _luck(base, first_group + group, row))
            for group, at in enumerate(self.group_specs)
            for row in range(self.group_size)
        ]
        keys = batch_keys(key, first_group, self.groups, self.group_size)[1]
        step = int(place.step) if place else 0  # type: ignore[arg-type]
        return HostBatch(starts, self.config, self.split, self.group_size, step), keys

    def reset_each(
        self, seeds: Sequence[int], levels: Sequence[Drawing | None]
    ) -> tuple[HostBatch, Array]:
        keys = jax.vmap(jax.random.key)(np.asarray(seeds, np.uint32))
        starts = [
            Start(self.specs[0].host_env, seed, _luck(seed, 0, 0), level.rows[0] if level else None)
            for seed, level in zip(map(_first_seed, keys), levels, strict=True)
        ]
        episodes = HostBatch(starts, self.config, self.split)
        for level, episode in zip(levels, episodes.episodes, strict=True):
            if level and episode.failure:
                episodes.close()
                raise level.fault(episode.failure.cause)
        return episodes, keys

    def observe(self, episodes: HostBatch) -> Text:
        return self._text(episodes.messages, self.message_capacity)

    def state_hashes(self, episodes: HostBatch) -> np.ndarray:
        return np.array(episodes.read(operator.attrgetter("state_hash")), np.uint32)

    def step(self, episodes: HostBatch, reply: Reply, keys: Array) -> tuple[HostBatch, TurnResult]:
        def play(episode: HostEpisode, text: bytes, given: bool, last: bool, ids: list) -> tuple:
            state = episode.state_hash * bool(given)
            if given:
                return state, *episode.play_turn(text, last, ids)
            episode.finish()
            return state, *HostTurn()

        flags = np.broadcast_arrays(*jax.device_get((reply.given, reply.last)))
        played = episodes.each(play, as_bytes(reply.text), *flags, reply.ids or [()] * self.rows)
        *numbers, actions = zip(*played, strict=True)
        kinds, none = (np.uint32, float, float, bool, bool, np.int32), np.zeros(self.rows, np.int32)
        fields: list[Any] = [np.array(*pair) for pair in zip(numbers, kinds, strict=True)]
        fields += [self._text(actions, self.actions_capacity), Grounding._make([none] * 3)]
        return episodes, TurnResult(*fields)

    def outcomes(self, episodes: HostBatch) -> Outcomes:
        def each(name: str) -> Any:
            return np.array(episodes.read(operator.attrgetter(name)))

        found = each("measures")
        measures: dict[str, Any] = {
            name: np.array([own.get(name, np.nan) for own in found], np.float32)
            for name in sorted({name for own in found for name in own})
        }
        plain = map(each, ("success", "num_actions", "split_fallback", "failed"))
        final: Any = np.array(episodes.read(lambda x: x.ending.reward or 0.0), np.float32)
        return Outcomes._make([*plain, measures, each("info"), final])

    def scripted(self, script: ArrayLike, episodes: HostBatch, keys: Array) -> Text:
        def write(episode: HostEpisode) -> str:
            if script == Script.SILENT:
                return ""
            if script == Script.DEMONSTRATION and self.shows_solutions:
                return episode.as_reply(*episode.solve())
            return episode.as_reply(*episode.demonstrate(at_random=bool(script == Script.RANDOM)))

        return as_text(episodes.each(write), SCRIPTED_BYTES)

    def closing(self, episodes: HostBatch) -> contextlib.AbstractContextManager:
        return episodes

    def briefly(self) -> Self:
        # A step on the host can take seconds.
        specs = tuple(dataclasses.replace(x, groups=_BRIEF_EPISODES) for x in self.specs)
        turns = min(self.config.max_turns, _BRIEF_TURNS)
        config = dataclasses.replace(self.config, max_turns=turns)
        return dataclasses.replace(self, specs=specs, group_size=1, config=config)

    def endings(self, episodes: HostBatch) -> list[dict[str, Any]]:
        return [
            {name: x.measures[name] for name in x.env.traits.logged_info}
            | x.info
            | {"success": x.verdict, "num_actions": x.num_actions}
            | ({"error": x.failure.cause} if x.failure else {})
            | ({"error": "no reward function applies"} if x.ending.reward is None else {})
            for x in episodes.episodes
        ]

    def _text(self, strings: Sequence[str], capacity: int) -> Text:
        return as_text(strings, None if self.whole_texts else capacity)


def _first_seed(key: Key[Array, ""]) -> int:
    return int(jax.random.bits(key)) >> 2


def _luck(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])
