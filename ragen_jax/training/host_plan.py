"""The memory of a step on host environments, whose programs are compiled from shapes alone."""

import math
from collections.abc import Iterator
from dataclasses import replace

import jax
from jax.sharding import Mesh

from ragen_jax.engine.targets import Target
from ragen_jax.envs.vector import Reply, VectorEnv
from ragen_jax.learner.state import Frozen, TrainState, actor_of
from ragen_jax.rollout import policy
from ragen_jax.sharding import PyTree, by_rows
from ragen_jax.text.format import as_text
from ragen_jax.text.span import Tokens
from ragen_jax.training.compiling import input_shapes, make_learn
from ragen_jax.training.experiment import Experiment
from ragen_jax.training.memory import compiled_bytes


def plan_host_step(
    experiment: Experiment, state: TrainState, frozen: Frozen, target: Target
) -> Iterator[tuple[str, int]]:
    """Each large program, and the bytes on a device while it runs."""
    mesh, envs = experiment.mesh, experiment.rollout.envs
    messages, keys, result, outcomes = _shapes(mesh, _one_turn(envs), envs.rows)
    ids = Tokens(messages.data.update(dtype="int32"), messages.length)
    codec, seed = input_shapes(experiment.codec, mesh)

    def run(stage: jax.stages.Wrapped, *inputs: PyTree, kept: PyTree = ()) -> tuple[PyTree, int]:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            compiled = stage.trace(*inputs).lower().compile(target.compiler_options)
        use = compiled.memory_analysis()
        # A program's arguments are only those that it reads.
        unread = _bytes((state, frozen, inputs, kept)) - use.argument_size_in_bytes  # type: ignore[union-attr]
        return compiled.out_info, (compiled_bytes(compiled) or 0) + unread

    agent = experiment.method.agent(experiment.rollout, actor_of(state, frozen), codec)
    agent = replace(agent, weights=run(policy.prepare_stage, agent)[0])
    playing, size = run(policy.open_stage, agent, messages, _shapes(mesh, ids, envs.groups), keys)
    yield "the start of the episodes", size
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        turn = policy.generate_stage.eval_shape(agent, playing, playing.too_long, keys)
        record = policy.observe_stage.eval_shape(agent, *turn, result, messages, ids)[1]
    records = _shapes(mesh, record, envs.rows, envs.config.max_turns)
    yield (
        "a turn",
        run(policy.generate_stage, agent, playing, playing.too_long, keys, kept=records)[1],
    )
    trajectories, size = run(policy.close_stage, agent, playing, records, outcomes, ids, keys)
    yield "their end", size
    learn = make_learn(experiment.step, mesh, state)
    yield "the update", run(learn, state, frozen, trajectories, seed)[1]


def _one_turn(envs: VectorEnv) -> PyTree:
    """What the host gives the programs, for one episode of each tag that gets no reply."""
    one = replace(envs, specs=tuple(replace(x, groups=1) for x in envs.specs), group_size=1)
    episodes, keys = one.reset(jax.random.key(0))
    with one.closing(episodes):
        _, result = one.step(episodes, Reply(as_text([""] * one.rows), episodes.done & False), keys)
        return one.observe(episodes), keys, result, one.outcomes(episodes)._replace(info=None)


def _shapes(mesh: Mesh, tree: PyTree, *leading: int) -> PyTree:
    """With these axes in place of each array's rows."""

    def shape_of(x: jax.Array) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
        shape = *leading, *x.shape[1:]
        return jax.ShapeDtypeStruct(shape, dtype, sharding=by_rows(mesh, shape))

    return jax.tree.map(shape_of, tree)


def _bytes(tree: PyTree) -> int:
    """On one device. An array that the tree has twice is there once."""
    leaves = {id(x): x for x in jax.tree.leaves(tree)}.values()
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
