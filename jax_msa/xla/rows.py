"""Gathering and scattering rows of `[B, length, H, ...]` arrays, and looping over buckets of rows.

Each batch row and index head has a list of row numbers of its own, `[B, H, R]`. A number past the
end is *idle* padding: it reads zeros and writes nothing. A list's numbers are distinct, so no two
writes collide, and the result is repeatable on every platform.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.manual_axes import varying_like

State = TypeVar("State")

NO_LABEL = 2**31 - 1
_DISTINCT: dict[str, Any] = {"mode": "drop", "unique_indices": True, "wrap_negative_indices": False}


def count_up(length: int) -> jax.Array:
    """`0 .. length - 1` as int32, with or without `jax_enable_x64`."""
    return jnp.arange(length, dtype=jnp.int32)


def wide_dtype(array: jax.Array) -> jnp.dtype:
    """The dtype in which to compute on `array`: float32, or float64 if it has that already."""
    return jnp.dtype(jnp.float64 if array.dtype == jnp.float64 else jnp.float32)


def idle_unless(active: jax.Array, rows: jax.Array, length: int) -> jax.Array:
    """`rows` where `active`, and distinct numbers from `length` on elsewhere."""
    return jnp.where(active, rows, length + count_up(rows.shape[-1]))


def _index(array: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The index for `array.at`. If `array` has fewer heads than `rows`, each serves several."""
    batch, index_heads, _ = rows.shape
    head = count_up(index_heads) // (index_heads // array.shape[2])
    return count_up(batch)[:, None, None], rows, head[:, None]


def read(array: jax.Array, rows: jax.Array) -> jax.Array:
    """The rows `[B, H, R, ...]` of `array`, widened."""
    flat = array.reshape(*array.shape[:3], -1)  # more axes can make XLA copy the whole array
    picked = flat.at[_index(array, rows)].get(mode="clip", wrap_negative_indices=False)
    picked = jnp.where(rows[..., None] < array.shape[1], picked.astype(wide_dtype(array)), 0)
    return picked.reshape(*rows.shape, *array.shape[3:])


def write(array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """`array` with `rows` replaced by `values`."""
    return array.at[_index(array, rows)].set(values, **_DISTINCT)


def add(array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """`array` with `values` added to `rows`."""
    return array.at[_index(array, rows)].add(values, **_DISTINCT)


def take(array: jax.Array, indices: jax.Array) -> jax.Array:
    """The elements at `indices` `[B, H, R]` of `array` `[B, H or 1, N]`, clipped to its ends."""
    return jnp.take_along_axis(array, indices, axis=-1, mode="clip")


def for_each_bucket(
    labels: jax.Array,
    size: int,
    step: Callable[[State, jax.Array, jax.Array], State],
    state: State,
    may_join: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
) -> State:
    """Fold `step(state, label, rows)` over buckets of at most `size` rows that share a label.

    `labels` is `[B, H, T, K]`: up to `K` distinct labels for each row, and `NO_LABEL` in unused
    slots. All batch rows and heads advance together, each through its own labels in ascending
    order. `label` is `[B, H, 1]` and `rows` is `[B, H, size]`, all idle for one that has finished.
    The next rows in line join a bucket whatever their labels, as long as `may_join(label, rows)`.
    """
    batch, index_heads, length, _ = labels.shape
    owners = lax.broadcasted_iota(jnp.int32, labels.shape, 2).reshape(batch, index_heads, -1)
    queue, owners = lax.sort((labels.reshape(owners.shape), owners), num_keys=1)
    total = jnp.sum(queue != NO_LABEL, axis=-1, keepdims=True, dtype=jnp.int32)

    def advance(carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        done, state = carry
        next_up = done + count_up(size)
        ahead, rows = take(queue, next_up), take(owners, next_up)
        label = jnp.where(done < total, ahead[..., :1], 0)
        belongs = ahead == label
        if may_join is not None:
            belongs |= may_join(label, rows)
        end = jnp.where(belongs, done + size, next_up).min(axis=-1, keepdims=True)
        end = jnp.minimum(end, total)
        return end, step(state, label, idle_unless(next_up < end, rows, length))

    start = varying_like((jnp.zeros_like(total), state), labels)
    return lax.while_loop(lambda carry: jnp.any(carry[0] < total), advance, start)[1]
