"""Batch and head sharding under plain `jit`: each device runs its own share, with no gathers.

Neither a custom call nor a loop over a work list can be partitioned by XLA. On explicit mesh axes
the types say how the operands are split, and a `shard_map` wraps the whole call. On auto axes that
is known only while compiling, so each primitive gets a `custom_partitioning` rule.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jax_msa.core.operands import Operands, Result

Axes = tuple[Any, ...]


class Split(NamedTuple):
    """The mesh axes that split the batch and the heads."""

    batch: Axes
    heads: Axes

    def spec(self, array: Any) -> PartitionSpec:
        """For `[B, ...]` or `[B, length, H, ...]`. A single head is shared by all head shards."""
        if array.ndim < 3 or array.shape[2] == 1:
            return PartitionSpec(self.batch or None)
        return PartitionSpec(self.batch or None, None, self.heads or None)

    def limited(self, mesh: Mesh | AbstractMesh, rows: int, parts: int) -> "Split":
        """As many of the leading axes as divide `rows` batch rows and `parts` head parts."""

        def dividing(axes: Axes, size: int) -> Axes:
            fits = size > 1 and size % math.prod(mesh.shape[axis] for axis in axes) == 0
            return axes if fits or not axes else dividing(axes[:-1], size)

        batch = dividing(self.batch, rows)
        return Split(batch, dividing(tuple(a for a in self.heads if a not in batch), parts))


def head_parts(operands: Operands) -> int:
    """The most parts into which the heads can be split without cutting through a group."""
    whole = operands.query, operands.index_query
    shareable = operands.key, operands.index_key, operands.block_indices
    return math.gcd(
        *(array.shape[2] for array in whole if array is not None),
        *(array.shape[2] for array in shareable if array is not None and array.shape[2] > 1),
    )


def on_explicit_mesh(function: Callable[[Operands], Result], operands: Operands) -> Result:
    """`function(operands)`, run by each device on its share if the mesh has explicit axes.

    The queries' sharding decides the shares, and the results come back sharded like them.
    """
    mesh = _mesh_of(operands)
    if not mesh.explicit_axes:
        return function(operands)
    _refuse_sharded_sequence(mesh, operands)
    query = operands.leading[0]
    wanted = Split(_typed_axes(query, 0), _typed_axes(query, 2))
    split = wanted.limited(mesh, len(query), head_parts(operands))
    specs = jax.tree.map(split.spec, operands)
    if operands.sinks is not None:
        specs = specs._replace(sinks=PartitionSpec(split.heads or None))

    def reshard(array: jax.Array, spec: PartitionSpec) -> jax.Array:
        return jax.reshard(array, NamedSharding(mesh, spec))

    result: Result = jax.shard_map(
        function,
        mesh=mesh,
        in_specs=(specs,),
        out_specs=split.spec(query),
        # Empty stands for all, and unlike a list it leaves out an axis that `vmap` has taken.
        axis_names=set(mesh.explicit_axes if mesh.auto_axes or mesh.manual_axes else ()),
    )(jax.tree.map(reshard, operands, specs))
    out, lse = jax.tree.map(lambda array: reshard(array, wanted.spec(query)), result[:2])
    return result._replace(out=out, lse=lse)


def _refuse_sharded_sequence(mesh: AbstractMesh, operands: Operands) -> None:
    for name, array in operands._asdict().items():
        if array is not None and any(mesh.shape[axis] > 1 for axis in _typed_axes(array, 1)):
            raise ValueError(
                f"{name} is sharded along the sequence: {jax.typeof(array)}. Call inside "
                "jax.shard_map with context_parallel=ContextParallel(axis_name), or reshard it "
                "by batch and heads."
            )


def _typed_axes(array: jax.Array, dimension: int) -> Axes:
    """The explicit mesh axes that split a dimension."""
    spec = jax.typeof(array).sharding.spec
    entry = spec[dimension] if dimension < len(spec) else None
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def on_mapped_axes(function: Callable[..., Any], *arrays: Any) -> Any:
    """Run a primitive on shares of its batch, if `vmap` has folded an explicit axis into it."""
    axes = max((_typed_axes(array, 0) for array in jax.tree.leaves(arrays)), key=len)
    if not axes:
        return function(*arrays)
    mesh, spec = _mesh_of(arrays), PartitionSpec(axes)
    shares = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=set(axes))
    return shares(*jax.reshard(arrays, NamedSharding(mesh, spec)))


def on_auto_mesh(function: Callable[..., Any], parts: int) -> Callable[..., Any]:
    """A primitive that XLA may split by batch, and into up to `parts` by heads.

    The rule is left out where there is nothing to split, since it cannot be exported, and inside a
    `shard_map`, where JAX cannot apply it.
    """

    def call(*arrays: Any) -> Any:
        mesh = _mesh_of(arrays)
        if mesh.manual_axes or all(mesh.shape[axis] == 1 for axis in mesh.auto_axes):
            return function(*arrays)
        leaves, structure = jax.tree.flatten(arrays)
        results, result_structure = jax.tree.flatten(jax.eval_shape(function, *arrays))

        def flat(*leaves: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

        partitioned = custom_partitioning(flat)
        partitioned.def_partition(
            lambda mesh, operands, _: _partition(flat, mesh, operands, results, parts),
            decode_shardings=False,  # JAX's decoding fails where XLA uses a part of a mesh axis
            **_sharding_rule(leaves, results),
        )
        return jax.tree.unflatten(result_structure, partitioned(*leaves))

    return call


def _partition(
    function: Callable[..., list[jax.Array]], mesh: Mesh, operands: Any, results: Any, parts: int
) -> Any:
    """One device's function, and the shardings that XLA must give its results and operands."""
    query = operands[0]
    split = Split(_placed_axes(mesh, query, 0), _placed_axes(mesh, query, 2))
    split = split.limited(mesh, query.shape[0], parts)

    def local(*arrays: jax.Array) -> list[jax.Array]:
        # A result with one head is the gradient of a key that the head shards share.
        return [
            lax.psum(share, split.heads) if whole.shape[2] == 1 and split.heads else share
            for share, whole in zip(function(*arrays), results, strict=True)
        ]

    def shardings(arrays: Any) -> list[NamedSharding]:
        return [NamedSharding(mesh, split.spec(array)) for array in arrays]

    return mesh, local, shardings(results), tuple(shardings(operands))


