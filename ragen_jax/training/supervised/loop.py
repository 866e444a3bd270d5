"""The host's part of the warm start on transcripts: batches, the held-out loss, and saving."""

import contextlib
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Generator

import jax
import numpy as np
from tqdm.auto import tqdm

from ragen_jax import distributed
from ragen_jax.build import split_weights
from ragen_jax.errors import InputError
from ragen_jax.evaluation.rollout_files import write_lines
from ragen_jax.learner.state import Frozen, TrainState, actor_of
from ragen_jax.models.decoder import Params
from ragen_jax.reading import read_json_lines
from ragen_jax.runs.checkpoints import Checkpoints, save_frozen, saved_steps
from ragen_jax.runs.folder import RunFolder
from ragen_jax.runs.logs import Record
from ragen_jax.sharding import PyTree, init_sharded, replicated, shard_count, weight_shardings
from ragen_jax.training.experiment import Experiment
from ragen_jax.training.states import checkpoint_items, restore_newest
from ragen_jax.training.stopping import Clock, stop_requests
from ragen_jax.training.supervised.examples import Example, load_examples
from ragen_jax.training.supervised.learning import Imitator, Packer, supervised_optimizer
from ragen_jax.waits import waiting

_MEASUREMENTS = 10  # of the held-out loss, after the one before any step
_SAVE_MINUTES = 10  # at most, between saves. The end is saved too, if it is a minute on


