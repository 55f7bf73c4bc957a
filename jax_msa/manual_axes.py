"""Types for fresh arrays under `jax.shard_map`, which tracks the mesh axes a value varies over.

Outside `shard_map`, and with `check_vma=False`, nothing varies and these change nothing.
"""

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

Tree = TypeVar("Tree")


def as_axes(names: Hashable) -> tuple[Any, ...]:
    """An axis name, or an entry of a `PartitionSpec`, as a tuple of names."""
    return () if names is None else names if isinstance(names, tuple) else (names,)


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
