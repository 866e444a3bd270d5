"""Played episodes as plain data. Metrics, files and the report are all made from these."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from ragen_jax.envs.config import AnyEnvironment, EpisodeConfig
from ragen_jax.envs.grid import GridEnvironment
from ragen_jax.envs.host.environment import HostEnvironment
from ragen_jax.envs.vector import Outcomes, VectorEnv
from ragen_jax.methods.base import Method
from ragen_jax.rollout.trajectories import Trajectories
from ragen_jax.sharding import PyTree
from ragen_jax.text.format import as_strings
from ragen_jax.text.messages import read_calls, shown, unpack
from ragen_jax.text.span import Tokens, to_list
from ragen_jax.text.tokenizer import Tokenizer

TURN_RESULTS = ("actions", "reward", "penalty", "valid", "effective", "flagged", "advantage")
LEFT_OUT = ("env_failed", "request_failed", "too_long")  # the flags that are not the agent's doing


class Episode(NamedTuple):
    """`history` has an entry a turn, and a last one with only the `state` that was left.

    A turn has its message as `state`, `llm_raw_response` and `TURN_RESULTS`. The first entry also
    has the `system` prompt. A host environment's chat has the `messages` that a `state` shows too,
    and at first any `tools`.
    """

    history: list[dict[str, Any]]
    metrics: dict[str, Any]
    group_id: int

    @property
    def turns(self) -> list[dict[str, Any]]:
        return self.history[:-1]

    @property
    def counted(self) -> bool:
        """Whether its outcome is the policy's doing."""
        return not any(map(self.metrics.get, LEFT_OUT))

    @property
    def judged(self) -> bool:
        """Whether it counts in a success rate."""
        return self.counted and self.metrics["success"] is not None


def read_episodes(
    trajectories: Trajectories,
    method: Method,
    envs: VectorEnv,
    tokenizer: Tokenizer,
    first_group: int = 0,
) -> Iterator[Episode]:
    """`trajectories` is on the host, and of the one tag of `envs`."""
    (system,) = envs.instructions
    for index in range(len(trajectories.success)):
        one = row_of(trajectories, index)
        last_message = bytes(to_list(one.last_messages)).decode(errors="replace")
        history = [*_turns(one, envs, tokenizer), as_state(last_message, envs)]
        history[0] = {"system": system, **history[0]}
        planned = method.annotate(one, history, lambda tokens: spelt(tokens, tokenizer))
        tokens = int(one.dialogue.replies.length.sum())
        own = {
            "entropy": rounded(one.turns.entropies.sum() / max(tokens, 1)),
            "n_tokens": tokens,
            "cut_replies": int(one.turns.cut.sum()),
            "truncated": bool(one.truncated),
            "too_long": bool(one.too_long),
        }
        metrics = outcome_metrics(envs, one, one.turns.state_hashes[0], history, own | planned)
        yield Episode(history, metrics, first_group + index // envs.group_size)


def outcome_metrics(
    envs: VectorEnv,
    one: Outcomes | Trajectories,
    start: Any,
    history: Sequence[dict[str, Any]],
    own: dict[str, Any],
) -> dict[str, Any]:
    """One episode's metrics, around those that are its agent's `own`. `envs` has one tag."""
    (spec,) = envs.specs
    metrics: dict[str, Any] = {name: rounded(x) for name, x in (one.measures or {}).items()}
    success = None if math.isnan(metrics.get("success", 0)) else bool(one.success)
    metrics |= one.info or {}
    metrics |= {
        "tag": spec.tag,
        "split": envs.split,
        "start": f"{start:08x}",
        "success": spec.verdict(success),
        **totals(history),
        "num_actions": int(one.num_actions),
        **own,
        "split_fallback": bool(one.split_fallback),
    }
    if one.failed is not None:
        metrics["env_failed"] = bool(one.failed)
    if isinstance(spec.env, GridEnvironment):
        metrics["symbols"] = dict(zip(spec.env.symbols, spec.env.legend, strict=True))
    return metrics


def _turns(one: Trajectories, envs: VectorEnv, tokenizer: Tokenizer) -> Iterator[dict[str, Any]]:
    turns, config = one.turns, envs.config
    messages, actions = as_strings(turns.messages), as_strings(turns.actions)
    results = turns.rewards, turns.penalties, turns.valid, turns.effective
    for turn in range(one.played.sum()):
        reply = spelt(row_of(one.dialogue.replies, turn), tokenizer)
        yield {
            **as_state(messages[turn], envs),
            "llm_raw_response": config.opening_tag + reply,
            **turn_results(actions[turn], envs.specs[0].env, config, *row_of(results, turn)),
        }


def as_state(message: str, envs: VectorEnv) -> dict[str, Any]:
    """What a history keeps of a message."""
    if not envs.preambles:
        return {"state": message}
    messages, preamble = unpack(message)
    tools = {"tools": list(preamble.tools)} if preamble and preamble.tools else {}
    return {"state": shown(messages), "messages": messages, **tools}


def row_of(tree: PyTree, index: int) -> PyTree:
    """That row of each array. NumPy arrays stay on the host."""
    return jax.tree.map(lambda x: x[index], tree)


def spelt(tokens: Tokens, tokenizer: Tokenizer) -> str:
    """The text that an environment reads, in which a special token is nothing."""
    return b"".join(tokenizer.token_bytes[id_] for id_ in to_list(tokens)).decode(errors="replace")


def totals(history: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The metrics that follow from an episode's history."""
    rewards, penalties = (sum(x[name] for x in history[:-1]) for name in ("reward", "penalty"))
    return {
        "total_reward": rounded(rewards + penalties),
        "episodic_return": rounded(rewards),
        "num_turns": len(history) - 1,
    }


def turn_results(
    actions: str,
    env: AnyEnvironment,
    config: EpisodeConfig,
    reward: Any,
    penalty: Any,
    valid: Any,
    effective: Any,
) -> dict[str, Any]:
    """One turn's entry in an episode's history."""
    pieces = (
        actions.split(f" {config.action_separator} ") if config.splits_answer(env) else [actions]
    )
    if isinstance(env, HostEnvironment) and env.traits.tool_schemas:
        pieces = [call.text for call in read_calls(actions)[1]]
    return {
        "actions": pieces if actions else [],
        "reward": rounded(reward),
        "penalty": rounded(penalty),
        "valid": bool(valid),
        "effective": bool(effective),
    }


def rounded(value: Any) -> float:
    """Without the digits that float32 makes up."""
    return round(float(value), 5) + 0.0


def as_json_lines(episodes: Sequence[Episode], env_ids: Sequence[int]) -> Iterator[dict[str, Any]]:
    """Each episode as chat messages and metadata, as docs/evaluation.md describes."""
    for env_id, (history, metrics, group_id) in zip(env_ids, episodes, strict=True):
        first = history[0] if history else {}
        has_system = first and first["system"] and "messages" not in first
        messages = [{"role": "system", "content": first["system"]}] if has_system else []
        for turn in history[:-1]:
            messages += turn.get("messages", [{"role": "user", "content": turn["state"]}])
            messages.append({"role": "assistant", "content": turn["llm_raw_response"]})
        details = {
            "turns": [
                {name: turn[name] for name in TURN_RESULTS if name in turn} for turn in history[:-1]
            ],
            "last_message": history[-1]["state"] if history else "",
        }
        metadata = {"env_id": env_id, "group_id": group_id, **metrics, **details}
        tools = {"tools": first["tools"]} if "tools" in first else {}
        yield {"custom_id": f"traj_{env_id}", "messages": messages, **tools, "metadata": metadata}