def _placed_axes(mesh: Mesh, array: jax.ShapeDtypeStruct, dimension: int) -> Axes:
    """The mesh axes along which devices hold different parts of a dimension, major first."""
    # Sizes that any tiling divides, since XLA may pad the true ones.
    slices = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    starts = np.array([slices[device][dimension].start or 0 for device in mesh.devices.flat])
    starts = starts.reshape(mesh.devices.shape)
    spans = {name: np.ptp(starts, axis).max() for axis, name in enumerate(mesh.axis_names)}
    return tuple(sorted(filter(spans.get, spans), key=lambda name: -spans[name]))


def _sharding_rule(operands: list[Any], results: list[Any]) -> dict[str, Any]:
    """For Shardy: batch axes go together, as do head axes of one size. The rest stay whole."""
    whole: list[str] = []

    def factor(array: Any, axis: int) -> str:
        if axis == 0:
            return "batch"
        if axis == 2:
            return f"heads{array.shape[2]}"
        whole.append(f"whole{len(whole)}")
        return whole[-1]

    def side(arrays: list[Any]) -> str:
        return ", ".join(" ".join(factor(a, axis) for axis in range(a.ndim)) for a in arrays)

    rule = f"{side(operands)} -> {side(results)}"
    return {"sharding_rule": rule, "need_replication_factors": tuple(whole)}


def _mesh_of(tree: Any) -> AbstractMesh:
    """The mesh in use, or else the one that the arrays were placed on."""
    current = jax.sharding.get_abstract_mesh()
    meshes = current, *(jax.typeof(array).sharding.mesh for array in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), current)
