"""A `ContextParallel` applied to the mesh at hand: where tokens stand, and how to move them."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jax_msa.manual_axes import Axes, as_axes, mesh_of
from jax_msa.parallel import ContextParallel, unzigzag, zigzag


@dataclasses.dataclass(frozen=True)
class Shards:
    """The shards of a sequence, numbered as `lax.axis_index(axes)` numbers them."""

    parallel: ContextParallel
    sizes: tuple[int, ...]  # Of each of `axes`.
    mesh_order: Axes  # `axes`, in the order in which the mesh has them.
    # Whether the caller's arrays are one shard, as in `shard_map`, or the whole sequence.
    manual: bool
    on_vmap_axis: bool = False

    @classmethod
    def of(cls, parallel: ContextParallel | None, arrays: Any) -> "Shards | None":
        """None if there is nothing to exchange."""
        if parallel is None:
            return None
        mesh, axes = mesh_of(arrays), as_axes(parallel.axis_name)
        positions = {name: n for n, name in enumerate(mesh.axis_names)}
        mesh_order = tuple(sorted(axes, key=lambda name: positions.get(name, -1)))
        if _are_bound(axes):
            sizes, on_vmap_axis = tuple(map(lax.axis_size, axes)), not positions.keys() >= set(axes)
            return cls(parallel, sizes, mesh_order, manual=True, on_vmap_axis=on_vmap_axis)
        if not (set(axes) <= set(mesh.auto_axes) or set(axes) <= set(mesh.explicit_axes)):
            found = "no mesh is in use" if mesh.empty else f"the mesh is {mesh}"
            raise ValueError(
                f"context_parallel names the axis {parallel.axis_name!r}, but {found}. Call under "
                "jax.set_mesh with a mesh that has it, or inside a jax.shard_map over it. Several "
                "axes must be all auto, all explicit or all manual."
            )
        sizes = tuple(mesh.shape[name] for name in axes)
        return cls(parallel, sizes, mesh_order, manual=False) if math.prod(sizes) > 1 else None

    @property
    def axes(self) -> Axes:
        return as_axes(self.parallel.axis_name)

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    @property
    def runs(self) -> int:
        """How many runs of consecutive tokens a shard holds."""
        return 2 if self.parallel.layout == "zigzag" else 1

    def whole_length(self, length: int) -> int:
        """The length of the sequence, given that of a caller's array. It must split evenly."""
        if not self.manual and length % (self.count * self.runs):
            raise ValueError(
                f"context_parallel cuts the sequence into {self.count * self.runs} equal pieces, "
                f"but it has {length} tokens; pad it to a multiple of that."
            )
        if length % self.runs:
            raise ValueError(
                f"context_parallel has layout 'zigzag', but a shard holds {length} tokens; "
                "pad the sequence to a multiple of twice the number of shards."
            )
        return length * self.count if self.manual else length

    def run_length(self, length: int) -> int:
        """The tokens of a run, given the length of a caller's array."""
        return self.whole_length(length) // (self.count * self.runs)

    def token_numbers(self, length: int) -> jax.Array:
        """The place in the sequence of each token of a caller's array, `[length]` int32."""
        run_length = self.run_length(length)
        stored = jnp.arange(length, dtype=jnp.int32) + (self.index() * length if self.manual else 0)
        if self.runs == 1:
            return stored
        shard, is_late = stored // (2 * run_length), stored // run_length % 2 == 1
        run = jnp.where(is_late, 2 * self.count - 1 - shard, shard)
        return run * run_length + stored % run_length

    def in_true_order(self, array: jax.Array, shards: int) -> jax.Array:
        """`[B, tokens, ...]` of `shards` consecutive shards, sorted by place in the sequence."""
        return unzigzag(array, shards) if self.runs == 2 and shards > 1 else array

    def in_shard_order(self, array: jax.Array, shards: int) -> jax.Array:
        """The inverse of `in_true_order`."""
        return zigzag(array, shards) if self.runs == 2 and shards > 1 else array

    # The rest is for code that runs on one shard, with `axes` bound.

    def index(self) -> jax.Array:
        return lax.axis_index(self.axes)

    def run_starts(self, first: jax.Array, shards: int, length: int) -> list[jax.Array]:
        """Where the runs begin that `shards` shards from `first` on, of `length` tokens, make."""
        if self.runs == 1:
            return [first * length]
        return [run * (length // 2) for run in (first, 2 * self.count - first - shards)]

    def send(self, tree: Any, destination: Callable[[int], int]) -> Any:
        """What this shard receives when each shard `i` sends `tree` to shard `destination(i)`."""
        # `ppermute` numbers the devices in the mesh's order, whatever the order of its axes.
        order = [self.axes.index(name) for name in self.mesh_order]
        devices = np.argsort(np.arange(self.count).reshape(self.sizes).transpose(order), axis=None)
        pairs = [(i, destination(i) % self.count) for i in range(self.count)]
        return lax.ppermute(tree, self._wide(self.mesh_order), devices[np.array(pairs)].tolist())

    def gather(self, array: jax.Array, group: int) -> jax.Array:
        """The tokens of this shard's group of `group` consecutive shards, in their true order."""
        if group == 1:
            return array
        axes, groups = self._collective(group)
        if groups and self.on_vmap_axis:  # `vmap` has no collectives over a part of its axis.
            by_group = lax.all_gather(array, axes).reshape(-1, group, *array.shape)
            by_group = lax.collapse(jnp.moveaxis(by_group, 1, 2), 2, 4)
            gathered = jnp.take(by_group, self.index() // group, axis=0, mode="clip")
        else:
            gathered = lax.all_gather(array, axes, axis=1, tiled=True, axis_index_groups=groups)
        return self.in_true_order(gathered, group)

    def scatter(self, gathered: jax.Array, group: int) -> jax.Array:
        """The transpose of `gather`: this shard's part of the sum over its group."""
        if group == 1:
            return gathered
        axes, groups = self._collective(group)
        if groups and self.on_vmap_axis:
            sums = lax.all_gather(gathered, axes).reshape(-1, group, *gathered.shape).sum(axis=1)
            sums = jax.vmap(lambda each: self.in_shard_order(each, group))(sums)
            by_shard = jnp.concatenate(jnp.split(sums[:, None], group, axis=3), axis=1)
            return jnp.take(lax.collapse(by_shard, 0, 2), self.index(), axis=0, mode="clip")

        def scatter(array: jax.Array) -> jax.Array:
            return lax.psum_scatter(
                array, axes, scatter_dimension=1, tiled=True, axis_index_groups=groups
            )

        gathered = self.in_shard_order(gathered, group)
        sharding = jax.typeof(gathered).sharding
        if not sharding.mesh.explicit_axes:
            return scatter(gathered)
        # JAX cannot lower `psum_scatter` while any axis of the mesh is explicit.
        explicit = sharding.mesh.explicit_axes
        return jax.sharding.auto_axes(scatter, axes=explicit, out_sharding=sharding.spec)(gathered)

    def stack(self, array: jax.Array) -> jax.Array:
        """Every shard's `array`, along a new first axis."""
        return lax.all_gather(array, self._wide(self.axes)) if self.count > 1 else array[None]

    def _collective(self, group: int) -> tuple[Axes, list[list[int]] | None]:
        """The axes and `axis_index_groups` of a collective within each group of shards."""
        for first in range(len(self.axes)):
            if math.prod(self.sizes[first:]) == group:
                return self._wide(self.axes[first:]), None
        return self._wide(self.axes), np.arange(self.count).reshape(-1, group).tolist()

    def _wide(self, axes: Axes) -> Axes:
        """Without those of size 1, over which JAX may refuse a collective."""
        return tuple(name for name in axes if self.sizes[self.axes.index(name)] > 1)

    def with_axes_bound(self, function: Callable[[], Any]) -> Any:
        """`function()`, even in a backward rule, where `vmap` has forgotten its axis's name."""
        if _are_bound(self.axes):
            return function()
        sizes: list[tuple[Hashable, int]] = list(zip(self.axes, self.sizes, strict=True))
        jaxpr, results = jax.make_jaxpr(function, axis_env=sizes, return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(results), jaxpr_as_fun(jaxpr)())


def _are_bound(axes: Axes) -> bool:
    # Not `lax.axis_size`: under a setting that MaxText makes, it answers for any axis of size 1.
    try:
        jax.eval_shape(lambda: lax.axis_index(axes))
    except NameError:
        return False
    return True
