import functools
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ragen_jax.models.heads import language_logits
from ragen_jax.sharding import make_mesh, weight_shardings
from ragen_jax.text.span import stack_rows
from ragen_jax.training.step import make_step
from ragen_jax.training.update import minibatch_gradients, prepare_batch, update
from tests.training.test_rollout import whole_ids

KEPT = np.array([True, False, True, True])


def with_returns(played, returns):
    rewards = np.zeros_like(played.turns.rewards)
    rewards[:, 0] = returns
    return played._replace(turns=played.turns._replace(rewards=rewards, penalties=0 * rewards))


def nudged(tree, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: np.float32(x + rng.normal(0, 0.02, x.shape)), tree)


@pytest.fixture(scope="module")
def batch(played):
    return with_returns(played, np.random.default_rng(0).normal(size=len(played.success)))


@pytest.fixture(scope="module")
def trainable(experiment, actor):
    """Away from the weights that sampled, so that clipping matters."""
    return nudged(experiment.learner.optimizer.initial_state(actor, "head").trainable, 1)


def gradients(learner, trainable, batch, frozen=None, mesh=(1, 1, 1)):
    mesh = make_mesh(*mesh)

    @jax.jit
    def run(trainable, frozen, batch):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            prepared = prepare_batch(learner, trainable, frozen, batch, KEPT)
            return minibatch_gradients(learner, trainable, prepared, 0)[0]

    placed = jax.device_put(trainable, weight_shardings(mesh, trainable))
    return jax.device_get(run(placed, frozen, batch))


def plain_gradients(learner, trainable, batch, reference=None):
    """The loss as the papers write it, on whole sequences: no prefix, micro-batch or filter."""
    goal, episodes = learner.objective, np.flatnonzero(KEPT.repeat(4))
    ids, sampled = zip(*(whole_ids(batch, episode) for episode in episodes), strict=True)
    counts, tokens = np.array(list(map(len, sampled))), stack_rows(ids)
    row, column = np.arange(len(ids)).repeat(counts), np.concatenate(sampled)
    old = batch.turns.log_probs[episodes][batch.dialogue.replies.mask[episodes]]

    def hidden(params):
        return learner.scorer.decoder.run(params, tokens)[0][row, column - 1]

    def policy(params):
        every = jax.nn.log_softmax(language_logits(params, hidden(params)) / 0.8)
        return every[np.arange(len(row)), tokens.data[row, column]], every

    def loss(trainable):
        log_probs, every = policy(trainable["actor"])
        total = goal.entropy_coef * (jnp.exp(every) * every).sum(-1)
        if goal.critic:
            head, trunk = trainable["critic"]["head"], trainable["critic"].get("trunk")
            values = hidden(trunk or trainable["actor"]) @ head["weights"] + head["offset"]
            errors = batch.returns[episodes][row] - values
            total += goal.value_coef * 0.5 * errors**2
            gains = jax.lax.stop_gradient((errors - errors.mean()) / errors.std(ddof=1))
        else:
            groups = batch.returns.reshape(4, 4)
            scores = (groups - groups.mean(1)[:, None]) / groups.std(1, ddof=1)[:, None]
            gains = scores.ravel()[episodes][row]
        ratio = jnp.exp(log_probs - old)
        surrogate = jnp.minimum(ratio * gains, jnp.clip(ratio, 0.8, 1.28) * gains)
        total -= jnp.where(gains < 0, jnp.maximum(surrogate, 3 * gains), surrogate)
        if reference:
            gap = policy(reference)[0] - log_probs
            total += goal.kl_coef * (jnp.exp(gap) - 1 - gap)
        by_token = goal.aggregation == "token-mean"
        return total.mean() if by_token else (total / counts[row]).sum() / len(counts)

    return jax.jit(jax.grad(loss))(trainable)


def assert_same_gradients(actual, expected):
    def compare(ours, theirs):
        assert np.abs(theirs).max() > 0
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())

    jax.tree.map(compare, actual, expected)


@pytest.fixture(scope="module")
def expected(experiment, trainable, batch):
    return plain_gradients(experiment.learner, trainable, batch)


@pytest.mark.parametrize("mesh", [(1, 1, 1), (4, 1, 1), (1, 4, 1), (1, 2, 2)])
def test_every_mesh_gives_the_plain_ppo_gradients(experiment, trainable, batch, expected, mesh):
    assert_same_gradients(gradients(experiment.learner, trainable, batch, mesh=mesh), expected)


