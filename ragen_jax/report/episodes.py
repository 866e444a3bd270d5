"""The episodes of rollout files, gathered for the page. Upstream RAGEN's JSONL is read too."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ragen_jax.envs.settings import FrozenLakeSettings, SokobanSettings
from ragen_jax.errors import InputError
from ragen_jax.evaluation.rollout_files import Line, read_lines
from ragen_jax.text.messages import shown


def gather_episodes(files: Mapping[Path, str]) -> dict[str, Any]:
    """What many episodes have in common is stored once, as a `setting`."""
    episodes, settings = [], dict[str, int]()
    sources = {name: at for at, name in enumerate(dict.fromkeys(files.values()))}
    for path, source in ((path, sources[name]) for path, name in files.items()):
        if not (lines := list(read_lines(path))):
            raise InputError(f"{path} holds no episodes.")
        for number, (place, line) in enumerate(lines):
            episode, setting = _read_episode(place, line)
            index = settings.setdefault(json.dumps(setting), len(settings))
            name = str(line.get("custom_id", f"traj_{number}"))
            episodes.append({"name": name, "source": source, "setting": index, **episode})
    return {
        "sources": list(sources),
        "settings": list(map(json.loads, settings)),
        "episodes": episodes,
    }


def _read_episode(place: str, line: Line) -> tuple[dict[str, Any], dict[str, Any]]:
    messages, metadata = line.get("messages"), line.get("metadata")
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise InputError(f"{place}: messages must be a list of objects with role and content.")
    if not isinstance(metadata, dict) or metadata.get("success", "") not in (True, False, None):
        raise InputError(f"{place}: metadata.success must be true or false, or null.")
    total, results = _number(place, metadata, "total_reward"), metadata.get("turns", [])
    if not isinstance(results, list) or not all(isinstance(x, dict) for x in results):
        raise InputError(f"{place}: metadata.turns must be a list of objects.")

    system, pending, turns = list[str](), list[str](), list[dict[str, Any]]()
    for message in messages:
        if message["role"] == "assistant":
            turns.append({"message": "\n".join(pending), "reply": message["content"]})
            pending = []
        elif message["role"] == "tool":
            pending.append(shown([message]))
        else:
            (system if message["role"] == "system" else pending).append(message["content"])
    if results and len(turns) > len(results):  # a prompt's own examples of replies
        examples, turns = turns[: -len(results)], turns[-len(results) :]
        earlier = (f"{x['message']}\nassistant: {x['reply']}\n" for x in examples)
        turns[0]["message"] = "".join(earlier) + turns[0]["message"]
    for turn, result in zip(turns, results, strict=False):
        actions = result.get("actions")
        turn["actions"] = list(map(str, actions)) if isinstance(actions, list) else []
        turn["reward"] = _number(place, result, "reward") + _number(place, result, "penalty")
        turn["valid"] = bool(result.get("valid", True))
        if result.get("flagged"):
            turn["flagged"] = True
        turn |= _advantage(result)

    last = str(metadata.get("last_message", "\n".join(pending)))
    if metadata.get("env_failed"):  # an older file goes on with the cause, which may hold a key
        last = re.sub(r"(?s)(The environment failed):.*", r"\1.", last)
    symbols = metadata.get("symbols")
    if not isinstance(symbols, dict):
        has_walls = "###" in (turns[0]["message"] if turns else last)
        game = SokobanSettings if has_walls else FrozenLakeSettings
        symbols = dict(zip(game.symbols, game.legend, strict=True))
    success = None if metadata["success"] is None else bool(metadata["success"])
    episode = {"success": success, "reward": total, "turns": turns, "last": last}
    episode["too_long"] = bool(metadata.get("too_long"))
    episode["truncated"] = bool(metadata.get("truncated"))
    episode["failed"] = bool(metadata.get("env_failed"))
    episode["unanswered"] = bool(metadata.get("request_failed"))
    episode |= {name: str(metadata[name]) for name in ("strategy", "judgment") if name in metadata}
    if type(metadata.get("step")) is int and "kept" in metadata:  # from training
        episode |= {"step": _number(place, metadata, "step"), "kept": bool(metadata["kept"])}
        episode |= {"group": str(metadata.get("group_id")), **_advantage(metadata)}
        episode["name"] = f"step {episode['step']}, group {episode['group']}"
    return episode, {
        "tag": str(metadata.get("tag", "untagged")),
        "system": "\n".join(system),
        "tools": json.dumps(line["tools"], indent=2, ensure_ascii=False)
        if line.get("tools")
        else "",
        "symbols": [[symbol, str(kind)] for symbol, kind in symbols.items()],
    }


def _advantage(fields: dict[str, Any]) -> dict[str, float]:
    """Nothing for what was not trained on, or where training had diverged."""
    value = fields.get("advantage")
    return {"advantage": value} if isinstance(value, int | float) and abs(value) < 1e300 else {}


def _is_message(message: Any) -> bool:
    fields = message if isinstance(message, dict) else {}
    return isinstance(fields.get("role"), str) and isinstance(fields.get("content"), str)


def _number(place: str, fields: dict[str, Any], name: str) -> float:
    value = fields.get(name)
    if not isinstance(value, int | float) or not abs(value) < 1e300:
        raise InputError(f"{place}: {name} is {value!r:.40}, but must be a number.")
    return value
