"""Episodes of games in JAX. Each tag owns a static range of rows, so tags mix without a switch."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int, PRNGKeyArray

from ragen_jax.envs import episode
from ragen_jax.envs.base import Environment, non_ascii
from ragen_jax.envs.episode import EpisodeState, Tree, TurnResult
from ragen_jax.envs.keys import batch_keys
from ragen_jax.envs.order import Place, task_numbers
from ragen_jax.envs.vector import Outcomes, Reply, Script, VectorEnv
from ragen_jax.sharding import constrain
from ragen_jax.text.span import Span, Text, concatenate, resize, when

RESET_CHUNK = 128  # a vmapped retry loop runs as long as its unluckiest row
SOLVER_CHUNK = 16  # a search can take megabytes a row

# Traced once for each shape, and a program of its own only where Python drives the turns.
_compiled = partial(jax.jit, static_argnums=0, inline=True)


@dataclasses.dataclass(frozen=True)
class DeviceVectorEnv(VectorEnv[EpisodeState]):
    """Its episodes are arrays with a leading axis of rows, and its methods are pure."""

    on_host = False

    @property
    def alphabet(self) -> str:
        written = "".join(spec.device_env.alphabet for spec in self.specs)
        return non_ascii(written + self.config.action_separator)

    @property
    def message_capacity(self) -> int:
        return jax.eval_shape(lambda: self.observe(self.reset(jax.random.key(0))[0])).capacity

    @_compiled
    @jax.named_scope("reset")
    def reset(
        self, key: PRNGKeyArray, first_group: ArrayLike = 0, place: Place | None = None
    ) -> tuple[EpisodeState, Array]:
        group_keys, keys = batch_keys(key, first_group, self.groups, self.group_size)
        (group_keys, keys), starts = constrain((group_keys, keys), "rows"), []
        for index, (spec, own) in enumerate(zip(self.specs, self._ranges(1), strict=True)):
            numbers = (jnp.arange(self.groups) + first_group)[own]
            if place and spec.levels:
                numbers = task_numbers(place, index, spec.groups, spec.count)
                spec = dataclasses.replace(spec, in_order=True)
            groups = group_keys[own], numbers
            starts.append(_in_chunks(partial(spec.start, self.split), groups, RESET_CHUNK))
        return jax.tree.map(lambda x: jnp.repeat(x, self.group_size, 0), _merge(starts)), keys

    @_compiled
    def reset_each(self, seeds: Array, levels: Array) -> tuple[EpisodeState, Array]:
        def one(seed: Array, number: Array) -> tuple[EpisodeState, Array]:
            group_keys, keys = batch_keys(jax.random.key(seed), 0, 1, 1)
            return self.specs[0].start(self.split, (group_keys[0], number)), keys[0]

        starts, keys = jax.vmap(one)(seeds, jnp.asarray(levels))
        return _merge([starts]), keys

    @_compiled
    @jax.named_scope("render")
    def observe(self, episodes: EpisodeState) -> Text:
        return self.each_row(episode.message, episodes)

    @_compiled
    @jax.named_scope("environment")
    def step(
        self, episodes: EpisodeState, reply: Reply, keys: PRNGKeyArray
    ) -> tuple[EpisodeState, TurnResult]:
        turns = [
            jax.vmap(partial(episode.play_turn, env, self.config))(*own)
            for env, *own in self._by_spec(episodes._replace(done=~reply.given), reply.text, keys)
        ]
        parts, results = zip(*turns, strict=True)
        after = _merge(parts)
        return after._replace(done=after.done | reply.last), _stack(results)

    def state_hashes(self, episodes: EpisodeState) -> np.ndarray:
        return np.asarray(episodes.state_hash)

    def outcomes(self, episodes: EpisodeState) -> Outcomes:
        plain = Outcomes(episodes.success, episodes.num_actions, episodes.split_fallback)
        found = [(jax.vmap(env.measures)(x.state), x.done) for env, x in self._by_spec(episodes)]
        measures = {  # NaN in the rows of a tag that lacks the figure
            name: jnp.concatenate([own.get(name, jnp.full(len(x), jnp.nan)) for own, x in found])
            for name in sorted({name for own, _ in found for name in own})
        }
        return plain._replace(measures=measures or None)

    def scripted(self, script: ArrayLike, episodes: EpisodeState, keys: PRNGKeyArray) -> Text:
        if self.shows_solutions:
            shown = self.each_row(episode.solved_reply, episodes, keys, chunk=SOLVER_CHUNK)
        else:
            shown = self.each_row(episode.demonstrated_reply, episodes, keys)
        random = when(script == Script.RANDOM, self.each_row(episode.random_reply, episodes, keys))
        shown = when(script == Script.DEMONSTRATION, shown)
        return concatenate([random, shown], max(random.capacity, shown.capacity))

    def solution_lengths(self, episodes: EpisodeState) -> Int[Array, " rows"]:
        """The fewest actions that solve each row; -1 without a solver or a solution."""
        lengths = [
            _in_chunks(partial(_solution_length, env), own.state, SOLVER_CHUNK)
            for env, own in self._by_spec(episodes)
        ]
        return jnp.concatenate(lengths)

    def each_row(
        self, function: Callable[..., Tree], episodes: EpisodeState, *per_row: Any, chunk: int = 0
    ) -> Tree:
        """Calls `function(env, config, episode, *its rows)`, for `chunk` rows at a time or all."""

        def of_spec(env: Environment, *own: Any) -> Tree:
            return _in_chunks(lambda row: function(env, self.config, *row), own, chunk or self.rows)

        return _stack([of_spec(*part) for part in self._by_spec(episodes, *per_row)])

    def _ranges(self, per_group: int) -> list[slice]:
        ends = np.cumsum([0, *(spec.groups * per_group for spec in self.specs)]).tolist()
        return [slice(*ends[index : index + 2]) for index in range(len(self.specs))]

    def _by_spec(self, episodes: EpisodeState, *per_row: Any) -> Iterator[tuple[Any, ...]]:
        """Each tag's environment, its episodes, and its rows of the other arguments."""
        ranges = self._ranges(self.group_size)
        for spec, state, rows in zip(self.specs, episodes.state, ranges, strict=True):
            own, *others = _take_rows((episodes._replace(state=None), *per_row), rows)
            yield spec.device_env, own._replace(state=state), *others


