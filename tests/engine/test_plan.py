"""The step, compiled for GPUs that are not here. `make test-plan` installs the compiler."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from ragen_jax.cli.main import main
from ragen_jax.config.loading import apply, load_python_config
from ragen_jax.engine.launches import Program
from ragen_jax.engine.targets import CARDS, open_target
from ragen_jax.learner.state import actor_of
from ragen_jax.mesh import make_mesh
from ragen_jax.models.shapes import SHAPES
from ragen_jax.rollout.policy import roll_out
from ragen_jax.sharding import replicated
from ragen_jax.training import dry_run
from ragen_jax.training.experiment import build_experiment
from ragen_jax.training.start import state_shapes

pytestmark = pytest.mark.plan

LAYERS = 5  # enough for the token loop to be compiled at every length
SHAPE = replace(SHAPES["Qwen/Qwen2.5-0.5B-Instruct"], layers=LAYERS)
# Gemma's layers, with a window that is shorter than the cache, and one of SmolLM3's with no RoPE.
MIXED = replace(
    SHAPE,
    heads=4,
    kv_heads=1,
    head_dim=256,
    qkv_bias=False,
    qk_norm=True,
    activation="gelu_tanh",
    sandwich_norms=True,
    norm_offset=1.0,
    scaled_embedding=True,
    window=512,
    sliding_layers=(0, 1, 2),
    sliding_rope_theta=1e4,
    unrotated_layers=(4,),
)


@pytest.mark.parametrize(("shape", "a_layer"), [(SHAPE, 18), (MIXED, 22)], ids=["qwen2", "mixed"])
def test_a_token_has_no_wait_and_no_copy_of_the_cache(
    shape, a_layer, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(dry_run, "_without_weights", lambda _: (shape, None))
    settings = {
        "builtin.vocab_size": 300,
        "algorithm.critic": "head",
        "diagnostics.collapse_every": 0,
    }
    flags = [f"--config.{name}={value}" for name, value in settings.items()]
    flags += ["--dry_run", "--target=h100", "--devices=2", f"--hlo={tmp_path / 'step.hlo'}"]
    assert main(["train", "--config=sokoban:qwen2.5-0.5b", *flags]) == 0
    printed, hlo = capsys.readouterr().out, (tmp_path / "step.hlo").read_text()
    assert "2 x NVIDIA H100" in printed and "It fits in the 75%" in printed

    token = Program(hlo).token()
    assert f"A token launches {token.launches} kernels" in printed
    assert token.waits == 0 and token.launches <= a_layer * LAYERS + 30
    assert token.copied_bytes < 2e6  # one layer's keys take 13 MB at the shortest length
    assert max(map(int, re.findall(r'"known_trip_count":\{"n":"(\d+)"', hlo))) <= 256
    collectives = re.findall(r' (?:all-\S+|reduce-scatter)\(.*op_name="(.*?)"', hlo)
    assert any("output_head" in scope for scope in collectives)
    assert not [scope for scope in collectives if re.search(r"output_head\)*/while/body", scope)]


@pytest.mark.parametrize("card", CARDS)
def test_waits_and_copies_are_seen_on_every_card(card):
    def token(x):
        x = jax.lax.while_loop(lambda x: x[0, 0] < 9, jnp.sin, x)
        x = jax.lax.fori_loop(
            0, 7, lambda _, x: jax.lax.cond(x[0, 0] > 0, lambda x: x @ x, jnp.exp, x), x
        )
        return jax.lax.optimization_barrier(x.T)

    @jax.jit
    @jax.named_scope("sample")
    def sample(x):
        return jax.lax.while_loop(lambda x: x[1, 1] < 9, token, x)

    target = open_target(card, 1)
    sharding = replicated(make_mesh(devices=target.devices))
    lowered = sample.lower(jax.ShapeDtypeStruct((1000, 1000), jnp.float32, sharding=sharding))
    program = Program(lowered.compile(target.compiler_options).as_text())
    assert program.token().waits == 1 + 7 and program.token().copied_bytes >= 4e6
    assert program.by_stage()["sample"].waits == 1 + 1 + 7


def test_adapters_make_a_token_copy_no_weights():
    settings = {"builtin.vocab_size": 300, "eval.tags": "Bandit"}
    config, target = (
        apply(load_python_config("sokoban:qwen2.5-0.5b-lora")[0], settings),
        open_target("t4", 1),
    )
    experiment = build_experiment(config, (replace(SHAPE, layers=2), None), target)
    actor = actor_of(*state_shapes(experiment))
    agent = experiment.method.agent(experiment.rollout, actor, experiment.codec)
    inputs = agent, jax.random.key(0)
    inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated(experiment.mesh)),
        inputs,
    )
    lowered = jax.jit(roll_out).lower(*inputs)
    token = Program(lowered.compile(target.compiler_options).as_text()).token()
    assert token.waits == 0 and token.copied_bytes < 10e6  # one layer's weights take 60 MB


def test_a_step_on_host_environments_is_planned_program_by_program(capsys):
    flags = ["--config.rollout.context_mode=single_turn", "--config.strata.enabled=true"]
    flags += ["--config.rollout.max_context=32000", "--dry_run", "--target=h100", "--devices=2"]
    assert main(["train", "--config=lockers", *flags]) == 0
    reckoned, compiled = capsys.readouterr().out.split("Compiling the step's programs")
    sizes = dict(re.findall(r"(?m)^  (\w.*?) +([\d.]+) GB$", compiled))
    assert list(sizes) == ["the start of the episodes", "a turn", "their end", "the update"]
    cache = float(re.search(r"KV cache +([\d.]+) GB", reckoned)[1])
    assert 0 < cache <= float(sizes["a turn"]) and "It fits in the 75%" in compiled
