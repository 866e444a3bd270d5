"""What a training run prints."""

import contextlib
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
from tqdm.auto import tqdm

from ragen_jax import distributed
from ragen_jax.diagnostics import messages
from ragen_jax.diagnostics.cross_scoring import SAMPLES
from ragen_jax.diagnostics.monitor import Monitor
from ragen_jax.engine.platform import Platform
from ragen_jax.evaluation.episodes import Episode
from ragen_jax.evaluation.summary import LOSSES
from ragen_jax.evaluation.transcript import format_episode
from ragen_jax.names import SCORE
from ragen_jax.runs.folder import RunFolder
from ragen_jax.runs.logs import Record, by_tag, comparable, headline, is_validation
from ragen_jax.training.experiment import Experiment
from ragen_jax.training.memory import MEMORY_ADVICE, compiled_bytes
from ragen_jax.waits import waiting


def setting(experiment: Experiment) -> None:
    """The devices, the model and the algorithm."""
    mesh, decoder = experiment.mesh, experiment.rollout.engine.decoder
    axes = " x ".join(f"{size} {name}" for name, size in mesh.shape.items())
    print(f"Devices: {mesh.size} x {mesh.devices.flat[0].device_kind}, as {axes}")
    rank = experiment.config.lora.rank
    print(
        f"Model: {experiment.config.model.path}, {decoder.weight_count():,} weights"
        f"{f' under LoRA of rank {rank}' if rank else ''}, {decoder.dtype} compute, "
        f"{experiment.rollout.engine.network.kernel or 'XLA'} attention"
    )
    print(f"Algorithm: {_algorithm(experiment)}")


def _algorithm(experiment: Experiment) -> str:
    goal, keep = experiment.learner.algorithm, experiment.learner.filter
    chosen = f"{keep.strategy} {keep.value:g} by {keep.type} {keep.score.name}"
    if keep.strategy == "soft":
        chosen = f"soft weights by {keep.score.name}"
    elif keep.strategy in ("top_k", "top_p") and keep.value >= 1:
        chosen = "none"
    if not keep.include_zero:
        chosen = f"{chosen}, without groups whose {keep.score.name} is 0".removeprefix("none, ")
    kl = f"{goal.kl_coef:g} ({goal.kl_estimator} in the {goal.kl_in})" if goal.kl_coef else "none"
    added = [x.name for x in goal.shaping if not x.is_builtin]
    added += [x.name for x in goal.loss_terms if not x.is_builtin]
    clip = f"clip {goal.clip_low:g} / {goal.clip_high:g}"
    parts = f"estimator {goal.estimator.name}", f"filter {chosen}", clip, f"KL {kl}", *added
    return f"{experiment.method.name} with {'; '.join(parts)}"


def introduce(experiment: Experiment) -> None:
    """The setting, and the success of random play for scale."""
    setting(experiment)
    if (levels := experiment.config.train.levels) and levels == experiment.config.eval.levels:
        print("Validation plays the training levels. --config.eval.levels=FILE gives it others.")
    with waiting("Playing at random"):
        rates = {evaluator.tag: evaluator.random_success() for evaluator in experiment.evaluators}
    for evaluator in experiment.evaluators:
        if (rate := rates[evaluator.tag]) is not None:
            scored = "" if (x := evaluator.random_score()) is None else f", mean score {x:.1f}"
            print(f"Random policy on {evaluator.tag}: {rate:.1%} success{scored}", flush=True)


def sample_episode(episode: Episode) -> None:
    """One validation episode, so that the user sees the prompt and the replies."""
    print(f"A {episode.metrics['tag']} episode before RL:")
    print(format_episode(episode), flush=True)


def memory(step: jax.stages.Compiled, platform: Platform) -> None:
    """What the compiled step takes, with a warning if the machine has less."""
    if total := compiled_bytes(step):
        print(f"The compiled step takes {total / 1e9:.2f} GB a device.", flush=True)
    # On a CPU the system ends such a process, and nothing is left to say why.
    if platform.name == "cpu" and hasattr(os, "sysconf"):
        present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if total and total > present:
            warnings.warn(f"This machine has {present / 1e9:.1f} GB. {MEMORY_ADVICE}", stacklevel=2)