def _solution_length(env: Environment, state: Any) -> Int[Array, ""]:
    solution = env.solve(state)
    return jnp.int32(-1 if solution is None else solution.length)


def _in_chunks(function: Callable[[Any], Tree], inputs: Any, size: int) -> Tree:
    """`vmap`, `size` rows at a time."""
    rows = len(jax.tree.leaves(inputs)[0])
    if rows <= size:
        return jax.vmap(function)(inputs)
    # Whole chunks only: `lax.map` would compile the function again for a remainder.
    padded = _take_rows(inputs, np.arange(rows + -rows % size) % rows)
    return _take_rows(jax.lax.map(function, padded, batch_size=size), slice(rows))


def _take_rows(tree: Tree, rows: slice | np.ndarray) -> Tree:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def _stack(parts: Sequence[Tree]) -> Tree:
    """Texts are brought to one capacity."""

    def stack(*leaves: Any) -> Any:
        if isinstance(leaves[0], Span):
            capacity = max(text.capacity for text in leaves)
            leaves = tuple(resize(text, capacity) for text in leaves)
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *leaves)

    return jax.tree.map(stack, *parts, is_leaf=lambda x: isinstance(x, Span))


def _merge(parts: Sequence[EpisodeState]) -> EpisodeState:
    shared = _stack([part._replace(state=None) for part in parts])
    return shared._replace(state=tuple(part.state for part in parts))
