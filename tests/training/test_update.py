from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from ragen_jax.algos.filters import Selection
from ragen_jax.algos.losses import token_weights, total_loss
from ragen_jax.learner.batches import deal, estimate_advantages, score
from ragen_jax.learner.gradient_analysis import analyze_gradients
from ragen_jax.learner.state import TrainState
from ragen_jax.learner.update import accumulate_gradients
from ragen_jax.mesh import make_mesh
from ragen_jax.models import lora
from ragen_jax.sharding import weight_shardings
from ragen_jax.training.compiling import make_step
from tests.engine.networks import retuned
from tests.training.plain import PlainSequences, learning, with_algorithm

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
    return nudged(experiment.learner.optimizer.initial_state(actor, "head", 32).trainable, 1)


def gradients(learner, trainable, batch, frozen=None, mesh=(1, 1, 1)):
    mesh, goal = make_mesh(*mesh), learner.algorithm

    @jax.jit
    def run(trainable, frozen, batch):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            scored, chosen = score(learner, batch, {}), Selection(KEPT, np.ones(4))
            dealt, state = (
                deal(learner, batch.dialogue, scored, chosen),
                TrainState(0, trainable, {}, None),
            )
            targets = estimate_advantages(dealt, state, frozen or {}, {})
            weights = token_weights(targets.mask, goal.aggregation)
            inputs = trainable, frozen or {}, learner.sequences(batch.dialogue), targets, weights
            return accumulate_gradients(total_loss, learner, *inputs)[0]

    placed = jax.device_put(trainable, weight_shardings(mesh, trainable))
    return jax.device_get(run(placed, frozen, batch))


def plain_gradients(learner, trainable, batch, reference=None):
    """The loss as the papers write it, on whole sequences: no prefix, micro-batch or filter."""
    goal, episodes = learner.algorithm, np.flatnonzero(KEPT.repeat(4))
    plain = PlainSequences(batch, episodes, learner.budget.context.windowed)
    mask = batch.dialogue.replies.mask[episodes]
    row, counts = np.nonzero(mask)[0], np.bincount(plain.row)
    old = batch.turns.log_probs[episodes][mask]

    def hidden(params):
        return plain.hidden(learner.scorer, params)

    def policy(params):
        every = plain.distributions(learner.scorer, params)
        return plain.chosen(every), every

    def loss(trainable):
        log_probs, every = policy(trainable["actor"])
        total = goal.entropy_coef * (jnp.exp(every) * every).sum(-1)
        if goal.critic:
            head, trunk = trainable["critic"]["head"], trainable["critic"].get("trunk")
            values = hidden(trunk or trainable["actor"]) @ head["weights"] + head["offset"]
            errors = batch.returns[episodes][row] - values
            total += goal.value_coef * 0.5 * errors**2
            advantages = jax.lax.stop_gradient((errors - errors.mean()) / errors.std(ddof=1))
        else:
            groups = batch.returns.reshape(4, 4)
            scores = (groups - groups.mean(1)[:, None]) / groups.std(1, ddof=1)[:, None]
            advantages = scores.ravel()[episodes][row]
        ratio = jnp.exp(log_probs - old)
        surrogate = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.28) * advantages)
        total -= jnp.where(advantages < 0, jnp.maximum(surrogate, 3 * advantages), surrogate)
        if reference:
            gap = policy(reference)[0] - log_probs
            total += goal.kl_coef * (jnp.exp(gap) - 1 - gap)
        by_token = goal.aggregation == "token-mean"
        return total.mean() if by_token else (total / counts[plain.row]).sum() / len(counts)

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


def test_a_separate_critic_gives_the_plain_gradients(experiment, actor, trainable, batch):
    learner = experiment.learner
    learner = with_algorithm(learner, critic="separate")
    trunk = nudged(actor, 2)
    trainable = trainable | {"critic": trainable["critic"] | {"trunk": trunk}}
    ours, plain = (find(learner, trainable, batch) for find in (gradients, plain_gradients))
    for found in (ours, plain):
        assert not found["critic"]["trunk"].pop("unembedding").any()
    assert_same_gradients(ours, plain)


