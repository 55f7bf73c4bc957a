"""From segment ids and offsets to what each query sees."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.core.context_parallel.shards import Shards
from jax_msa.core.operands import Operands, as_array
from jax_msa.core.options import MAX_LENGTH
from jax_msa.core.promotion import usual_promotion
from jax_msa.core.sharding.explicit_mesh import sharded_like
from jax_msa.manual_axes import varying_like
from jax_msa.parallel import ContextParallel
from jax_msa.primitives import Visibility


def visibility_of(operands: Operands, shards: Shards | None) -> Visibility:
    """Relative to the whole sequence. A query past the last key stands at the last key."""
    query, key = operands.leading
    query_count, key_count = (whole_length(each, shards) for each in (query, key))
    if max(query_count, key_count) > MAX_LENGTH:
        raise ValueError(
            f"context_parallel joins the shards into {max(query_count, key_count)} tokens; "
            f"the limit is 2**24 = {MAX_LENGTH}."
        )
    position = jnp.broadcast_to(_token_numbers(query, shards), query.shape[:2])
    position = sharded_like(position, query, whole_rows=True)
    if operands.query_offset is not None:
        position = jnp.clip(position + operands.query_offset[:, None], -1, key_count - 1)
    elif query_count != key_count:
        position = jnp.maximum(position + (key_count - query_count), -1)
    if operands.segment_ids is None:
        start = jnp.zeros_like(position)
    else:
        starts = _document_starts(_whole_rows(operands.segment_ids, shards))
        start = jnp.take_along_axis(starts, jnp.maximum(position, 0), axis=1, mode="clip")
    return varying_like(Visibility(start, position), operands)


def whole_length(array: jax.Array, shards: Shards | None) -> int:
    """The length of the sequence of which `array` holds all or a shard."""
    return array.shape[1] if shards is None else shards.whole_length(array.shape[1])


@usual_promotion()
def token_positions(
    x: jax.Array,
    segment_ids: jax.typing.ArrayLike | None = None,
    context_parallel: ContextParallel | None = None,
) -> jax.Array:
    """Each token's count within its document, `[B, T]` int32, for `x` `[B, T, ...]`."""
    shards = Shards.of(context_parallel, x)
    numbers = _token_numbers(x, shards)
    if segment_ids is None:
        return jnp.broadcast_to(numbers, x.shape[:2])
    ids = as_array("segment_ids", segment_ids)
    if ids.shape != x.shape[:2]:
        raise ValueError(f"segment_ids has shape {ids.shape}; it must be [B, T] = {x.shape[:2]}.")
    starts = _document_starts(_whole_rows(ids, shards))
    return numbers - (starts if shards is None else starts[:, numbers])


def _token_numbers(array: jax.Array, shards: Shards | None) -> jax.Array:
    length = array.shape[1]
    return jnp.arange(length, dtype=jnp.int32) if shards is None else shards.token_numbers(length)


def _whole_rows(segment_ids: jax.Array, shards: Shards | None) -> jax.Array:
    """The ids of the whole sequence, in its true order."""
    if shards is None:
        return segment_ids
    if shards.manual:
        return shards.gather(segment_ids, shards.count)
    segment_ids = sharded_like(segment_ids, segment_ids, whole_rows=True)
    return shards.in_true_order(segment_ids, shards.count)


def _document_starts(segment_ids: jax.Array) -> jax.Array:
    """For each token, the first token of its document, `[B, S]` int32."""
    previous = jnp.concatenate([segment_ids[:, :1], segment_ids[:, :-1]], axis=1)
    numbers = jnp.arange(segment_ids.shape[1], dtype=jnp.int32)
    return lax.cummax(jnp.where(segment_ids != previous, numbers, 0), axis=1)
