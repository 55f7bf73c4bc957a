"""Sharding on auto mesh axes, whose use is known only while compiling: `custom_partitioning`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh

from jax_msa.core.sharding.split import Axes, Split, in_shard_map, mesh_of, on_share


def on_auto_mesh(function: Callable[..., Any], batch_axes: int, unit: int) -> Callable[..., Any]:
    """A primitive that may be split by batch, and between each `unit` of its first operand's heads.

    The rule is left out where there is nothing to split, since it cannot be exported. Inside a
    `shard_map` JAX cannot apply it, and XLA left to itself gathers the operands or aborts. There
    the auto axes go, in the mesh's order, to the batch and then the heads, as far as they divide.
    """

    def call(*arrays: Any) -> Any:
        mesh = mesh_of(arrays)
        if all(mesh.shape[axis] == 1 for axis in mesh.auto_axes):
            return function(*arrays)
        leaves, structure = jax.tree.flatten(arrays)
        parts = leaves[0].shape[batch_axes + 1] // unit
        if mesh.manual_axes:
            free = mesh.auto_axes
            split = Split((free,) * batch_axes, free).limited(mesh, leaves[0].shape, parts)
            return in_shard_map(function, arrays, mesh, split, free)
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
            return on_share(function, results, split)(*shares)

    return mesh, local, split.shardings(mesh, results), split.shardings(mesh, tuple(operands))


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
