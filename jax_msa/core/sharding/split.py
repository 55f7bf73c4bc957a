"""Batch and head sharding under plain `jit`: each device runs its own share, with no gathers.

Neither a custom call nor a loop over a work list can be partitioned by XLA, so `explicit_mesh` and
`auto_mesh` cut the shares. This is what they have in common.

Arrays are `[*batch, length, H, ...]`: each enclosing `vmap` adds a batch axis.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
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


def mesh_of(tree: Any) -> AbstractMesh:
    """The mesh in use, or else the one that the arrays were placed on."""
    current = jax.sharding.get_abstract_mesh()
    meshes = current, *(jax.typeof(array).sharding.mesh for array in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), current)


def in_shard_map(
    function: Callable[..., Any], arrays: Any, mesh: AbstractMesh, split: Split, axes: Axes
) -> Any:
    """The primitive's results. Over those of `axes` that split nothing, the work is repeated."""
    unsharded = jax.tree.map(lambda a: result_like(a.shape, a.dtype, a), arrays)
    results = jax.eval_shape(function, *unsharded)
    return jax.shard_map(
        on_share(lambda *shares: function(*varying_like(shares, shares)), results, split),
        mesh=mesh,
        in_specs=jax.tree.map(split.spec, arrays),
        out_specs=jax.tree.map(split.spec, results),
        axis_names=set(axes),
    )(*arrays)


def on_share(function: Callable[..., Any], results: Any, split: Split) -> Callable[..., Any]:
    """A result with one head is the gradient of a key that head shards share: sum it."""

    def finish(share: jax.Array, whole: Any) -> jax.Array:
        return lax.psum(share, split.heads) if split.heads and split.shares_heads(whole) else share

    return lambda *arrays: jax.tree.map(finish, function(*arrays), results)
