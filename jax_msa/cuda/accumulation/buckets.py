"""Sorts a ring's items by visit and owner, once for all visits. See `abi.Buckets`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.cuda.key_major.sorting import count_below, stable_order
from jax_msa.kernels import abi
from jax_msa.primitives import Route


class RingBuckets(NamedTuple):
    """`abi.Buckets` for every visit."""

    items: jax.Array
    starts: jax.Array
    first_buckets: jax.Array
    """`[lists, visits + 1]`: each visit's first bucket, and then the end of the last visit's."""

    def of_visit(self, number: jax.Array) -> abi.Buckets[jax.Array]:
        bounds = lax.dynamic_slice_in_dim(self.first_buckets, number, 2, axis=1)
        return abi.Buckets(self.items, self.starts, bounds)


def locate(route: Route, first_keys: jax.Array, used: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The visit that brings each block, and what to add to a key's number for its place there.

    `first_keys` count in the whole sequence. Their leading axis is the batch, or has it merged in
    as its major part. A block that is not `used` gets the number after the last visit's.
    """
    run = jnp.where(used, first_keys, 0) // route.run_length
    visit, origin = (
        jnp.take_along_axis(table, run.reshape(len(table), -1), 1, mode="promise_in_bounds")
        for table in (route.visit, route.origin)
    )
    visit, origin = visit.reshape(run.shape), origin.reshape(run.shape)
    return jnp.where(used, visit, route.visits), origin - run * route.run_length


def sort_into_buckets(visit: jax.Array, visits: int) -> tuple[RingBuckets, jax.Array]:
    """From each item's visit, `[lists, owners, items of an owner]`, or `visits` if it has none.

    An item is given as its place in its flattened list. The second result is each visit's first
    item, and then the end of the last visit's, `[lists, visits + 1]`.
    """
    lists, owners, owned = visit.shape
    size, visit = owners * owned, visit.reshape(lists, -1)
    items = stable_order(visit, visits + 1)
    visit = jnp.take_along_axis(visit, items, 1, mode="promise_in_bounds")
    opens = _differs_from_previous(visit) | _differs_from_previous(items // owned)
    opened = jnp.cumsum(opens, axis=1, dtype=jnp.int32)  # Up to each item, its own bucket included.

    row, place = (lax.broadcasted_iota(jnp.int32, (lists, size), axis) for axis in range(2))
    bucket = jnp.where(opens, opened - 1, size + 1)  # Out of bounds, and so dropped.
    starts = jnp.full_like(items, size, shape=(lists, size + 1))
    starts = starts.at[row, bucket].set(place, mode="drop")

    numbers = jnp.broadcast_to(jnp.arange(visits + 1, dtype=jnp.int32), (lists, visits + 1))
    first_items = count_below(visit, numbers)
    before = jnp.take_along_axis(opened, first_items - 1, 1, mode="clip")
    return RingBuckets(items, starts, jnp.where(first_items > 0, before, 0)), first_items


def _differs_from_previous(array: jax.Array) -> jax.Array:
    return array != jnp.pad(array[:, :-1], [(0, 0), (1, 0)], constant_values=-1)
