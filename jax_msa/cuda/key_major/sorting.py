"""Sorting and searching rows of integers, in forms that XLA runs quickly on a GPU."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.cuda import tuning


def stable_order(numbers: jax.Array, count: int) -> jax.Array:
    """The places that sort each row of `numbers`, which are from 0 up to `count`."""
    row = lax.broadcasted_iota(jnp.uint32, numbers.shape, 0)
    place = lax.broadcasted_iota(jnp.int32, numbers.shape, 1)
    # One flat, stable sort of unsigned keys is what XLA hands to its radix sort.
    order = row * jnp.uint32(count) + numbers.astype(jnp.uint32)
    if len(numbers) * count <= 2**16:  # The radix sort then makes half the passes.
        order = order.astype(jnp.uint16)
    return lax.sort_key_val(order.ravel(), place.ravel(), is_stable=True)[1].reshape(numbers.shape)


def count_below(ascending: jax.Array, limits: jax.Array) -> jax.Array:
    """How many entries of each row are less than each of that row's `limits`.

    This is a search with 16 branches at each level, which takes a few kernels and no loop.
    `jnp.searchsorted` fails in a `shard_map` that leaves auto axes over (jax 0.11.2).
    """
    if ascending.size * limits.shape[1] <= tuning.MOST_COMPARISONS:
        return (ascending[:, None] < limits[..., None]).sum(2, dtype=jnp.int32)
    (rows, size), count = ascending.shape, jnp.zeros_like(limits, jnp.int32)
    for shift in reversed(range(0, size.bit_length(), 4)):
        ends = count[..., None] + (jnp.arange(1, 16, dtype=jnp.int32) << shift)
        last = jnp.take_along_axis(ascending, ends.reshape(rows, -1) - 1, 1, mode="clip")
        is_below = (ends <= size) & (last.reshape(ends.shape) < limits[..., None])
        count += is_below.sum(2, dtype=jnp.int32) << shift
    return count
