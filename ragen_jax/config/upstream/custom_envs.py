"""`custom_envs.<Tag>`, which changes a tag or makes one."""

import difflib
import functools
from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

from ragen_jax.config.upstream.given import Change, Given
from ragen_jax.envs.registry import TYPES, all_settings
from ragen_jax.envs.settings import TRAINING_ARMS, UNSEEN_ARMS
from ragen_jax.errors import InputError, unknown

SECTION = "custom_envs"
DIRECT = {
    "max_actions_per_traj": "max_actions",
    "env_instruction": "custom_instruction",
    "max_tokens": "token_hint",
    "env_config.dim_x": "rows",
    "env_config.dim_y": "columns",
    "env_config.num_boxes": "num_boxes",
    "env_config.search_depth": "search_depth",
    "env_config.observation_format": "observation_format",
    "env_config.size": "size",
    "env_config.p": "ice_probability",
    "env_config.success_rate": "success_rate",
    "env_config.grid_size": "size",
    "env_config.difficulty": "difficulty",
    "env_config.two_prob": "two_prob",
    "env_config.use_log_reward": "use_log_reward",
    "env_config.scramble_depth": "scramble_depth",
    "env_config.train_path": "data",
    "env_config.dataset_path": "data",
    "env_config.file_path": "data",
    "env_config.attr_path": "instructions",
    "env_config.max_search_results": "passages",
    "env_config.max_total_chars": "max_characters",
    "env_config.retrieval_server_url": "retrieval_server_url",
    "env_config.retrieval_timeout": "time_limit",
    "env_config.score": "score",
}
# In this order, since each may build on what came before.
DERIVED = {
    "env_config.max_steps": "max_actions",
    "env_config.split": "arms",
    "env_config.lo_arm_name": "arms",
    "env_config.hi_arm_name": "arms",
    "env_config.is_slippery": "success_rate",
    "env_config.grid_lookup": "symbols",
    "env_config.grid_vocab": "meanings",
    "env_config.eval_dataset": "val_split",
}
_PLAIN_BOARD = "the board is shown plain, without conflicts or the numbers that fit"
# Without effect: the types that have the key, and what differs here.
IDLE = {
    "parallel_friendly": (TYPES, ""),
    "max_workers": (TYPES, ""),
    "env_config.render_format": (("sudoku",), _PLAIN_BOARD),
    "env_config.show_conflicts": (("sudoku",), _PLAIN_BOARD),
    "env_config.show_valid_numbers": (("sudoku",), _PLAIN_BOARD),
    "env_config.dataset": (("webshop",), "file_path and attr_path name the shop's files"),
    "env_config.dataset_name": (("search",), "train_path names the questions"),
    "env_config.config_file": (("alfworld",), "the tag's data and task_types choose the games"),
}
# Accepted at one value. For any other, the reason.
FIXED = {
    "env_config.render_mode": ("text", "The models here read text only"),
    "env_config.mock_mode": (False, "Without a server or a corpus, a smoke set is searched"),
}

_ARMS = {"train": TRAINING_ARMS, "val": UNSEEN_ARMS, "test": UNSEEN_ARMS}
_VAL_SPLITS = {"eval_in_distribution": "valid_seen", "eval_out_of_distribution": "valid_unseen"}
_LOOKUP_ORDER = {"sokoban": range(7), "frozen_lake": (1, 2, 3, 0, 4, 5)}  # of each of our symbols


def translate_envs(given: Given, config: ConfigDict) -> Iterator[Change]:
    """Upstream's own file lists every environment, so a tag that is not played need not work."""
    played, by_tag = (*config.train.tags, *config.eval.tags), dict[str, list[str]]()
    for key in given.places:
        if key.startswith(f"{SECTION}.") and key.count(".") > 1:
            by_tag.setdefault(key.split(".")[1], []).append(key)
    for tag, keys in by_tag.items():
        is_defined = tag in config.envs or f"{SECTION}.{tag}.env_type" in keys
        if tag in played or not is_defined or any(map(given.is_typed, keys)):
            yield from _translate_tag(given, config, tag, keys)
            continue
        before = dict(given.idle)
        try:
            changes = list(_translate_tag(given, config, tag, keys))
        except InputError:
            if any(_is_a_slip(key.split(".", 2)[2]) for key in keys):
                raise
            changes, before[f"{SECTION}.{tag}"] = [], "not played, and could not be"
        given.idle = before
        yield from changes


