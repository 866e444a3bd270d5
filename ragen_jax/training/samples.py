"""Writes each step's sample of episodes to the run folder."""

import dataclasses
import itertools
from collections.abc import Iterator

import jax

from ragen_jax import distributed
from ragen_jax.evaluation.episodes import Episode, read_episodes, rounded
from ragen_jax.evaluation.rollout_files import write_jsonl
from ragen_jax.learner.samples import Sample
from ragen_jax.runs.folder import RunFolder
from ragen_jax.training.experiment import Experiment


class SampleWriter:
    """Steps after `reached` are run again after a resume, so their old files go."""

    def __init__(self, experiment: Experiment, folder: RunFolder, reached: int) -> None:
        self._experiment, self._folder, envs = experiment, folder, experiment.rollout.envs
        self._held: tuple[int, Sample] | None = None
        by_tag = [dataclasses.replace(envs, specs=(spec,)) for spec in envs.specs]
        self._envs = [by_tag[index] for index in envs.group_specs]
        for step, file in folder.sample_files().items() if distributed.is_leader() else ():
            if step > reached:
                file.unlink()

    def hold(self, step: int, sample: Sample | None) -> None:
        """Keeps a sample that is on the host, so that it can be written while the devices work."""
        self._held = (step, sample) if sample and distributed.is_leader() else None

    def write(self) -> None:
        """The sample that is held, if there is one."""
        held, self._held = self._held, None
        if held:
            write_jsonl(self._folder.samples / f"{held[0]}.jsonl", list(self._episodes(*held)))

    def _episodes(self, step: int, sample: Sample) -> Iterator[Episode]:
        made, size, rows = self._experiment, self._envs[0].group_size, itertools.count()
        for first in range(0, len(sample.rows), size):
            group, own = int(sample.rows[first]) // size, slice(first, first + size)
            played = jax.tree.map(lambda x, own=own: x[own], sample.trajectories)
            for episode in read_episodes(
                played, made.method, self._envs[group], made.tokenizer, group
            ):
                yield _annotated(episode, step, sample, next(rows))


def _annotated(episode: Episode, step: int, sample: Sample, row: int) -> Episode:
    """An advantage is a mean over tokens, and None where none was trained on."""

    def mean(total: float, count: int) -> float | None:
        return rounded(total / count) if count else None

    sums, counts = sample.advantages[row].tolist(), sample.tokens[row].tolist()
    for turn, total, count in zip(episode.turns, sums, counts, strict=False):
        turn["advantage"] = mean(total, count)
    own = {
        "step": step,
        "kept": bool(sample.kept[row]),
        "shaped_reward": rounded(sample.returns[row]),
        "advantage": mean(sum(sums), sum(counts)),
    }
    return episode._replace(metrics=episode.metrics | own)
