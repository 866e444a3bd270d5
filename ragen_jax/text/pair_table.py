"""A cuckoo hash table keyed by pairs of integers: built on the host, read in two probes."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

MISSING = np.iinfo(np.int32).max
MAX_EVICTION_ROUNDS = 300


def build_pair_table(entries: dict[tuple[int, int], int]) -> Int[Array, "slot 3"]:
    """Rows of (left key, right key, value). Keys stay apart, so none needs more than 32 bits."""
    rows = np.array([(*key, value) for key, value in entries.items()], np.int32).reshape(-1, 3)
    size = 2 ** (5 * len(rows) // 2).bit_length()
    while (owners := _place(np.stack(_slots(rows[:, 0], rows[:, 1], size)), size)) is None:
        size *= 2
    table = np.full((size, 3), MISSING, np.int32)
    table[owners >= 0] = rows[owners[owners >= 0]]
    return jnp.asarray(table)


def look_up(table: Int[Array, "slot 3"], left: Array, right: Array) -> Array:
    """The value of each pair, or `MISSING`."""
    value = jnp.full(left.shape, MISSING)
    for slot in _slots(left, right, len(table)):
        row = table.at[slot].get(mode="promise_in_bounds")
        value = jnp.where((row[..., 0] == left) & (row[..., 1] == right), row[..., 2], value)
    return value


def _slots(left: Any, right: Any, size: int) -> list[Any]:
    """The two slots that a key may take, for NumPy and JAX arrays alike."""
    left, right = left.astype(np.uint32), right.astype(np.uint32)
    slots = []
    for multiplier in (np.uint32(0x9E3779B1), np.uint32(0x85EBCA77)):
        mixed = left * multiplier + right
        mixed = (mixed ^ (mixed >> 15)) * np.uint32(0xC2B2AE3D)
        slots.append(((mixed ^ (mixed >> 16)) & np.uint32(size - 1)).astype(np.int32))
    return slots


def _place(slots: np.ndarray, size: int) -> np.ndarray | None:
    """Which entry owns each slot, or None if they keep evicting one another."""
    owners = np.full(size, -1)
    homeless = np.arange(slots.shape[1])
    choice = np.zeros_like(homeless)
    for _ in range(MAX_EVICTION_ROUNDS):
        if homeless.size == 0:
            return owners
        wanted = slots[choice[homeless], homeless]
        evicted = owners[wanted]
        owners[wanted] = homeless
        homeless = np.union1d(homeless[owners[wanted] != homeless], evicted[evicted >= 0])
        choice[homeless] ^= 1
    return None