def test_lora_gradients_are_those_of_the_merged_weights(experiment, actor, trainable, batch):
    learner, base = experiment.learner, jax.tree.map(lambda x: x.astype(jnp.bfloat16), actor)
    engine = learner.scorer.engine
    halved = engine.decoder.clone(lora_scale=0.5)
    scorer = replace(
        learner.scorer, engine=replace(engine, network=replace(engine.network, decoder=halved))
    )
    learner = with_algorithm(replace(learner, scorer=scorer), critic="separate", kl_coef=0.5)
    blank = lora.initial_adapters(base, 4, ["query", "down"], jax.random.key(0))
    critic = trainable["critic"] | {"trunk": nudged(blank, 4)}
    adapters = {"actor": nudged(blank, 3), "critic": critic}

    def merged(adapter):
        whole = jax.tree.map(lambda x: x.astype(jnp.float32), base)
        for name, pair in adapter["layers"].items():
            whole["layers"][name]["kernel"] += 0.5 * pair["lora_a"] @ pair["lora_b"]
        return whole

    def both_merged(adapters):
        critic = adapters["critic"] | {"trunk": merged(adapters["critic"]["trunk"])}
        return {"actor": merged(adapters["actor"]), "critic": critic}

    whole, chain_rule = jax.vjp(both_merged, adapters)
    (plain,) = chain_rule(plain_gradients(learner, whole, batch, merged(blank)))
    assert_same_gradients(gradients(learner, adapters, batch, {"base": base}), plain)


def test_grpo_with_kl_gives_the_plain_gradients(experiment, actor, trainable, batch):
    learner = with_algorithm(
        experiment.learner,
        estimator="grpo",
        critic=None,
        kl_coef=0.5,
        aggregation="seq-mean-token-mean",
    )
    trainable = {"actor": trainable["actor"]}
    assert_same_gradients(
        gradients(learner, trainable, batch, {"reference": actor}),
        plain_gradients(learner, trainable, batch, actor),
    )


def test_a_window_gives_the_plain_gradients_and_counts_turns(experiment, trainable, windowed):
    budget, played = windowed
    learner = with_algorithm(experiment.learner, aggregation="seq-mean-token-mean")
    inputs = replace(learner, budget=budget), trainable
    batch = with_returns(played, np.random.default_rng(0).normal(size=16))
    assert_same_gradients(gradients(*inputs, batch), plain_gradients(*inputs, batch))


def test_gradient_analysis_sorts_groups_by_reward_spread(experiment, actor, trainable, played):
    learner = with_algorithm(experiment.learner, estimator="dr_grpo", critic=None)
    learner = replace(learner, group_size=2, group_specs=(0,) * 8)
    spreads = np.array([3, 0, 6, 0, 1, 5, 2, 4])
    batch = with_returns(played, np.outer(spreads, [0, 2**0.5]).ravel())
    moved = {"actor": trainable["actor"]}
    found = jax.jit(analyze_gradients, static_argnums=0)(
        learner, TrainState(0, moved, {}, None), {"reference": actor}, batch
    )
    stds = [found[f"bucket_{bucket}/reward_std"] for bucket in range(1, 7)]
    np.testing.assert_allclose(stds, [0, 1, 2, 3.5, 5, 6], 1e-5)
    assert found["bucket_1/task"] == 0 < min(found["bucket_1/entropy"], found["bucket_1/kl"])

    plain = PlainSequences(batch, [4, 5], windowed=False)  # the last bucket

    def entropy(params):
        every = plain.distributions(learner.scorer, params)
        return -(jnp.exp(every) * every).sum(-1).mean()

    expected = optax.tree.norm(jax.jit(jax.grad(entropy))(moved["actor"]))
    assert found["bucket_6/entropy"] == pytest.approx(float(expected), rel=1e-3)


