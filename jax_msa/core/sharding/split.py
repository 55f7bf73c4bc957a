"""Which mesh axes split which axes of a primitive's arrays.

Arrays are `[*batch, length, H, ...]`: each enclosing `vmap` adds a batch axis.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jax_msa.manual_axes import Axes, result_like, varying_like


class Partitionable(NamedTuple):
    """A primitive as a function of its arrays, and how they may be split."""

    on_shard: Callable[..., Any]  # What each device runs. It may use collectives over `sequence`.
    unsplit: Callable[..., Any]  # The same with no collectives, from which JAX learns the shapes.
    batch_axes: int
    head_unit: int  # The first operand's heads may be split between each run of this many.
    sequence: Axes  # The mesh axes that must split the sequence.


class MeshSplit(NamedTuple):
    """The mesh axes that split each batch axis, the heads and the sequence."""

    batch: tuple[Axes, ...]
    heads: Axes
    sequence: Axes = ()

    @property
    def axes(self) -> Axes:
        return sum(self.batch, self.heads + self.sequence)

    def replicates_heads(self, array: Any) -> bool:
        """Whether all head shards hold the same part: there is a single head, or none."""
        return array.shape[len(self.batch) + 1 :][:1] in ((), (1,))

    def spec(self, array: Any) -> PartitionSpec:
        entries = *self.batch, self.sequence, () if self.replicates_heads(array) else self.heads
        return PartitionSpec(*(axes or None for axes in entries[: array.ndim]))

    def shardings(self, mesh: Mesh | AbstractMesh, tree: Any) -> Any:
        """`spec` on `mesh`, for each array in `tree`."""
        return jax.tree.map(lambda array: NamedSharding(mesh, self.spec(array)), tree)

    def limited(self, mesh: Mesh | AbstractMesh, shape: Sequence[int], parts: int) -> "MeshSplit":
        """As many of the leading mesh axes as divide the batch of `shape`, and `parts` of heads."""

        def dividing(axes: Axes, size: int) -> Axes:
            fits = size > 1 and size % math.prod(mesh.shape[axis] for axis in axes) == 0
            return axes if fits or not axes else dividing(axes[:-1], size)

        taken: list[Axes] = []
        for axes, size in (*zip(self.batch, shape, strict=False), (self.heads, parts)):
            used = sum(taken, self.sequence)
            taken.append(dividing(tuple(axis for axis in axes if axis not in used), size))
        return MeshSplit(tuple(taken[:-1]), taken[-1], self.sequence)


def in_shard_map(
    primitive: Partitionable, arrays: Any, mesh: AbstractMesh, split: MeshSplit, axes: Axes
) -> Any:
    """The primitive's results. Over those of `axes` that split nothing, the work is repeated."""
    unsharded = jax.tree.map(lambda a: result_like(a.shape, a.dtype, a), arrays)
    results = jax.eval_shape(primitive.unsplit, *unsharded)

    def on_shard(*shards: Any) -> Any:
        return sum_replicated(primitive.on_shard(*varying_like(shards, shards)), results, split)

    return jax.shard_map(
        on_shard,
        mesh=mesh,
        in_specs=jax.tree.map(split.spec, arrays),
        out_specs=jax.tree.map(split.spec, results),
        axis_names=set(axes),
    )(*arrays)


def sum_replicated(shards: Any, results: Any, split: MeshSplit) -> Any:
    """A result with one head is the gradient of a key that every head shard read: sum it."""

    def finish(shard: jax.Array, whole: Any) -> jax.Array:
        is_partial = split.heads and split.replicates_heads(whole)
        return lax.psum(shard, split.heads) if is_partial else shard

    return jax.tree.map(finish, shards, results)
