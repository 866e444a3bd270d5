"""The device mesh, and the one table that says which array axis goes on which mesh axis."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from ragen_jax.errors import InputError

PyTree: TypeAlias = Any

MESH_AXES = ("data", "fsdp", "tensor")

RULES: dict[str, tuple[str, ...]] = {
    "rows": ("data", "fsdp"),
    "width": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}

# The trailing axes of each weight, by the end of its path. Other weights are replicated.
WEIGHT_AXES: dict[str, tuple[str, ...]] = {
    "embedding": ("vocab", "width"),
    "unembedding": ("vocab", "width"),
    "query/kernel": ("width", "heads"),
    "key/kernel": ("width", "heads"),
    "value/kernel": ("width", "heads"),
    "query/bias": ("heads",),
    "key/bias": ("heads",),
    "value/bias": ("heads",),
    "out/kernel": ("heads", "width"),
    "gate/kernel": ("width", "mlp"),
    "up/kernel": ("width", "mlp"),
    "down/kernel": ("mlp", "width"),
}


def make_mesh(data: int = -1, fsdp: int = 1, tensor: int = 1) -> Mesh:
    """A mesh over the first devices. One size may be -1, which takes all that are left."""
    devices = jax.devices()
    sizes = [data, fsdp, tensor]
    fixed = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) > 1 or fixed > len(devices) or (-1 in sizes and len(devices) % fixed):
        raise InputError(
            f"mesh.data={data}, mesh.fsdp={fsdp}, mesh.tensor={tensor} does not fit the "
            f"{len(devices)} {devices[0].platform} device(s) here. Choose sizes whose product "
            "is the device count; one of them may be -1, for all that are left."
        )
    shape = tuple(len(devices) // fixed if size == -1 else size for size in sizes)
    return jax.make_mesh(
        shape, MESH_AXES, axis_types=(AxisType.Auto,) * 3, devices=devices[: math.prod(shape)]
    )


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


def _weight_partition(mesh: Mesh | AbstractMesh, path: Any, weight: Any) -> PartitionSpec:
    name = jax.tree_util.keystr(path, simple=True, separator="/")
    axes = next((axes for end, axes in WEIGHT_AXES.items() if f"/{name}".endswith(f"/{end}")), ())
    return _partition(mesh, weight.shape, (None,) * (weight.ndim - len(axes)) + axes)


def weight_shardings(mesh: Mesh, tree: PyTree) -> PyTree:
    """Shardings for any tree that holds weights; optimizer moments follow their weights."""
    return jax.tree.map_with_path(
        lambda path, weight: NamedSharding(mesh, _weight_partition(mesh, path, weight)), tree
    )


def init_sharded(mesh: Mesh, create: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Runs `create` so that the weights it makes are born on their shards."""
    shardings = weight_shardings(mesh, jax.eval_shape(create, *arguments))
    return jax.jit(create, out_shardings=shardings)(*arguments)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())