@pytest.fixture(scope="module")
def state(experiment, actor):
    return experiment.learner.optimizer.initial_state(actor, "head", 32)


@pytest.fixture(scope="module")
def run(experiment):
    """One whole update that keeps half of the groups."""

    def run(state, played, **changes):
        half = replace(experiment.learner.filter, value=0.5)
        learner = replace(experiment.learner, filter=half, **{"minibatch": 8} | changes)
        return learning(learner, state, {}, played)

    return run


def test_dropped_groups_have_no_effect_and_cost_no_adam_step(run, state, played):
    spread = np.tile([0.0, 1.0, 2.0, 3.0], 4)
    first, metrics = run(state, with_returns(played, spread * np.repeat([1, 5, 2, 7], 4)))
    second, _ = run(state, with_returns(played, spread * np.repeat([-3, 5, 0, 7], 4)))
    chex.assert_trees_all_equal(first, second)
    assert metrics["kept_groups"] == 0.5 and metrics["log_prob_gap"] < 1e-5
    assert first.moments["actor"].count == 1
    assert (first.trainable["actor"]["embedding"] != state.trainable["actor"]["embedding"]).any()


def test_a_minibatch_larger_than_the_batch_is_one_whole_update(run, state, played):
    played = with_returns(played, np.arange(16.0) ** 2)
    (exact, _), (larger, metrics) = (run(state, played, minibatch=x) for x in (8, 20))
    assert metrics["updates"] == 1
    chex.assert_trees_all_close(larger.moments, exact.moments, atol=1e-6)


def test_tied_rewards_change_nothing(run, state, played):
    after, metrics = run(state, with_returns(played, 10.9))
    chex.assert_trees_all_equal(after, state)
    chex.assert_tree_all_finite(metrics)
    assert metrics["kept_groups"] == metrics["updates"] == 0


def test_a_non_finite_update_is_skipped_and_counted(run, state, batch):
    log_probs = np.full_like(batch.turns.log_probs, np.nan)
    after, metrics = run(state, batch._replace(turns=batch.turns._replace(log_probs=log_probs)))
    chex.assert_trees_all_equal(after, state)
    assert metrics["skipped"] == 1


def test_later_passes_are_clipped_against_the_policy_that_sampled(experiment, run, state, batch):
    hasty = replace(experiment.learner.optimizer, actor_rate=0.02)
    _, metrics = run(state, batch, epochs=4, optimizer=hasty)
    assert metrics["updates"] == 4 and metrics["clipped"] > 0.05


def test_a_failed_episode_changes_nothing_whatever_it_scored(run, state, batch):
    failed = np.arange(16) % 4 == 1
    first, second = (
        run(state, with_returns(batch, np.where(failed, x, batch.returns))._replace(failed=failed))
        for x in (0.0, 100.0 * np.arange(16))
    )
    chex.assert_trees_all_equal(first, second)
    assert first[1]["grad_norm"] > 0


def test_a_short_last_minibatch_weighs_by_its_size(experiment, state, batch):
    """With rates of 0 and no momentum, Adam's first moment is the last update's gradient."""
    still = {"actor_rate": 0.0, "critic_rate": 0.0, "beta1": 0.0, "max_grad_norm": 1e9}
    learner = with_algorithm(experiment.learner, estimator="dr_grpo", critic=None, entropy_coef=0)
    learner = replace(
        learner,
        filter=replace(experiment.learner.filter, value=0.75),
        optimizer=replace(experiment.learner.optimizer, **still),
        minibatch=8,
        run=2,
    )
    returns = np.tile([0.0, 1.0, 2.0, 5.0], 4) * KEPT.repeat(4)
    batch, actor = with_returns(batch, returns), state.trainable["actor"]
    state = learner.optimizer.initial_state(actor, None, 32)
    after, metrics = learning(learner, state, {}, batch)

    last = [10, 11, 14, 15]  # the three kept groups give two each, and then two more
    plain = PlainSequences(batch, last, windowed=False)

    def loss(params):
        log_probs = plain.chosen(plain.distributions(learner.scorer, params))
        return -((returns[last] - 2)[plain.row] * log_probs).mean() * 4 / 8

    assert metrics["updates"] == 2
    assert_same_gradients(after.moments["actor"].mu, jax.jit(jax.grad(loss))(actor))


