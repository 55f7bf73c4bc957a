"""Fully sharded data parallelism (FSDP) and context parallelism, on the mesh that is set.

Every parameter is split over all devices, and gathered one layer at a time. The model runs in one
`jax.shard_map`, so explicit and auto meshes give the same program.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jax_msa.manual_axes import Axes, as_axes
from jax_msa.parallel import ContextParallel, unzigzag, zigzag


def mesh_axes() -> Axes:
    """The axes of the mesh that is set. There are none inside the caller's own `shard_map`."""
    mesh = jax.sharding.get_abstract_mesh()
    return () if mesh.manual_axes else tuple(mesh.axis_names)


def device_count(axes: Axes) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in axes)


def parameter_spec(shape: tuple[int, ...]) -> jax.P:
    """Split the last axis if the devices divide it, or else a kernel's other axis, or neither."""
    axes, spec = mesh_axes(), [None] * len(shape)
    candidates = (-1, -2) if len(shape) > 2 else (-1,)  # never the axis of the stacked layers
    for axis in candidates if axes and shape else ():
        if shape[axis] % device_count(axes) == 0:
            return jax.P(*spec[:axis], axes, *spec[axis:][1:])
    return jax.P(*spec)


def parameter_specs(state: Any) -> Any:
    """`parameter_spec` for each array of a tree, or `None` where no mesh is set."""
    return jax.tree.map(lambda array: parameter_spec(array.shape), state) if mesh_axes() else None


def reshard(array: jax.Array, spec: jax.P) -> jax.Array:
    """Give `array` the type that `shard_map` demands on the mesh's explicit axes."""
    if not (explicit := jax.sharding.get_abstract_mesh().explicit_axes):
        return array
    return jax.reshard(array, _only(explicit, spec))


def constrain(array: jax.Array, spec: jax.P) -> jax.Array:
    """Split `array` as `spec` says, on a mesh with axes of either kind."""
    if not mesh_axes():
        return array
    array, auto = reshard(array, spec), jax.sharding.get_abstract_mesh().auto_axes
    return jax.lax.with_sharding_constraint(array, _only(auto, spec)) if auto else array


@dataclasses.dataclass(frozen=True)
class TokenLayout:
    """Which mesh axes split the batch, and which the sequence. The others repeat the work."""

    batch_axes: Axes = ()
    sequence_axes: Axes = ()
    is_zigzag: bool = False

    @classmethod
    def choose(
        cls, batch: int, length: int, context_parallel: ContextParallel | None
    ) -> "TokenLayout":
        """The sequence goes over `context_parallel`'s axes, and the batch over those that fit."""
        if not (axes := mesh_axes()):
            return cls()
        sequence_axes = as_axes(context_parallel.axis_name) if context_parallel else ()
        if not set(sequence_axes) <= set(axes):
            raise ValueError(f"context_parallel names {sequence_axes}, but the mesh has {axes}")
        is_zigzag = context_parallel is not None and context_parallel.layout == "zigzag"
        if length % (pieces := device_count(sequence_axes) * (2 if is_zigzag else 1)):
            raise ValueError(f"the length must be a multiple of {pieces} here, but is {length}")
        batch_axes: Axes = ()
        for axis in axes:
            if axis not in sequence_axes and batch % device_count((*batch_axes, axis)) == 0:
                batch_axes += (axis,)
        return cls(batch_axes, sequence_axes, is_zigzag)

    @property
    def spec(self) -> jax.P:
        return jax.P(self.batch_axes or None, self.sequence_axes or None)

    @property
    def row_spec(self) -> jax.P:
        return jax.P(self.batch_axes or None)

    def split(self, array: jax.Array) -> jax.Array:
        """Make `[B, T, ...]` in reading order ready for `shard_map`."""
        if self.is_zigzag:
            array = zigzag(array, device_count(self.sequence_axes))
        return reshard(array, self.spec)

    def restore(self, array: jax.Array) -> jax.Array:
        """Put a result back in reading order."""
        return unzigzag(array, device_count(self.sequence_axes)) if self.is_zigzag else array

    def gather(self, shard: jax.Array, spec: jax.P) -> jax.Array:
        """A whole parameter, inside `shard_map`. Its gradient is a reduce-scatter."""
        for position, entry in enumerate(spec):
            for axis in reversed(as_axes(entry)):
                to = "varying" if axis in self.batch_axes + self.sequence_axes else "invarying"
                shard = jax.lax.all_gather(shard, axis, axis=position, tiled=True, to=to)
        return shard


class Parts:
    """A decoder's parts as one device computes with them, each gathered when it is asked for."""

    def __init__(self, model: Any, specs: Any = None, layout: TokenLayout | None = None) -> None:
        self._model, self._specs, self._layout = model, specs, layout

    def get(self, name: str) -> Any:
        """The part that is the model's attribute `name`."""
        graph, state = nnx.split(getattr(self._model, name))
        return self._gathered(graph, state, name, skip=0)

    def stacked_blocks(self) -> tuple[Any, Callable[[Any], Any]]:
        """The blocks' state to scan over, and the function that makes a block of one slice."""
        graph, state = nnx.split(self._model.blocks)
        return state, lambda one_layer: self._gathered(graph, one_layer, "blocks", skip=1)

    def _gathered(self, graph: Any, state: Any, name: str, skip: int) -> Any:
        if (layout := self._layout) is not None:
            state = jax.tree.map(
                lambda shard, spec: layout.gather(shard, jax.P(*spec[skip:])),
                state,
                self._specs[name],
            )
        return nnx.merge(graph, state)


def on_each_device(
    function: Callable[..., Any],
    model: nnx.Module,
    layout: TokenLayout,
    arguments: Any,
    in_specs: Any,
    out_specs: Any,
) -> Any:
    """`function(parts, *arguments)`, on each device's share of the arguments if a mesh is set."""
    if not mesh_axes():
        return function(Parts(model), *arguments)
    graph, state = nnx.split(model)
    specs = parameter_specs(state)

    @jax.jit
    @jax.shard_map(in_specs=(specs, in_specs), out_specs=out_specs)
    def run(state: Any, arguments: Any) -> Any:
        return function(Parts(nnx.merge(graph, state), specs, layout), *arguments)

    return run(jax.tree.map(reshard, state, specs), arguments)


def _only(axes: Axes, spec: jax.P) -> jax.P:
    return jax.P(*(tuple(axis for axis in as_axes(each) if axis in axes) or None for each in spec))
