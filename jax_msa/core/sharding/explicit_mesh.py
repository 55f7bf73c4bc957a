"""Sharding on explicit mesh axes, where the types say how the operands are split."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding

from jax_msa.core.operands import Operands
from jax_msa.core.sharding.split import Axes, Split, head_parts, in_shard_map, mesh_of


def align(operands: Operands) -> Operands:
    """On an explicit mesh, the operands resharded to follow the queries in whole groups."""
    mesh = mesh_of(operands)
    if not mesh.explicit_axes:
        return operands
    _refuse_sharded_sequence(mesh, operands)
    query = operands.leading[0]
    split = _typed_split(query).limited(mesh, query.shape, head_parts(operands))
    shardings = split.shardings(mesh, operands)
    if operands.sinks is not None:
        shardings = shardings._replace(sinks=NamedSharding(mesh, jax.P(split.heads or None)))
    return jax.reshard(operands, shardings)


def sharded_like(array: jax.Array, query: jax.Array) -> jax.Array:
    """On an explicit mesh, `array` with its batch and heads split as those of `query` are."""
    mesh = mesh_of((array, query))
    if not mesh.explicit_axes:
        return array
    return jax.reshard(array, _typed_split(query).shardings(mesh, array))


def on_explicit_mesh(function: Callable[..., Any], batch_axes: int) -> Callable[..., Any]:
    """A primitive that runs on the shares given by the type of its first operand."""

    def call(*arrays: Any) -> Any:
        mesh = mesh_of(arrays)
        if not mesh.explicit_axes:
            return function(*arrays)
        leaves = jax.tree.leaves(arrays)
        # After `vmap`, only the operands that it mapped have its mesh axes.
        batch = (max((_typed_axes(a, axis) for a in leaves), key=len) for axis in range(batch_axes))
        split = Split(tuple(batch), _typed_axes(leaves[0], batch_axes + 1))
        with jax.sharding.use_abstract_mesh(mesh):  # so that fresh arrays' types have it too
            if not (axes := sum(split.batch, split.heads)):
                return function(*arrays)
            arrays = jax.reshard(arrays, split.shardings(mesh, arrays))
            return in_shard_map(function, arrays, mesh, split, axes)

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
                f"{name} is sharded along the sequence: {jax.typeof(array)}. Call inside "
                "jax.shard_map with context_parallel=ContextParallel(axis_name), or reshard it "
                "by batch and heads."
            )


def _typed_split(query: jax.Array) -> Split:
    return Split((_typed_axes(query, 0),), _typed_axes(query, 2))


def _typed_axes(array: jax.Array, dimension: int) -> Axes:
    """The explicit mesh axes that split a dimension."""
    spec = jax.typeof(array).sharding.spec
    entry = spec[dimension] if dimension < len(spec) else None
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)
