"""Tests that an environment keeps the promises which training relies on."""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ragen_jax.envs.base import Environment, Outcome
from ragen_jax.envs.config import EpisodeConfig
from ragen_jax.envs.host.batch import HostBatch
from ragen_jax.envs.host.environment import HostEnvironment
from ragen_jax.envs.host.episodes import CUT_MARK, HostEpisode, Start
from ragen_jax.envs.spec import EnvSpec
from ragen_jax.errors import InputError
from ragen_jax.text.format import literal
from ragen_jax.text.span import Span, Text, resize

EPISODES, STEPS = 8, 8
_HOST_STEPS = 3
_NONSENSE = "?é no such action"


class Finding(NamedTuple):
    check: str
    problem: str | None


def run_checks(checks: dict[str, Callable[[], object]]) -> Iterator[Finding]:
    """Stops at a failure, since each check builds on those before it."""
    for name, check in checks.items():
        try:
            check()
        except Exception as error:  # the environment is the user's program
            yield Finding(name, _explain(error))
            return
        yield Finding(name, None)


def checks_for(spec: EnvSpec, config: EpisodeConfig) -> dict[str, Callable[[], object]]:
    """The checks for this kind of environment, in order and by name."""
    return _host_checks(spec.host_env, config) if spec.on_host else _device_checks(spec.device_env)


def _explain(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [x for x in frames if not any(part in x.filename for part in ("-packages", "ragen_jax"))]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    hint = ""
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        hint = (
            " Under jit an array has no value yet: use jnp.where instead of `if`, or a host class."
        )
    cause = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {cause}{place}{hint}"


def _expect(condition: Any, problem: str) -> None:
    if not condition:
        raise InputError(problem)


class _Seen(NamedTuple):
    text: Text
    action: Text
    outcome: Outcome


def _device_checks(env: Environment) -> dict[str, Callable[[], object]]:
    keys = jax.random.split(jax.random.key(0), EPISODES)

    def play(key: jax.Array) -> _Seen:
        def advance(state: Any, turn: tuple[jax.Array, jax.Array]) -> tuple[Any, _Seen]:
            (action_key, step_key), sensible = jax.random.split(turn[0]), turn[1]
            action = env.random_action(state, action_key)
            options = (resize(text, env.action_capacity) for text in (action, literal(_NONSENSE)))
            given = jax.tree.map(functools.partial(jax.numpy.where, sensible), *options)
            after, outcome = env.step(state, given, step_key)
            moves_on = outcome.valid & ~outcome.done
            kept = jax.tree.map(functools.partial(jax.numpy.where, moves_on), after, state)
            return kept, _Seen(env.render(after), action, outcome)

        turns = jax.random.split(key, STEPS), jax.numpy.arange(STEPS) > 0
        return jax.lax.scan(advance, env.reset(key), turns)[1]

    @functools.cache
    def seen() -> _Seen:
        return jax.device_get(jax.jit(jax.vmap(play))(keys))

    def determinism() -> None:
        alone = jax.jit(lambda key: play(key))  # traced anew, as in another run
        for row, key in enumerate(keys):
            pairs = zip(jax.tree.leaves(alone(key)), jax.tree.leaves(seen()), strict=True)
            _expect(
                all(np.allclose(one, many[row], atol=1e-5, equal_nan=True) for one, many in pairs),
                "The same key gave different episodes under jit and under vmap. Draw all "
                "randomness from `key`, not from Python or NumPy, and keep no state on `self`.",
            )

    return {
        "shapes": lambda: _check_shapes(env),
        "determinism under jit and vmap": determinism,
        "text capacity": lambda: _check_text(env, seen()),
        "rewards": lambda: _check_outcomes(seen().outcome),
    }


def _check_shapes(env: Environment) -> None:
    key = jax.random.key(0)
    state = jax.eval_shape(env.reset, key)
    for name, text in (
        ("render", jax.eval_shape(env.render, state)),
        ("random_action", jax.eval_shape(env.random_action, state, key)),
    ):
        is_text = isinstance(text, Span) and text.data.ndim == 1 and text.data.dtype == np.uint8
        _expect(is_text, f"{name} must return one Text, as join, literal and lookup make.")
    after, outcome = jax.eval_shape(env.step, state, resize(literal(""), env.action_capacity), key)
    shapes = [jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", one) for one in (state, after)]
    _expect(shapes[0] == shapes[1], f"reset gives the state {shapes[0]}, but step {shapes[1]}.")
    _expect(isinstance(outcome, Outcome), "step must return the state and an Outcome.")
    for name, value in outcome._asdict().items():
        fits = value.shape == () and (value.dtype == bool) == (name != "reward")
        kind = "number" if name == "reward" else "boolean"
        _expect(fits, f"Outcome.{name} is {value.dtype}{list(value.shape)}, and not one {kind}.")


def _check_text(env: Environment, seen: _Seen) -> None:
    longest = seen.action.length.max()
    _expect(
        longest <= env.action_capacity, f"An action has {longest} bytes. Raise action_capacity."
    )
    for data, length in zip(*(x[seen.outcome.valid] for x in seen.text), strict=True):
        _expect(length <= len(data), f"render gave {length} bytes in room for {len(data)}.")
        _expect(not data[length:].any(), "render left bytes after its length. They must be zero.")
        text = data[:length].tobytes().decode(errors="replace")
        _expect("\ufffd" not in text and "\0" not in text, f"{text!r} is cut short, or not UTF-8.")
        _expect(text and text == text.strip(), f"{text!r} must start and end with a non-space.")
        strange = {x for x in text if not x.isascii()} - set(env.alphabet)
        _expect(not strange, f"render wrote {''.join(sorted(strange))!r}. Add that to `alphabet`.")


def _check_outcomes(outcome: Outcome) -> None:
    _expect(outcome.valid[:, 1:].any(), "step takes none of random_action's actions as valid.")
    rewards = outcome.reward[outcome.valid]
    _expect(np.isfinite(rewards).all(), "step gave a reward that is NaN or infinite.")


def _host_checks(env: HostEnvironment, config: EpisodeConfig) -> dict[str, Callable[[], object]]:
    plain = dataclasses.replace(config, enable_think=False, max_turns=_HOST_STEPS)

    def play(episode: HostEpisode) -> list[Any]:
        seen: list[Any] = [episode.observation]
        for turn in range(_HOST_STEPS):
            actions = episode.demonstrate(1, at_random=True)[1]
            reply = episode.as_reply("", actions if turn < _HOST_STEPS - 1 else [_NONSENSE])
            seen += [episode.play_turn(reply.encode()), episode.observation]
        return seen

    def play_all() -> list[list[Any]]:
        starts = [Start(env, seed, seed) for seed in range(EPISODES)]
        with HostBatch(starts, plain, "any") as batch:
            played = batch.each(play)
            for episode in batch.episodes:
                if episode.failure:
                    raise InputError(f"An episode failed: {episode.failure.cause}")
        return played

    seen = functools.cache(play_all)
    return {
        "reset and step, with finite rewards": seen,
        "determinism": lambda: _expect(
            play_all() == seen(),
            "The same seed gave different episodes. Draw the start from `seed`, and later luck "
            "from `random`, `numpy.random` or `self.np_random`, which are seeded for you.",
        ),
        "text capacity": lambda: _expect(
            not any(CUT_MARK.strip() in text for episode in seen() for text in episode[::2]),
            f"An observation is cut at {env.max_observation} bytes. Raise max_observation.",
        ),
    }
