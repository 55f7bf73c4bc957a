"""Sharding on auto mesh axes, whose use is known only while compiling: `custom_partitioning`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jax_msa.core.sharding.split import MeshSplit, Partitionable, in_shard_map, sum_replicated
from jax_msa.manual_axes import Axes, mesh_of


def on_auto_mesh(primitive: Partitionable) -> Callable[..., Any]:
    """The primitive, run on the shards into which XLA splits its first operand.

    The rule is left out where there is nothing to split, since it cannot be exported. Inside a
    `shard_map` JAX cannot apply it, and XLA left to itself gathers the operands or aborts. There
    the auto axes go, in the mesh's order, to the batch and then the heads, as far as they divide.
    """

    def call(*arrays: Any) -> Any:
        mesh, batch_axes = mesh_of(arrays), primitive.batch_axes
        free = mesh.auto_axes
        sequence = tuple(axis for axis in primitive.sequence if axis in free)
        if all(mesh.shape[axis] == 1 for axis in free):
            return primitive.on_shard(*arrays)
        leaves, structure = jax.tree.flatten(arrays)
        parts = leaves[0].shape[batch_axes + 1] // primitive.head_unit
        if mesh.manual_axes:
            split = MeshSplit((free,) * batch_axes, free, sequence)
            split = split.limited(mesh, leaves[0].shape, parts)
            return in_shard_map(primitive, arrays, mesh, split, free)
        results, result_structure = jax.tree.flatten(jax.eval_shape(primitive.unsplit, *arrays))

        def flat(function: Callable[..., Any]) -> Callable[..., list[jax.Array]]:
            return lambda *leaves: jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

        partitioned = custom_partitioning(flat(primitive.unsplit))
        on_leaves = primitive._replace(on_shard=flat(primitive.on_shard))
        partitioned.def_partition(
            lambda mesh, operands, _: _partition(on_leaves, mesh, operands, results, parts),
            decode_shardings=False,  # JAX's decoding fails where XLA uses a part of a mesh axis
            **_sharding_rule(leaves, results, primitive),
        )
        if sequence:  # Tells XLA to split the code round the call along the sequence too.
            leaves = [_with_split_sequence(mesh, leaf, batch_axes, sequence) for leaf in leaves]
        return jax.tree.unflatten(result_structure, partitioned(*leaves))

    return call


def _with_split_sequence(
    mesh: AbstractMesh, array: jax.Array, dimension: int, axes: Axes
) -> jax.Array:
    spec = [axes if each == dimension else jax.P.UNCONSTRAINED for each in range(array.ndim)]
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, jax.P(*spec)))


def _partition(
    primitive: Partitionable, mesh: Mesh, operands: Any, results: Any, parts: int
) -> Any:
    """One device's function, and the shardings that XLA must give its results and operands."""
    query = operands[0]
    if mesh.empty:  # JAX passes none if nothing in the program is placed on it
        mesh, split = Mesh(list(query.sharding.device_set), "devices"), MeshSplit((), ())
    else:
        dimensions = range(primitive.batch_axes + 2)
        *batch, sequence, heads = (_placed_axes(mesh, query, each) for each in dimensions)
        if sequence and not primitive.sequence:
            _warn_of_sharded_sequence(sequence)
        split = MeshSplit(tuple(batch), heads, primitive.sequence).limited(mesh, query.shape, parts)

    def on_shard(*shards: jax.Array) -> Any:
        # This is traced while compiling, outside any `auto_axes` that the call was made in.
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return sum_replicated(primitive.on_shard(*shards), results, split)

    return mesh, on_shard, split.shardings(mesh, results), split.shardings(mesh, tuple(operands))


@functools.cache  # Once for each set of axes.
def _warn_of_sharded_sequence(axes: Axes) -> None:
    warnings.warn(
        f"jax_msa gathers a sequence that is sharded over {axes}, and takes its tokens in the "
        "order in which they are stored. If they were reordered for load balance, as MaxText does "
        "by default, the result is wrong. Pass context_parallel=ContextParallel(axis_name, "
        "layout=...) to keep it sharded.",
        stacklevel=1,
    )


def _placed_axes(mesh: Mesh, array: jax.ShapeDtypeStruct, dimension: int) -> Axes:
    """The mesh axes along which devices hold different parts of a dimension, major first."""
    # Sizes that any tiling divides, since XLA may pad the true ones.
    slices = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    starts = np.array([slices[device][dimension].start or 0 for device in mesh.devices.flat])
    starts = starts.reshape(mesh.devices.shape)
    spans = {name: np.ptp(starts, axis).max() for axis, name in enumerate(mesh.axis_names)}
    return tuple(sorted(filter(spans.get, spans), key=lambda name: -spans[name]))


def _sharding_rule(
    operands: list[Any], results: list[Any], primitive: Partitionable
) -> dict[str, Any]:
    """For Shardy: batch axes go together, as do head axes of one size. The rest stay whole.

    Under context parallelism, sequence axes of one size go together too.
    """
    batch_axes = primitive.batch_axes
    whole: list[str] = []

    def factor(array: Any, axis: int) -> str:
        if axis < batch_axes:
            return f"batch{axis}"
        if axis == batch_axes and primitive.sequence:
            return f"tokens{array.shape[axis]}"
        if axis == batch_axes + 1:
            return f"heads{array.shape[axis]}"
        whole.append(f"whole{len(whole)}")
        return whole[-1]

    def side(arrays: list[Any]) -> str:
        return ", ".join(" ".join(factor(a, axis) for axis in range(a.ndim)) for a in arrays)

    rule = f"{side(operands)} -> {side(results)}"
    return {"sharding_rule": rule, "need_replication_factors": tuple(whole)}
