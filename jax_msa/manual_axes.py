"""Mesh axes, and types for fresh arrays under `jax.shard_map`, which tracks what they vary over.

Outside `shard_map`, and with `check_vma=False`, nothing varies and the types are plain.
"""

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, ManualAxisType, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

Tree = TypeVar("Tree")
Axes = tuple[Any, ...]


def as_axes(names: Hashable) -> Axes:
    """An axis name, or an entry of a `PartitionSpec`, as a tuple of names."""
    return () if names is None else names if isinstance(names, tuple) else (names,)


def mesh_of(tree: Any) -> AbstractMesh:
    """The mesh in use, or else the one that the arrays were placed on."""
    current = jax.sharding.get_abstract_mesh()
    meshes = current, *(jax.typeof(array).sharding.mesh for array in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), current)


def varying_axes(*trees: Any) -> frozenset[Hashable]:
    """The mesh axes over which any array in `trees` varies."""
    types = map(jax.typeof, jax.tree.leaves(trees))
    return frozenset(axis for each in types for axis in each.manual_axis_type.varying)


def varying_like(tree: Tree, *references: Any) -> Tree:
    """`tree`, with each array marked as varying wherever any array in `references` does."""
    axes = varying_axes(references)

    def mark(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying_axes(array), key=str))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    marked: Tree = jax.tree.map(mark, tree)
    return marked


def result_like(shape: Sequence[int], dtype: DTypeLike, *references: Any) -> jax.ShapeDtypeStruct:
    """The type of a custom call's result that varies wherever any array in `references` does."""
    if not (axes := varying_axes(references)):
        return jax.ShapeDtypeStruct(shape, dtype)
    return jax.ShapeDtypeStruct(
        shape,
        dtype,
        sharding=NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec()),
        manual_axis_type=ManualAxisType(varying=axes),
    )
