"""Opens a run folder for evaluation. Nothing outside the folder is needed."""

from collections.abc import Mapping

import jax

from ragen_jax.config.build import build_decoder, split_weights
from ragen_jax.config.defaults import default_config
from ragen_jax.config.loading import apply
from ragen_jax.config.validation import validate
from ragen_jax.errors import InputError
from ragen_jax.evaluation.evaluator import Evaluator, build_evaluators
from ragen_jax.models import lora
from ragen_jax.models.decoder import Params
from ragen_jax.runs.checkpoints import Checkpoints, latest_step
from ragen_jax.runs.folder import RunFolder
from ragen_jax.sharding import make_mesh

_ADJUSTABLE = ("eval.", "envs.", "rollout.", "mesh.", "seed.val", "model.dtype", "model.attention")


def open_run(
    folder: RunFolder, overrides: Mapping[str, str]
) -> tuple[int, Params, list[Evaluator]]:
    """The latest step, its actor, and an evaluator for each of `eval.tags`."""
    config = apply(default_config(), folder.read_settings())
    config.mesh = default_config().mesh  # the run's own mesh was for the machine it trained on
    validate(apply(config, overrides))
    for name in overrides:
        if not name.startswith(_ADJUSTABLE):
            choices = ", ".join(key + "*" * key.endswith(".") for key in _ADJUSTABLE)
            raise InputError(f"Setting {name} has no effect on evaluation, which takes {choices}.")
    step = latest_step(folder.checkpoints)
    if step is None:
        raise InputError(f"{folder.checkpoints} holds no checkpoint yet. Train the run first.")

    mesh = make_mesh(**config.mesh)
    architecture, tokenizer = folder.read_model()
    decoder = build_decoder(config, architecture, mesh)
    trained, frozen = jax.eval_shape(lambda x: split_weights(config, x), decoder.param_shapes())
    with Checkpoints(folder.checkpoints, mesh, read_only=True) as checkpoints:
        trained = checkpoints.restore(step, {"actor": trained})["actor"]
        actor = lora.attach(checkpoints.restore_frozen(frozen).get("base"), trained)
    return step, actor, build_evaluators(config, decoder, tokenizer, mesh)
