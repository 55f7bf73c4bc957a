"""Where the tokens of a context-parallel shard stand in the whole sequence."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jax_msa.parallel import ContextParallel, unzigzag, zigzag

AxisSizes = tuple[tuple[Hashable, int], ...]


def shard_count(parallel: ContextParallel | None) -> int:
    """The number of shards; 1 without context parallelism."""
    if parallel is None:
        return 1
    try:
        return lax.axis_size(parallel.axis_name)
    except NameError:
        raise ValueError(
            f"context_parallel names the axis {parallel.axis_name!r}, which is not bound here; "
            "call inside a jax.shard_map that splits the sequence over it."
        ) from None


def axis_sizes(parallel: ContextParallel) -> AxisSizes:
    """The name and size of each axis that splits the sequence, in the mesh's order."""
    shard_count(parallel)  # a clear error if they are not bound
    names = parallel.axis_name if isinstance(parallel.axis_name, tuple) else (parallel.axis_name,)
    places = {name: n for n, name in enumerate(jax.sharding.get_abstract_mesh().axis_names)}
    ordered = sorted(names, key=lambda name: places.get(name, -1))  # a `vmap` axis has no place
    return tuple((name, lax.axis_size(name)) for name in ordered)


def with_axes(sizes: AxisSizes, function: Callable[[], Any]) -> Any:
    """`function()`, with the axes bound even in a backward rule, where `vmap` forgets its name."""
    try:
        lax.axis_size(tuple(name for name, _ in sizes))
    except NameError:
        jaxpr, results = jax.make_jaxpr(function, axis_env=sizes, return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(results), jaxpr_as_fun(jaxpr)())
    return function()


def run_starts(parallel: ContextParallel, shard: jax.Array, length: int) -> list[jax.Array]:
    """Where each of the equal, unbroken runs among a shard's `length` tokens begins."""
    if parallel.layout == "contiguous":
        return [shard * length]
    if length % 2:
        raise ValueError(
            f"context_parallel has layout 'zigzag', but a shard holds {length} tokens; "
            "pad the sequence to a multiple of twice the number of shards."
        )
    return [piece * (length // 2) for piece in (shard, 2 * shard_count(parallel) - 1 - shard)]


def token_numbers(parallel: ContextParallel | None, length: int) -> jax.Array:
    """The place in the whole sequence of each of this shard's tokens, `[length]` int32."""
    if parallel is None:
        return jnp.arange(length, dtype=jnp.int32)
    starts = run_starts(parallel, lax.axis_index(parallel.axis_name), length)
    run = jnp.arange(length // len(starts), dtype=jnp.int32)
    return jnp.concatenate([start + run for start in starts])


def gather_sequence(array: jax.Array, parallel: ContextParallel | None) -> jax.Array:
    """The whole sequence in its true order, from each shard's `[B, length, ...]`."""
    if parallel is None:
        return array
    whole: jax.Array = lax.all_gather(array, parallel.axis_name, axis=1, tiled=True)
    return unzigzag(whole, shard_count(parallel)) if parallel.layout == "zigzag" else whole


def scatter_sequence(whole: jax.Array, parallel: ContextParallel) -> jax.Array:
    """The transpose of `gather_sequence`: this shard's part of the sum over shards."""
    if parallel.layout == "zigzag":
        whole = zigzag(whole, shard_count(parallel))

    def scatter(whole: jax.Array) -> jax.Array:
        return lax.psum_scatter(whole, parallel.axis_name, scatter_dimension=1, tiled=True)

    sharding = jax.typeof(whole).sharding
    if not any(sharding.spec):
        return scatter(whole)
    # JAX cannot lower `psum_scatter` on an array that explicit axes split.
    axes = sharding.mesh.explicit_axes
    return jax.sharding.auto_axes(scatter, axes=axes, out_sharding=sharding.spec)(whole)