def test_micro_batches_and_remat_change_nothing(experiment, trainable, batch, expected):
    scorer = experiment.learner.scorer
    scorer = replace(scorer, decoder=scorer.decoder.clone(remat=True))
    learner = replace(experiment.learner, micro_batch=2, scorer=scorer)
    assert_same_gradients(gradients(learner, trainable, batch), expected)


def test_a_separate_critic_gives_the_plain_gradients(experiment, actor, trainable, batch):
    learner = experiment.learner
    learner = replace(learner, objective=replace(learner.objective, critic="separate"))
    trunk = nudged(actor, 2)
    trainable = trainable | {"critic": trainable["critic"] | {"trunk": trunk}}
    ours, plain = (find(learner, trainable, batch) for find in (gradients, plain_gradients))
    for found in (ours, plain):
        assert not found["critic"]["trunk"].pop("unembedding").any()
    assert_same_gradients(ours, plain)


def test_grpo_with_kl_gives_the_plain_gradients(experiment, actor, trainable, batch):
    goal = replace(
        experiment.learner.objective, critic=None, kl_coef=0.5, aggregation="seq-mean-token-mean"
    )
    learner, trainable = replace(experiment.learner, objective=goal), {"actor": trainable["actor"]}
    assert_same_gradients(
        gradients(learner, trainable, batch, {"reference": actor}),
        plain_gradients(learner, trainable, batch, actor),
    )


class TestWholeUpdate:
    @pytest.fixture(scope="class")
    def state(self, experiment, actor):
        return jax.device_get(experiment.learner.optimizer.initial_state(actor, "head"))

    @pytest.fixture(scope="class")
    def run(self, experiment, state):
        learner = replace(experiment.learner, keep_share=0.5, keep_tied=False, minibatch=8)
        return functools.partial(jax.jit(update, static_argnums=0), learner, state, {})

    def test_dropped_groups_have_no_effect_and_cost_no_adam_step(self, run, state, played):
        spread = np.tile([0.0, 1.0, 2.0, 3.0], 4)
        first, metrics = run(with_returns(played, spread * np.repeat([1, 5, 2, 7], 4)))
        second, _ = run(with_returns(played, spread * np.repeat([-3, 5, 0, 7], 4)))
        chex.assert_trees_all_equal(first, second)
        assert metrics["kept_groups"] == 0.5 and metrics["log_prob_gap"] < 1e-5
        assert first.moments["actor"][1][0].count == 1
        assert (
            first.trainable["actor"]["embedding"] != state.trainable["actor"]["embedding"]
        ).any()

    def test_with_nothing_kept_nothing_changes(self, run, state, played):
        after, metrics = run(with_returns(played, 10.9))
        chex.assert_trees_all_equal(after, state)
        chex.assert_tree_all_finite(metrics)

    def test_a_non_finite_update_is_skipped_and_counted(self, run, state, batch):
        log_probs = np.full_like(batch.turns.log_probs, np.nan)
        after, metrics = run(batch._replace(turns=batch.turns._replace(log_probs=log_probs)))
        chex.assert_trees_all_equal(after, state)
        assert metrics["skipped"] == 1


def sharded_step(experiment, actor, mesh):
    state = experiment.learner.optimizer.initial_state(actor, "head")
    state = jax.device_put(state, weight_shardings(mesh, state))
    step = make_step(experiment.rollout, experiment.learner, mesh, state)
    return step, (state, {}, experiment.codec, jax.random.key(0))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_lowers_for_accelerators(experiment, actor, platform):
    step, arguments = sharded_step(experiment, actor, make_mesh(1, 2, 2))
    exported = jax.export.export(step, platforms=[platform])(*arguments)
    assert (exported.platforms, exported.nr_devices) == ((platform,), 4)
    assert "callback" not in exported.mlir_module()


def test_a_sharded_step_keeps_weights_and_moments_split(experiment, actor):
    step, arguments = sharded_step(experiment, actor, make_mesh(1, 2, 2))
    state, metrics = step(*arguments)
    assert state.step == 1 and metrics["grad_norm"] > 0 and metrics["log_prob_gap"] < 1e-5
    for tree in (state.trainable["actor"], state.moments["actor"][1][0].nu):
        for name in ("query", "out", "gate", "down"):
            kernel = tree["layers"][name]["kernel"]
            assert kernel.addressable_shards[0].data.size == kernel.size // 4