class Progress(contextlib.AbstractContextManager):
    """The progress bar, and the lines written above it."""

    def __init__(self, step: int, last: int) -> None:
        self._bar = tqdm(
            None, "train", last, initial=step, mininterval=1, disable=not distributed.is_leader()
        )
        self._regime, self._warned = "", dict.fromkeys(["echo_trap", "template_collapse"], False)
        self._said: set[str] = set()

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def show(self, step: int, metrics: Record, monitor: Monitor) -> None:
        shown = {"reward": f"{metrics['train/reward']:.2f}"}
        if "train/success" in metrics:
            shown["success"] = f"{metrics['train/success']:.0%}"
        self._bar.set_postfix(shown, refresh=False)
        self._bar.update()
        for line in self._news(metrics, monitor):
            self._bar.write(f"Step {step}: {line}")

    def _news(self, metrics: Record, monitor: Monitor) -> Iterator[str]:
        section = f"{SAMPLES[0] if f'{SAMPLES[0]}/regime' in metrics else SAMPLES[1]}/"
        sample = {k.removeprefix(section): x for k, x in metrics.items() if k.startswith(section)}
        if sample:
            self._regime = f"; regime: {sample['regime']}"
        for figure, texts in _headline(metrics).items():
            listed = ", ".join(f"{tag} {text}" for tag, text in texts.items())
            yield f"validation {figure} {listed}{self._regime}"
        yield from self._first_losses(metrics)
        if not metrics["train/updates"] and "train/updates" not in self._said:
            self._said.add("train/updates")
            yield "train/updates: no group was kept, as when returns tie, so nothing was learnt."
        if self._is_new(metrics, "echo_trap"):
            yield f"Warning: {messages.echo_trap(monitor)}"
        if sample and self._is_new(metrics, "template_collapse"):
            yield f"Warning: {messages.template_collapse(sample)}"

    def _first_losses(self, metrics: Record) -> Iterator[str]:
        """Each kind is said once. Its metric has the later steps."""
        for name, value in metrics.items():
            found = re.fullmatch(r"(?:train|val/[^/]+)/(\w+)", name)
            what = found and LOSSES.get(found[1])
            repeats = name == "train/passes" and value > 1
            if ((what and value) or repeats) and name not in self._said:
                self._said.add(name)
                said = "every task has been played, and they come again."
                yield f"{name}: {said if repeats else f'{value:.1%} of {what}'}"

    def _is_new(self, metrics: Record, alarm: str) -> bool:
        warned = self._warned[alarm]
        self._warned[alarm] = bool(metrics[f"alarm/{alarm}"])
        return self._warned[alarm] and not warned


def _headline(metrics: Record) -> dict[str, dict[str, str]]:
    """By figure and tag: success, or the reward where the environment gives no verdict; a score."""
    rates, rewards = headline(metrics)
    texts = {
        "success": {tag: f"{x:.1%}" for tag, x in rates.items()},
        "reward": {tag: f"{x:.3f}" for tag, x in rewards.items()},
        "score": {tag: f"{x:.1f}" for tag, x in by_tag(metrics, SCORE).items()},
    }
    return {figure: x for figure, x in texts.items() if x}


def closing(folder: RunFolder, records: Sequence[Record]) -> None:
    """The result before and after RL, and the next command."""
    if alike := comparable(records):
        before = _headline(alike[0]) if alike[0]["step"] == 0 else {}
        for figure, texts in _headline(alike[-1]).items():
            for tag, after in texts.items():
                first = before.get(figure, {}).get(tag)
                start = f"{first} before RL, " if first else ""
                print(f"{tag} {figure}: {start}{after} after {alike[-1]['step']} steps")
        if len(alike) < sum(map(is_validation, records)):
            print("Earlier validations played other levels, and are not compared with these.")
    if folder.report.exists():
        print(f"Curves and episodes: {folder.place / folder.report.name}")
    script = Path(sys.argv[0])
    in_clone = script.name == "train.py"
    command = ["python", str(script.with_name("eval.py"))] if in_clone else ["ragen-jax", "eval"]
    print(f"Next: {shlex.join([*command, f'--workdir={folder.place}'])}")
