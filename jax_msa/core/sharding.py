"""Batch and head sharding under plain `jit`: each device runs its own share, with no gathers.

Neither a custom call nor a loop over a work list can be partitioned by XLA. On explicit mesh axes
the types say how the operands are split, and each primitive runs in a `shard_map`. On auto axes
that is known only while compiling, so each gets a `custom_partitioning` rule.

Here arrays are `[*batch, length, H, ...]`: each enclosing `vmap` adds a batch axis.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jax_msa.core.operands import Operands
from jax_msa.manual_axes import result_like, varying_like

Axes = tuple[Any, ...]


class Split(NamedTuple):
    """The mesh axes that split each batch axis, and the heads."""

    batch: tuple[Axes, ...]
    heads: Axes

    def shares_heads(self, array: Any) -> bool:
        """Whether all head shards hold the same part: there is a single head, or none."""
        return array.shape[len(self.batch) + 1 :][:1] in ((), (1,))

    def spec(self, array: Any) -> PartitionSpec:
        entries = self.batch if self.shares_heads(array) else (*self.batch, (), self.heads)
        return PartitionSpec(*(axes or None for axes in entries))

    def shardings(self, mesh: Mesh | AbstractMesh, tree: Any) -> Any:
        """`spec` on `mesh`, for each array in `tree`."""
        return jax.tree.map(lambda array: NamedSharding(mesh, self.spec(array)), tree)

    def limited(self, mesh: Mesh | AbstractMesh, shape: Sequence[int], parts: int) -> "Split":
        """As many of the leading mesh axes as divide the batch of `shape`, and `parts` of heads."""

        def dividing(axes: Axes, size: int) -> Axes:
            fits = size > 1 and size % math.prod(mesh.shape[axis] for axis in axes) == 0
            return axes if fits or not axes else dividing(axes[:-1], size)

        taken: list[Axes] = []
        for axes, size in (*zip(self.batch, shape, strict=False), (self.heads, parts)):
            used = sum(taken, ())
            taken.append(dividing(tuple(axis for axis in axes if axis not in used), size))
        return Split(tuple(taken[:-1]), taken[-1])


def head_parts(operands: Operands) -> int:
    """The most parts into which the heads can be split without cutting through a group."""
    whole = operands.query, operands.index_query
    shareable = operands.key, operands.index_key, operands.block_indices
    return math.gcd(
        *(array.shape[2] for array in whole if array is not None),
        *(array.shape[2] for array in shareable if array is not None and array.shape[2] > 1),
    )


def align(operands: Operands) -> Operands:
    """On an explicit mesh, the operands resharded to follow the queries in whole groups."""
    mesh = _mesh_of(operands)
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
    mesh = _mesh_of((array, query))
    if not mesh.explicit_axes:
        return array
    return jax.reshard(array, _typed_split(query).shardings(mesh, array))


def with_replicated_results(function: Callable[[Any], Any], arrays: Any) -> Any:
    """`function(arrays)`, where XLA and not the types decides how explicit axes split the work."""
    mesh = _mesh_of(arrays)
    if not mesh.explicit_axes:
        return function(arrays)
    replicated = NamedSharding(mesh, PartitionSpec())
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=replicated)(
        arrays
    )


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


def on_explicit_mesh(function: Callable[..., Any], batch_axes: int) -> Callable[..., Any]:
    """A primitive that runs on the shares given by the type of its first operand."""

    def call(*arrays: Any) -> Any:
        mesh = _mesh_of(arrays)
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
            return _in_shard_map(function, arrays, mesh, split, axes)

    return call


def on_auto_mesh(function: Callable[..., Any], batch_axes: int, parts: int) -> Callable[..., Any]:
    """A primitive that XLA may split by batch, and into up to `parts` by heads.

    The rule is left out where there is nothing to split, since it cannot be exported. Inside a
    `shard_map` JAX cannot apply it, and XLA left to itself gathers the operands or aborts. There
    the auto axes go, in the mesh's order, to the batch and then the heads, as far as they divide.
    """

    def call(*arrays: Any) -> Any:
        mesh = _mesh_of(arrays)
        if all(mesh.shape[axis] == 1 for axis in mesh.auto_axes):
            return function(*arrays)
        leaves, structure = jax.tree.flatten(arrays)
        if mesh.manual_axes:
            free = mesh.auto_axes
            split = Split((free,) * batch_axes, free).limited(mesh, leaves[0].shape, parts)
            return _in_shard_map(function, arrays, mesh, split, free)
        results, result_structure = jax.tree.flatten(jax.eval_shape(function, *arrays))

        def flat(*leaves: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

        partitioned = custom_partitioning(flat)
        partitioned.def_partition(
            lambda mesh, operands, _: _partition(flat, mesh, operands, results, batch_axes, parts),
            decode_shardings=False,  # JAX's decoding fails where XLA uses a part of a mesh axis
            **_sharding_rule(leaves, results, batch_axes),
        )
        return jax.tree.unflatten(result_structure, partitioned(*leaves))

    return call


def _in_shard_map(
    function: Callable[..., Any], arrays: Any, mesh: AbstractMesh, split: Split, axes: Axes
) -> Any:
    """The primitive's results. Over those of `axes` that split nothing, the work is repeated."""
    unsharded = jax.tree.map(lambda a: result_like(a.shape, a.dtype, a), arrays)
    results = jax.eval_shape(function, *unsharded)
    return jax.shard_map(
        _on_share(lambda *shares: function(*varying_like(shares, shares)), results, split),
        mesh=mesh,
        in_specs=jax.tree.map(split.spec, arrays),
        out_specs=jax.tree.map(split.spec, results),
        axis_names=set(axes),
    )(*arrays)


