"""Sharding on explicit mesh axes, where the types say how the operands are split."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding

from jax_msa.core.operands import Operands
from jax_msa.core.sharding.split import MeshSplit, Partitionable, in_shard_map
from jax_msa.manual_axes import Axes, as_axes, mesh_of


def align(operands: Operands, sequence: Axes) -> Operands:
    """On an explicit mesh, the operands resharded to follow the queries in whole groups.

    `sequence` has the mesh axes that `context_parallel` names.
    """
    mesh = mesh_of(operands)
    if not mesh.explicit_axes:
        return operands
    if not sequence:
        _refuse_sharded_sequence(mesh, operands)
    query = operands.leading[0]
    split = _typed_split(query)._replace(sequence=_explicit(mesh, sequence))
    split = split.limited(mesh, query.shape, operands.head_parts)
    shardings = split.shardings(mesh, operands)
    if operands.sinks is not None:
        shardings = shardings._replace(sinks=NamedSharding(mesh, jax.P(split.heads or None)))
    return jax.reshard(operands, shardings)


def sharded_like(array: jax.Array, query: jax.Array, *, whole_rows: bool = False) -> jax.Array:
    """On an explicit mesh, `array` split as `query` is, but for the sequence if `whole_rows`."""
    mesh, split = mesh_of((array, query)), _typed_split(query)
    if not mesh.explicit_axes:
        return array
    if whole_rows:
        split = split._replace(sequence=())
    return jax.reshard(array, split.shardings(mesh, array))


def on_explicit_mesh(primitive: Partitionable) -> Callable[..., Any]:
    """The primitive, run on the shards that the type of its first operand gives."""

    def call(*arrays: Any) -> Any:
        mesh = mesh_of(arrays)
        if not mesh.explicit_axes:
            return primitive.on_shard(*arrays)
        leaves, batch_axes = jax.tree.leaves(arrays), primitive.batch_axes
        # After `vmap`, only the operands that it mapped have its mesh axes.
        batch = (max((_typed_axes(a, axis) for a in leaves), key=len) for axis in range(batch_axes))
        heads = _typed_axes(leaves[0], batch_axes + 1)
        split = MeshSplit(tuple(batch), heads, _explicit(mesh, primitive.sequence))
        with jax.sharding.use_abstract_mesh(mesh):  # so that fresh arrays' types have it too
            if not split.axes:
                return primitive.on_shard(*arrays)
            arrays = jax.reshard(arrays, split.shardings(mesh, arrays))
            return in_shard_map(primitive, arrays, mesh, split, split.axes)

    return call


def with_replicated_results(function: Callable[[Any], Any], arrays: Any) -> Any:
    """`function(arrays)`, where XLA and not the types decides how explicit axes split the work."""
    mesh = mesh_of(arrays)
    if not mesh.explicit_axes:
        return function(arrays)
    replicated = NamedSharding(mesh, jax.P())
    automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=replicated)
    return automatic(arrays)


def _refuse_sharded_sequence(mesh: AbstractMesh, operands: Operands) -> None:
    for name, array in operands._asdict().items():
        if array is not None and any(mesh.shape[axis] > 1 for axis in _typed_axes(array, 1)):
            raise ValueError(
                f"{name} is sharded along the sequence: {jax.typeof(array)}. Pass "
                "context_parallel=ContextParallel(axis_name), or reshard it by batch and heads."
            )


def _explicit(mesh: AbstractMesh, axes: Axes) -> Axes:
    return tuple(axis for axis in axes if axis in mesh.explicit_axes)


def _typed_split(query: jax.Array) -> MeshSplit:
    return MeshSplit((_typed_axes(query, 0),), _typed_axes(query, 2), _typed_axes(query, 1))


def _typed_axes(array: jax.Array, dimension: int) -> Axes:
    """The explicit mesh axes that split a dimension."""
    spec = jax.typeof(array).sharding.spec
    return as_axes(spec[dimension] if dimension < len(spec) else None)
