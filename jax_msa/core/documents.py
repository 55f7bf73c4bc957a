"""From segment ids and offsets to what each query sees."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.core.context_parallel.positions import gather_sequence, shard_count, token_numbers
from jax_msa.core.operands import Operands, as_array
from jax_msa.core.options import MAX_LENGTH
from jax_msa.core.promotion import usual_promotion
from jax_msa.core.sharding.explicit_mesh import sharded_like
from jax_msa.manual_axes import varying_like
from jax_msa.parallel import ContextParallel
from jax_msa.primitives import Visibility


def visibility_of(operands: Operands, parallel: ContextParallel | None) -> Visibility:
    """Relative to the whole sequence. A query past the last key stands at the last key."""
    query, key = operands.leading
    batch, length = query.shape[:2]
    query_count, key_count = (shard_count(parallel) * each.shape[1] for each in (query, key))
    if max(query_count, key_count) > MAX_LENGTH:
        raise ValueError(
            f"context_parallel joins the shards into {max(query_count, key_count)} tokens; "
            f"the limit is 2**24 = {MAX_LENGTH}."
        )
    position = sharded_like(
        jnp.broadcast_to(token_numbers(parallel, length), (batch, length)), query
    )
    if operands.query_offset is not None:
        position = jnp.clip(position + operands.query_offset[:, None], -1, key_count - 1)
    elif query_count != key_count:
        position = jnp.maximum(position + (key_count - query_count), -1)
    if operands.segment_ids is None:
        start = jnp.zeros_like(position)
    else:
        starts = _document_starts(gather_sequence(operands.segment_ids, parallel))
        start = jnp.take_along_axis(starts, jnp.maximum(position, 0), axis=1, mode="clip")
    return varying_like(Visibility(start, position), operands)


@usual_promotion()
def token_positions(
    x: jax.Array,
    segment_ids: jax.typing.ArrayLike | None = None,
    context_parallel: ContextParallel | None = None,
) -> jax.Array:
    """Each token's count within its document, `[B, T]` int32, for `x` `[B, T, ...]`."""
    shard_count(context_parallel)  # a clear error if its axis is not bound
    numbers = token_numbers(context_parallel, x.shape[1])
    if segment_ids is None:
        return jnp.broadcast_to(numbers, x.shape[:2])
    ids = as_array("segment_ids", segment_ids)
    if ids.shape != x.shape[:2]:
        raise ValueError(f"segment_ids has shape {ids.shape}; it must be [B, T] = {x.shape[:2]}.")
    starts = _document_starts(gather_sequence(ids, context_parallel))
    return numbers - (starts if context_parallel is None else starts[:, numbers])


def _document_starts(segment_ids: jax.Array) -> jax.Array:
    """For each token, the first token of its document, `[B, S]` int32."""
    previous = jnp.concatenate([segment_ids[:, :1], segment_ids[:, :-1]], axis=1)
    numbers = jnp.arange(segment_ids.shape[1], dtype=jnp.int32)
    return lax.cummax(jnp.where(segment_ids != previous, numbers, 0), axis=1)
