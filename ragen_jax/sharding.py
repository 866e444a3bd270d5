"""The one table that says which array axis goes on which mesh axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

PyTree: TypeAlias = Any

RULES: dict[str, tuple[str, ...]] = {
    "rows": ("data", "fsdp"),
    "width": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}

# The trailing axes of each weight, by the end of its path. Other weights are replicated.
WEIGHT_AXES: dict[str, tuple[str | None, ...]] = {
    "embedding": ("vocab", "width"),
    "unembedding": ("vocab", "width"),
    "query/kernel": ("width", "heads"),
    "key/kernel": ("width", "heads"),
    "value/kernel": ("width", "heads"),
    "qkv/kernel": ("width", "heads"),
    "qkv/bias": ("heads",),
    "query/bias": ("heads",),
    "key/bias": ("heads",),
    "value/bias": ("heads",),
    "out/kernel": ("heads", "width"),
    "gate/kernel": ("width", "mlp"),
    "up/kernel": ("width", "mlp"),
    "gate_up/kernel": ("width", "mlp"),
    "down/kernel": ("mlp", "width"),
    "lora_a": ("width", None),
    "lora_b": (None, "width"),
}


def shard_count(mesh: Mesh | AbstractMesh, axis: str) -> int:
    """How many ways the logical `axis` is split."""
    return math.prod(mesh.shape.get(name, 1) for name in RULES[axis])


def _partition(
    mesh: Mesh | AbstractMesh, shape: tuple[int, ...], axes: tuple[str | None, ...]
) -> PartitionSpec:
    # An axis that the mesh does not divide (one system prompt, an odd vocabulary) stays whole.
    return PartitionSpec(
        *(
            RULES[axis] if axis and size % shard_count(mesh, axis) == 0 else None
            for size, axis in zip(shape, axes, strict=False)
        )
    )


def constrain(tree: PyTree, *axes: str | None) -> PyTree:
    """Pins the leading axes of every array to the current mesh, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return tree
    return jax.tree.map(
        lambda x: jax.lax.with_sharding_constraint(x, _partition(mesh, x.shape, axes)), tree
    )


def on_each_device(function: Callable[..., Array], inputs: Sequence[Array], *axes: str) -> Array:
    """Runs a kernel that XLA cannot split on each device's part. Its result is like input 0."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return function(*inputs)
    specs = tuple(_partition(mesh, x.shape, axes) for x in inputs)
    return jax.shard_map(function, in_specs=specs, out_specs=specs[0], check_vma=False)(*inputs)


def row_shards() -> int:
    """How many ways the current mesh splits rows."""
    return shard_count(jax.sharding.get_abstract_mesh(), "rows")


def by_shard(x: Array) -> Array:
    """`[rows, ...]` as `[shard, row, ...]`."""
    return x.reshape(1 if len(x) % row_shards() else row_shards(), -1, *x.shape[1:])


def _weight_partition(
    mesh: Mesh | AbstractMesh, path: Any, weight: Any, gathered: bool = False
) -> PartitionSpec:
    name = jax.tree_util.keystr(path, simple=True, separator="/")
    axes = next((axes for end, axes in WEIGHT_AXES.items() if f"/{name}".endswith(f"/{end}")), ())
    axes = tuple(None if gathered and axis == "width" else axis for axis in axes)
    return _partition(mesh, weight.shape, (None,) * (weight.ndim - len(axes)) + axes)


def weight_shardings(mesh: Mesh, tree: PyTree) -> PyTree:
    """Shardings for any tree that holds weights; optimizer moments follow their weights."""
    return jax.tree.map_with_path(
        lambda path, weight: NamedSharding(mesh, _weight_partition(mesh, path, weight)), tree
    )


def constrain_weights(tree: PyTree, *, gathered: bool = False) -> PyTree:
    """Pins weights to the current mesh. `gathered` undoes their split over `fsdp`."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return tree
    specs = jax.tree.map_with_path(lambda path, x: _weight_partition(mesh, path, x, gathered), tree)
    return jax.lax.with_sharding_constraint(tree, specs)


def placed_like(mesh: Mesh, tree: PyTree) -> PyTree:
    """The shapes, types and shardings of a tree of weights, without the weights."""
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        tree,
        weight_shardings(mesh, tree),
    )


def init_sharded(mesh: Mesh, create: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Runs `create` so that the weights it makes are born on their shards."""
    shardings = weight_shardings(mesh, jax.eval_shape(create, *arguments))
    return jax.jit(create, out_shardings=shardings)(*arguments)


def fetched(tree: PyTree) -> PyTree:
    """As NumPy arrays, whole on every process. All must call it."""
    return jax.device_get(
        jax.tree.map(lambda x: x if getattr(x, "is_fully_addressable", True) else _whole(x), tree)
    )


def _whole(x: Array) -> Array:
    return jax.device_put(x, replicated(x.sharding.mesh))  # type: ignore[attr-defined]


def replicated(mesh: Mesh) -> NamedSharding:
    """A whole copy on every device."""
    return NamedSharding(mesh, PartitionSpec())


def by_rows(mesh: Mesh, shape: tuple[int, ...]) -> NamedSharding:
    """For an array whose first axis is rows."""
    return NamedSharding(mesh, _partition(mesh, shape, ("rows",)))