def _partition(
    function: Callable[..., list[jax.Array]],
    mesh: Mesh,
    operands: Any,
    results: Any,
    batch_axes: int,
    parts: int,
) -> Any:
    """One device's function, and the shardings that XLA must give its results and operands."""
    query = operands[0]
    if mesh.empty:  # JAX passes none if nothing in the program is placed on it
        mesh, split = Mesh(list(query.sharding.device_set), "devices"), Split((), ())
    else:
        *batch, _, heads = (_placed_axes(mesh, query, axis) for axis in range(batch_axes + 2))
        split = Split(tuple(batch), heads).limited(mesh, query.shape, parts)

    def local(*shares: jax.Array) -> Any:
        # This is traced while compiling, outside any `auto_axes` that the call was made in.
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return _on_share(function, results, split)(*shares)

    return mesh, local, split.shardings(mesh, results), split.shardings(mesh, tuple(operands))


def _on_share(function: Callable[..., Any], results: Any, split: Split) -> Callable[..., Any]:
    """A result with one head is the gradient of a key that head shards share: sum it."""

    def finish(share: jax.Array, whole: Any) -> jax.Array:
        return lax.psum(share, split.heads) if split.heads and split.shares_heads(whole) else share

    return lambda *arrays: jax.tree.map(finish, function(*arrays), results)


def _placed_axes(mesh: Mesh, array: jax.ShapeDtypeStruct, dimension: int) -> Axes:
    """The mesh axes along which devices hold different parts of a dimension, major first."""
    # Sizes that any tiling divides, since XLA may pad the true ones.
    slices = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    starts = np.array([slices[device][dimension].start or 0 for device in mesh.devices.flat])
    starts = starts.reshape(mesh.devices.shape)
    spans = {name: np.ptp(starts, axis).max() for axis, name in enumerate(mesh.axis_names)}
    return tuple(sorted(filter(spans.get, spans), key=lambda name: -spans[name]))


def _sharding_rule(operands: list[Any], results: list[Any], batch_axes: int) -> dict[str, Any]:
    """For Shardy: batch axes go together, as do head axes of one size. The rest stay whole."""
    whole: list[str] = []

    def factor(array: Any, axis: int) -> str:
        if axis < batch_axes:
            return f"batch{axis}"
        if axis == batch_axes + 1:
            return f"heads{array.shape[axis]}"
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
