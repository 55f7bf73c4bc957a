"""From segment ids and offsets to what each query sees. All is relative to the whole sequence."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.primitives import Visibility


def visibility_of(
    numbers: jax.Array,
    query_count: int,
    key_count: int,
    query_offset: jax.Array | None,
    segment_ids: jax.Array | None,
) -> Visibility:
    """For the queries with these `numbers`, `[B, T]`. One past the last key stands at that key."""
    position = numbers
    if query_offset is not None:
        position = jnp.clip(position + query_offset[:, None], -1, key_count - 1)
    elif query_count != key_count:
        position = jnp.maximum(position + (key_count - query_count), -1)
    if segment_ids is None:
        return Visibility(jnp.zeros_like(position), position)
    starts = document_starts(segment_ids)
    start = jnp.take_along_axis(starts, jnp.maximum(position, 0), axis=1, mode="clip")
    return Visibility(start, position)


def document_starts(segment_ids: jax.Array) -> jax.Array:
    """For each token, the first token of its document, `[B, S]` int32."""
    previous = jnp.concatenate([segment_ids[:, :1], segment_ids[:, :-1]], axis=1)
    numbers = jnp.arange(segment_ids.shape[1], dtype=jnp.int32)
    return lax.cummax(jnp.where(segment_ids != previous, numbers, 0), axis=1)
