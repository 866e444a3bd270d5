"""Whether a config may resume the run in a folder, and what it then takes from that run."""

import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from ragen_jax.build import level_text
from ragen_jax.config.defaults import REMOVED
from ragen_jax.config.former import SCHEDULE, own_settings
from ragen_jax.config.loading import apply, flatten, same_class
from ragen_jax.config.stored import from_stored
from ragen_jax.envs.host.secrets import is_hidden, shareable
from ragen_jax.errors import InputError
from ragen_jax.extensions import REGISTRIES, names_in
from ragen_jax.files import write_text
from ragen_jax.reading import MB, read_text
from ragen_jax.runs.checkpoints import saved_steps
from ragen_jax.runs.folder import RunFolder
from ragen_jax.runs.logs import VALIDATION_SET, Record, is_validation, read_metrics
from ragen_jax.training.sources import TRANSCRIPTS, Digests, find_digests, of_tags, validation_set
from ragen_jax.user_code import plain_name

# What a resumed run may change: none of it alters what is being optimised.
_FREE_ON_RESUME = (
    *SCHEDULE,
    TRANSCRIPTS,  # the file may have moved or gone; its content is compared
    "recipe",  # a name for settings that are compared one by one
    "envs.",  # those of train.tags are compared by their content
    "train.steps",
    "train.levels",  # the file may have moved; its levels are compared
    "train.eval_first",
    "train.eval_every",
    "train.save_",
    "train.keep",
    "train.max_minutes",
    "train.micro_batch",  # and its tokens
    "model.remat",
    "model.dtype",
    "model.attention",
    "model.tuning",
    "rollout.gather_weights",
    "seed.val",
    "eval.",
    "api.",
    "diagnostics.collapse_",
    "early_stop.",
    "mesh.",
    "output.",
    "wandb.",
)


def resume(config: ConfigDict, folder: RunFolder) -> tuple[ConfigDict, list[Record]]:
    """The config to go on with, and the metrics so far. It raises if the run is another."""
    raw, records = folder.read_settings(), read_metrics(folder)
    stored = flatten(from_stored(raw))
    for section in ("train", "eval"):
        if stored[f"{section}.levels"]:
            kept = folder.levels(section)
            stored[f"{section}.levels"] = str(kept) if kept.exists() or section == "train" else ""
    digests = folder.read_sources() or find_digests(stored, may_import=False)
    config = _with_own_defaults(config, stored)
    now = flatten(config)
    found = find_digests(now)
    # A run of format 1 may have validated on its training file. It goes on with a part held out.
    emptied = {
        name: ""
        for name, value in stored.items()
        if name.endswith(".val_data")
        and value == stored.get(name.replace(".val_data", ".data"))
        and not now.get(name)
    }
    _check_same_run(now, stored | emptied, found, digests, folder)
    _check_checkpoints(folder, records)
    if raw.get("train.online_k", 1) != 1:
        warnings.warn(f"The run goes on with one round. {REMOVED['train.online_k']}", stacklevel=2)
    # A record of format 1 does not name its levels. They are those of the stored settings.
    named = {VALIDATION_SET: validation_set(stored, found | digests)}
    return config, [x | named | x if is_validation(x) else x for x in records]


def record_changes(config: ConfigDict, folder: RunFolder, step: int) -> None:
    """Adds a line to changes.jsonl if `config` is not the folder's. It holds from after `step`."""
    was, now = (
        json.loads(json.dumps(shareable(flatten(x))))
        for x in (from_stored(folder.read_settings()), config)
    )
    changed = {
        name: {"from": was.get(name), "to": x} for name, x in now.items() if was.get(name) != x
    }
    for name in filter(changed.__contains__, SCHEDULE):
        print(f"After step {step}, {name} is {now[name]} and no longer {was[name]}.")
    if changed:
        earlier = read_text(folder.changes, 64 * MB) if folder.changes.exists() else ""
        write_text(folder.changes, earlier + json.dumps({"step": step, "changed": changed}) + "\n")


def _with_own_defaults(config: ConfigDict, stored: Mapping[str, Any]) -> ConfigDict:
    kept = own_settings(config, stored)
    for name, value in kept.items():
        how = f" To change it, give --config.{name}." * name.startswith(_FREE_ON_RESUME)
        print(f"The run keeps its own {name}={value}.{how}")
    return apply(from_stored(flatten(config)), kept) if kept else config


def _check_same_run(
    now: Mapping[str, Any],
    stored: Mapping[str, Any],
    found: Digests,
    digests: Digests,
    folder: RunFolder,
) -> None:
    def said(name: str) -> str:
        return f"{name} was {json.dumps(stored.get(name))} and is now {json.dumps(now.get(name))}"

    def differs(name: str) -> bool:
        if name in REGISTRIES:
            return _functions(name, now) != _functions(name, stored)
        return now.get(name) != stored.get(name) and not name.startswith(_FREE_ON_RESUME)

    changed = [said(name) for name in {**now, **stored} if differs(name)]
    rewritten = [
        x for x in REGISTRIES if x in digests and digests[x] != found.get(x) and not differs(x)
    ]
    changed += [f"the code of {name} is not what it was" for name in rewritten]
    if level_text(kept := stored["train.levels"]) != level_text(now["train.levels"]):
        changed.append(f"train.levels was {kept or 'not set'}, and now gives other levels")
    if bool(now[TRANSCRIPTS]) != bool(stored[TRANSCRIPTS]):
        changed.append(said(TRANSCRIPTS))
    if len({x[TRANSCRIPTS] for x in (found, digests) if TRANSCRIPTS in x}) > 1:
        changed.append(f"{TRANSCRIPTS} ({now[TRANSCRIPTS]}) holds something else than it did")
    edited = bool(rewritten)
    before = of_tags(stored, now["train.tags"])
    for name, value in of_tags(now, now["train.tags"]).items():
        if name in digests and name in found:
            if digests[name] != found[name]:
                changed.append(f"{name} ({value}) holds something else than it did")
                edited = True
        elif name.endswith(".type") and ":" in value:
            changed += [] if same_class(value, stored.get(name, "")) else [said(name)]
        elif value != before.get(name) and not is_hidden(name, stored.get(name)):
            changed.append(said(name))
    if changed:
        more = f", and {len(changed) - 5} more" if len(changed) > 5 else ""
        anyway = " To go on with a file that you have mended in place, remove its sources.json."
        raise InputError(
            f"{folder.place} holds a run with another config: {'; '.join(changed[:5])}{more}. "
            "Use its settings to resume it, or choose another --workdir."
            + anyway
            * (edited and folder.sources.exists())
        )


def _functions(setting: str, settings: Mapping[str, Any]) -> list[tuple[str, bool]]:
    """A function's file may have moved, but a user's `grpo` is not the built-in one."""
    return [(plain_name(x), REGISTRIES[setting].is_builtin(x)) for x in names_in(settings[setting])]


def _check_checkpoints(folder: RunFolder, records: Sequence[Record]) -> None:
    reached = max((record["step"] for record in records), default=0)
    if reached and not saved_steps(folder.checkpoints):
        raise InputError(
            f"{folder.place} has metrics up to step {reached}, but {folder.checkpoints} holds no "
            "checkpoint. To start again would erase them: put the checkpoints back, or choose "
            "another --workdir."
        )
