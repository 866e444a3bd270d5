import jax


def keys(count, seed=0):
    return jax.random.split(jax.random.key(seed), count)


def strings(texts):
    rows = zip(*jax.device_get(texts), strict=True)
    return [bytes(data[:length]).decode() for data, length in rows]