def test_the_optimizer_is_optaxs_adamw_with_a_clip(experiment):
    settings = {
        "schedule": "constant",
        "critic_beta1": 0.5,
        "critic_beta2": 0.6,
        "weight_decay": 0.3,
    }
    ours = replace(experiment.learner.optimizer, **settings)
    state = ours.initial_state({"x": jnp.ones(5)}, "head", 3)
    sizes = {"actor": (ours.actor_rate, 0.9, 0.999), "critic": (ours.critic_rate, 0.5, 0.6)}
    adams = {name: optax.adamw(*x, ours.epsilon, weight_decay=0.3) for name, x in sizes.items()}
    clipped = {name: optax.chain(optax.clip_by_global_norm(1), x) for name, x in adams.items()}
    theirs = optax.partition(clipped, {name: name for name in sizes})
    weights, moments = state.trainable, theirs.init(state.trainable)
    for seed, size in enumerate([0.1, 3, -1]):
        gradients = nudged(optax.tree.full_like(weights, size), seed)
        changes, moments = theirs.update(gradients, moments, weights)
        weights, (state, _) = optax.apply_updates(weights, changes), ours.apply(state, gradients)
    chex.assert_trees_all_close(state.trainable, weights, atol=1e-7)


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 0.8, 0.2, 0.2]),
        ("cosine", [0.5, 1, 0.6 + 0.4 * 0.5**0.5, 0.2, 0.2]),
    ],
)
def test_schedules_by_hand(experiment, schedule, shares):
    settings = {"schedule": schedule, "warmup_steps": 1, "decay_steps": 4, "final_share": 0.2}
    optimizer = replace(experiment.learner.optimizer, **settings)
    np.testing.assert_allclose(
        optimizer.learning_rate_share(np.array([0, 1, 2, 5, 50])), shares, 1e-6
    )


def sharded_step(experiment, actor, mesh):
    state = experiment.learner.optimizer.initial_state(actor, "head", 32)
    state = jax.device_put(jax.device_get(state), weight_shardings(mesh, state))
    engine, learner = retuned(experiment.rollout.engine, "accelerator"), experiment.learner
    learner = replace(learner, scorer=replace(learner.scorer, engine=engine))
    rollout = replace(experiment.rollout, engine=engine)
    step = make_step(replace(experiment.step, rollout=rollout, learner=learner), mesh, state)
    return step, (state, {}, experiment.codec, jax.random.key(0))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_lowers_for_accelerators(experiment, actor, platform):
    step, arguments = sharded_step(experiment, actor, make_mesh(1, 2, 2))
    exported = jax.export.export(step, platforms=[platform])(*arguments)
    assert (exported.platforms, exported.nr_devices) == ((platform,), 4)
    assert "callback" not in exported.mlir_module()


def test_a_sharded_step_keeps_weights_and_moments_split(experiment, actor):
    step, arguments = sharded_step(experiment, actor, make_mesh(1, 2, 2))
    state, report = step(*arguments)
    chex.assert_tree_all_finite(report)
    metrics = report["train"]
    assert state.step == 1 and metrics["grad_norm"] > 0 and metrics["log_prob_gap"] < 1e-5
    for tree in (state.trainable["actor"], state.moments["actor"].nu):
        for name in ("query", "out", "gate", "down"):
            kernel = tree["layers"][name]["kernel"]
            assert kernel.addressable_shards[0].data.size == kernel.size // 4
