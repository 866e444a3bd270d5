"""What `eval` prints."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from ragen_jax.envs.episode import is_for_validation
from ragen_jax.evaluation import metrics
from ragen_jax.evaluation.eval_sets import Result
from ragen_jax.names import SCORE

LOSSES = {
    "env_failed": "the episodes are left out, since the environment failed.",
    "request_failed": "the episodes are left out, since a request for a reply failed.",
    "too_long": "the episodes are left out, since their task does not fit in rollout.max_context.",
    "truncated": "the episodes filled rollout.max_context, and ended there.",
    "disturbed": "the episodes lost a later trial or a reflection to a failed request or game.",
    "no_room_to_reflect": "the episodes lack a reflection, since its prompt filled the context.",
    "cut_observations": "the episodes had an observation cut at max_observation.",
    "cut_replies": "the replies were cut, at their limit of tokens or at the end of the context.",
}


def metric_lines(results: Sequence[Result], by_tag: Mapping[str, float]) -> Iterator[str]:
    """In upstream RAGEN's layout."""
    episodes = [episode for result in results for episode in result.episodes if episode.counted]
    yield f"rollout rewards: {metrics.mean_of(episodes, 'total_reward'):.4f}"
    yield "metrics:"
    yield from (f"{name}: {value:.4f}" for name, value in by_tag.items())
    yield f"episodic_return: {metrics.mean_of(episodes, 'episodic_return'):.4f}"


def comparison_lines(result: Result) -> Iterator[str]:
    """What a success rate is to be judged by."""
    evaluator, found = result.eval_set, result.metrics
    size, distinct = evaluator.envs.group_size, int(found["distinct_levels"])
    repeats = f" ({distinct} distinct)" * (distinct < evaluator.groups)
    yield f"{evaluator.tag}, {evaluator.groups} levels{repeats} x {size} episode(s):"
    yield from (f"  {found[name]:.1%} of {x}" for name, x in LOSSES.items() if found.get(name))
    if "success" not in found:
        why = "no episode counts" if not distinct else "the environment gives no verdict"
        yield f"  There is no success rate: {why}."
        return
    success = np.array(
        [episode.metrics["success"] for episode in result.episodes if episode.judged]
    )
    low, high = metrics.success_interval(*metrics.success_by_start(result.episodes))
    yield f"  agent          {success.mean():6.1%}   95% interval {low:.1%} to {high:.1%}"
    if "reflexion@1" in found:
        yield "  success by trial  with reflections  plain retries"
        for k in itertools.takewhile(lambda k: f"reflexion@{k}" in found, itertools.count(1)):
            yield f"  {k:>16}  {found[f'reflexion@{k}']:>16.1%}  {found[f'retries@{k}']:>13.1%}"
    if (random := evaluator.random_success()) is not None:
        yield f"  random policy  {random:6.1%}"
    if SCORE in found and (score := evaluator.random_score()) is not None:
        yield f"  mean score     {found[SCORE]:.1f}, and the random policy's {score:.1f}"
    if (solver := evaluator.solver_success()) is None:
        yield "  solver         none for these levels"
    else:
        yield f"  solver         {solver:6.1%}"
    if solver is not None and not evaluator.spec.on_host:  # whose solutions need not be shortest
        yield "  shortest solution  episodes  success"
        lengths = evaluator.solution_lengths()[[x.judged for x in result.episodes]]
        for length in np.unique(lengths[lengths >= 0]):
            own = success[lengths == length]
            yield f"  {length:>17}  {len(own):>8}  {own.mean():>7.1%}"
    if (share := _share_in_training_split(result)) is not None:
        yield f"  {share:.1%} of these levels fall in the training split of generated levels."


def _share_in_training_split(result: Result) -> float | None:
    """None unless the levels are from a file, and of the shape that the generator makes."""
    if (levels := result.eval_set.spec.levels) is None:
        return None
    env = result.eval_set.spec.device_env
    generated = jax.eval_shape(env.reset, jax.random.key(0))
    if jax.tree.map(np.shape, generated) != jax.tree.map(lambda x: x.shape[1:], levels.states):
        return None
    return 1 - float(jax.vmap(lambda state: is_for_validation(env, state))(levels.states).mean())


def collapse_lines(found: Mapping[str, float | str]) -> Iterator[str]:
    """The collapse measures, one a line."""
    for name, value in found.items():
        yield f"{name}: {value if isinstance(value, str) else f'{value:.4f}'}"
