from functools import partial

import jax

# These tests compile much and compute little, so they ask XLA for no optimisation.
quick_jit = partial(
    jax.jit,
    compiler_options={"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 0},
)


def keys(count, seed=0):
    return jax.random.split(jax.random.key(seed), count)


def strings(texts):
    rows = zip(*jax.device_get(texts), strict=True)
    return [bytes(data[:length]).decode() for data, length in rows]