def _is_a_slip(key: str) -> bool:
    """Of a letter or so. Any other unknown key may be that of a fork's own environment."""
    known = [x.removeprefix("env_config.") for x in (*DIRECT, *DERIVED, *IDLE, *FIXED, "env_type")]
    last = key.removeprefix("env_config.")
    return last not in known and bool(difflib.get_close_matches(last, known, cutoff=0.88))


def _translate_tag(given: Given, config: ConfigDict, tag: str, keys: list[str]) -> Iterator[Change]:
    prefix = f"{SECTION}.{tag}."
    env = config.envs[tag].to_dict() if tag in config.envs else {}
    if (kind := given.get(f"{prefix}env_type", env.get("type"))) is None:
        error = unknown("tag", tag, config.envs)
        raise given.fault(keys[0], f"needs {prefix}env_type to make a new tag. {error}")
    if not isinstance(kind, str) or (kind not in TYPES and ":" not in kind):
        why = f"the types here are {', '.join(TYPES)}"
        raise given.fault(f"{prefix}env_type", f"is {kind!r}, which cannot be played: {why}.")
    if kind != env.get("type"):
        env = all_settings(kind)
        yield f"{prefix}env_type", f"envs.{tag}.type", kind
    known = {key: name for key, name in (DIRECT | DERIVED).items() if name in env}
    for key in keys:
        if (own := key.removeprefix(prefix)) not in (*known, "env_type"):
            _check_other(given, key, own, kind, [*known, *IDLE, *FIXED])
    for own, name in known.items():
        if own.endswith("is_slippery") and given.get(prefix + own) is True:
            given.idle[prefix + own] = f"success_rate decides, and is {env[name]}"
        elif (value := given.get(key := prefix + own)) is not None:
            derive = functools.partial(_derive, own, name, env)
            env[name] = given.converted(key, derive) if own in DERIVED else value
            yield key, f"envs.{tag}.{name}", env[name]


def _check_other(given: Given, key: str, own: str, kind: str, known: list[str]) -> None:
    if (value := given.get(key)) is None or (own == "env_config" and isinstance(value, dict)):
        return
    if own in FIXED:
        only, why = FIXED[own]
        if value != only:
            raise given.fault(key, f"is {value!r}, and only {only!r} is supported. {why}.")
        given.idle[key] = ""
    elif own in IDLE and (kind in IDLE[own][0] or IDLE[own][0] is TYPES):
        given.idle[key] = IDLE[own][1]
    else:
        raise given.fault(key, f"is not used. {unknown(f'{kind} key', own, set(known) - {own})}")


def _derive(key: str, name: str, env: dict[str, Any], value: Any) -> Any:
    if name == "max_actions":
        if type(value) is not int or type(env[name]) is not int:
            raise ValueError("a whole number, as max_actions_per_traj must")
        return min(value, env[name])
    if name == "success_rate":
        if value is not False:
            raise ValueError("true or false")
        return 1.0
    if key.endswith("arm_name"):  # RAGEN 1 has one pair
        safe, _, risky = env[name].rpartition(", ")[2].partition("/")
        return f"{value}/{risky}" if "lo_arm" in key else f"{safe}/{value}"
    if name == "val_split":
        if str(value) not in _VAL_SPLITS:
            raise ValueError(" or ".join(_VAL_SPLITS))
        return _VAL_SPLITS[value]
    if name == "arms":
        if str(value) not in _ARMS:
            raise ValueError(f"one of {', '.join(_ARMS)}")
        return _ARMS[value]
    table = {str(key): str(x) for key, x in value.items()} if isinstance(value, dict) else {"": ""}
    if env["type"] not in _LOOKUP_ORDER:
        raise ValueError(f"left out for a class of your own, whose setting is {name}")
    if name == "symbols":
        places = list(map(str, _LOOKUP_ORDER[env["type"]]))
        if not set(table) <= set(places) or any(len(symbol) != 1 for symbol in table.values()):
            raise ValueError(f"a table from 0 to {len(places) - 1} to single characters")
        return "".join(map(table.get, places, env["symbols"]))
    if not set(table) & set(env["symbols"]):
        raise ValueError(f"a table from the symbols {env['symbols']} to their meanings")
    return tuple(map(table.get, env["symbols"], TYPES[env["type"]].legend))  # type: ignore[attr-defined]