class Imitation:
    """Making one reads and checks all its input. Only `run_saving` writes anything."""

    def __init__(
        self, experiment: Experiment, weights: Callable[[], Params], folder: RunFolder | None = None
    ) -> None:
        """It goes on from a checkpoint in `folder` if there is one, and else loads `weights`."""
        config, mesh, learner = experiment.config, experiment.mesh, experiment.learner
        self._settings, self._seed, self._mesh = config.warm_start, config.seed.train, mesh
        with waiting("Reading the transcripts"):
            self._examples = examples = load_examples(experiment)
        print(*examples.describe(config.rollout.max_reply), sep="\n", flush=True)
        shards = shard_count(mesh, "rows")
        rows = math.ceil(self._settings.episodes / shards) * shards
        self._pack = Packer(examples.training + examples.held_out, rows)
        self._optimizer = supervised_optimizer(self._settings.steps, self._settings.learning_rate)
        scorer = dataclasses.replace(learner.scorer, temperature=1.0)
        imitator = Imitator(scorer, self._optimizer, learner.micro_batch, self._pack.usual_width)

        def begin(actor: Params) -> tuple[TrainState, Frozen]:
            trained, frozen = split_weights(config, actor)
            frozen.pop("reference", None)
            return self._optimizer.initial_state(trained, None, 0), frozen

        self._records: list[Record] = []
        if folder and saved_steps(place := folder.warm_start_checkpoints):
            like = jax.eval_shape(begin, scorer.engine.decoder.param_shapes())
            self._state, self._frozen = restore_newest(place, mesh, *like)
            if folder.warm_start_metrics.exists():
                records = (x for _, x in read_json_lines(folder.warm_start_metrics))
                self._records = [x for x in records if x["step"] <= int(self._state.step)]
            print(f"Resuming the warm start from its step {int(self._state.step)}.")
        else:
            self._state, self._frozen = init_sharded(mesh, begin, weights())
        options = scorer.engine.network.platform.compiler_options
        compiled = functools.partial(jax.jit, compiler_options=options)
        shardings = weight_shardings(mesh, self._state), replicated(mesh)
        self._step = compiled(
            self._on_mesh(imitator.step), out_shardings=shardings, donate_argnums=0
        )
        self._total = compiled(self._on_mesh(imitator.total_loss), out_shardings=replicated(mesh))

    def run(self) -> None:
        """Takes all the steps."""
        for _ in self._steps(Clock(0, 0)):
            pass

    def run_saving(self, folder: RunFolder, clock: Clock) -> str | None:
        """The same, with checkpoints by the clock. If it stops before the end, it says why."""
        place, stopped = folder.warm_start_checkpoints, None
        with contextlib.ExitStack() as stack:
            request = stack.enter_context(stop_requests())

            @functools.cache
            def checkpoints() -> Checkpoints:
                if not saved_steps(place):
                    save_frozen(place, self._frozen)
                return stack.enter_context(Checkpoints(place, lambda _: (), self._frozen, 1))

            for step in stack.enter_context(contextlib.closing(self._steps(clock))):
                stopped = clock.reason_to_stop(request)
                minutes = 1 if step == self._settings.steps else _SAVE_MINUTES
                saving = bool(stopped) or clock.save_is_due(minutes)
                if (saving or self._measures(step)) and distributed.is_leader():
                    write_lines(folder.warm_start_metrics, self._records)
                if saving:
                    folder.upload()
                    with clock.saving():
                        checkpoints().save(step, checkpoint_items(self._state))
                        checkpoints().wait()
                if stopped:
                    break
        return stopped

    def finish(self) -> tuple[Params, Record]:
        """The weights, with any adapters beside their base, and the metrics for step 0."""
        losses = [x["loss"] for x in self._records if "loss" in x]
        held_out = [x["held_out_loss"] for x in self._records if "held_out_loss" in x]
        found: Record = dict(self._examples.counts)
        if losses:
            found["loss"] = statistics.mean(losses[-math.ceil(len(losses) / _MEASUREMENTS) :])
        if held_out:
            found |= {"held_out_loss_before": held_out[0], "held_out_loss": held_out[-1]}
            lowest = f", {min(held_out):.4f} at its lowest" * (min(held_out) < held_out[-1])
            print(f"Held-out loss: {held_out[0]:.4f} before, {held_out[-1]:.4f} after{lowest}.")
        actor = actor_of(self._state, self._frozen)
        del self._state  # Adam's moments make way for those of RL
        return actor, {f"warm_start/{name}": x for name, x in found.items()}

    def _steps(self, clock: Clock) -> Generator[int, None, None]:
        first, last = int(self._state.step), self._settings.steps
        if not first:
            self._records = [{"step": 0, **self._held_out()}]
        quiet, shown = not distributed.is_leader(), dict[str, str]()
        rates = self._optimizer.learning_rates(np.arange(last))["actor"].tolist()  # type: ignore[arg-type]
        with tqdm(None, "warm start", last, initial=first, mininterval=1, disable=quiet) as bar:
            for step in range(first + 1, last + 1):
                batch = self._pack(self._batch(step - 1))
                with clock.timing("step"):
                    self._state, loss = self._step(self._state, self._frozen, batch)
                    record = {"step": step, "loss": float(loss), "learning_rate": rates[step - 1]}
                if not math.isfinite(record["loss"]):
                    raise InputError(
                        f"The warm start's loss is not finite at its step {step}. Lower "
                        "warm_start.learning_rate, in another --workdir."
                    )
                if self._measures(step):
                    with clock.timing("validation"):
                        record |= self._held_out()
                self._records.append(record)
                shown |= {name: f"{x:.3f}" for name, x in record.items() if name.endswith("loss")}
                bar.set_postfix(shown, refresh=False)
                bar.update()
                yield step

    def _measures(self, step: int) -> bool:
        last = self._settings.steps
        return step == last or step % math.ceil(last / _MEASUREMENTS) == 0

    def _batch(self, done: int) -> list[Example]:
        """Each pass over the examples has its own order, which the seed alone decides."""
        examples, size = self._examples.training, self._settings.episodes
        places = (divmod(at, len(examples)) for at in range(done * size, (done + 1) * size))
        return [examples[_order(self._seed, epoch, len(examples))[at]] for epoch, at in places]

    def _held_out(self) -> Record:
        examples, size = self._examples.held_out, self._pack.rows
        batches = (self._pack(examples[at : at + size]) for at in range(0, len(examples), size))
        total = sum(float(self._total(self._state, self._frozen, batch)) for batch in batches)
        return (
            {"held_out_loss": total / sum(int(x.taught.sum()) for x in examples)}
            if examples
            else {}
        )

    def _on_mesh(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        mesh = self._mesh.abstract_mesh

        def imitate(*inputs: PyTree) -> PyTree:
            with jax.sharding.use_abstract_mesh(mesh):
                return function(*inputs)

        return imitate


@functools.lru_cache(1)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
