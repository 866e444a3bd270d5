"""Evaluated episodes, written as the `output` settings say."""

import datetime
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from ragen_jax.config.defaults import OUTPUT_FORMATS
from ragen_jax.config.loading import named_files
from ragen_jax.errors import InputError
from ragen_jax.evaluation.episodes import row_of
from ragen_jax.evaluation.eval_sets import Result
from ragen_jax.evaluation.evaluator import ModelResult
from ragen_jax.evaluation.rollout_files import is_rollout_file, write_jsonl, write_pkl
from ragen_jax.files import check_not_input, check_writable
from ragen_jax.rollout.trajectories import Dialogue
from ragen_jax.text.span import to_list


def output_files(config: ConfigDict) -> list[Path]:
    """The chosen format's file first. They can all be written.

    A name without a timestamp asks for an earlier evaluation to be replaced, and for no more.
    """
    output, stem = config.output, config.output.filename
    for suffix in OUTPUT_FORMATS:
        stem = stem.removesuffix(f".{suffix}")
    if output.append_timestamp:
        stem += datetime.datetime.now().strftime("_%Y%m%d_%H%M%S")
    backups = [name for name in OUTPUT_FORMATS if output[f"save_{name}_backup"]]
    formats = dict.fromkeys([output.format, *backups])
    paths = [Path(output.dir).expanduser() / f"{stem}.{name}" for name in formats]
    for path in paths:
        check_writable(path, "output.dir")
        check_not_input(path, named_files(config), "output.filename")
        if path.exists() and not output.append_timestamp and not is_rollout_file(path):
            raise InputError(f"{path} exists, and holds no episodes. Change output.filename.")
    return paths


def unused(paths: Sequence[Path]) -> list[Path]:
    """Evaluations that start in the same second get the same timestamp."""
    candidates = (
        [path.with_stem(f"{path.stem}{f'_{n}' * (n > 1)}") for path in paths]
        for n in itertools.count(1)
    )
    return next(names for names in candidates if not any(map(Path.exists, names)))


def write_output(
    path: Path, results: Sequence[Result], output: ConfigDict, meta_info: dict[str, Any]
) -> None:
    """As JSONL or PKL, by the path's suffix."""
    episodes = [episode for result in results for episode in result.episodes]
    if path.suffix == ".jsonl":
        write_jsonl(path, episodes)
        return
    with_ids = [x for x in results if isinstance(x, ModelResult) and output.keep_batch_keys]
    arrays = _arrays(with_ids) if with_ids else {}
    batch = {name: arrays[name] for name in output.keep_batch_keys if arrays}
    meta_info = meta_info if output.keep_meta_info else {}
    write_pkl(path, episodes, batch, output.keep_non_tensor_keys, meta_info)


def _arrays(results: Sequence[ModelResult]) -> dict[str, np.ndarray]:
    """Padded on the right. As upstream's, the last three are aligned with `input_ids[:, 1:]`."""
    rows = []
    for result in results:
        windowed, dialogue = result.eval_set.rollout.budget.context.windowed, result.trajectories[0]
        for index, episode in enumerate(result.episodes):
            rows.append((list(_spans(row_of(dialogue, index), windowed)), episode))
    shape = len(rows), max(sum(len(ids) for ids, _ in spans) for spans, _ in rows)
    input_ids, attention_mask = np.zeros(shape, np.int32), np.zeros(shape, bool)
    sampled, scores = np.zeros(shape, bool), np.zeros(shape, np.float32)
    for row, (spans, episode) in enumerate(rows):
        end = 0
        for ids, is_reply in spans:
            place, end = (row, slice(end, end + len(ids))), end + len(ids)
            input_ids[place], attention_mask[place], sampled[place] = ids, True, is_reply
        scores[row, end - 1] = episode.metrics["total_reward"]
    shifted = {"responses": input_ids, "loss_mask": sampled, "rm_scores": scores}
    whole = {"input_ids": input_ids, "attention_mask": attention_mask}
    return whole | {name: array[:, 1:].copy() for name, array in shifted.items()}


def _spans(dialogue: Dialogue, windowed: bool) -> Iterator[tuple[list[int], bool]]:
    """Under a window, each turn's whole context follows the turn before."""
    system_prefix, prompts, replies = dialogue
    yield to_list(system_prefix), False
    for turn in range(np.count_nonzero(replies.length)):
        if windowed and turn:
            yield to_list(system_prefix), False
        yield to_list(row_of(prompts, turn)), False
        yield to_list(row_of(replies, turn)), True
