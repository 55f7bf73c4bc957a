"""Where a call's arrays lie on the mesh, and where its tokens stand in the whole sequence."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_msa.core.context_parallel.shards import Shards
from jax_msa.core.documents import document_starts, visibility_of
from jax_msa.core.operands import Operands, Result, as_array
from jax_msa.core.options import MAX_LENGTH
from jax_msa.core.promotion import usual_promotion
from jax_msa.core.sharding.explicit_mesh import align, sharded_like
from jax_msa.manual_axes import varying_like
from jax_msa.parallel import ContextParallel
from jax_msa.primitives import Visibility


class Placed(NamedTuple):
    """A call's arrays, split over the mesh as the primitives need them."""

    operands: Operands
    visibility: Visibility
    key_count: int  # Of the whole sequence.


def place(operands: Operands, visibility: Visibility | None, shards: Shards | None) -> Placed:
    """Reshards the operands to follow the queries, and finds the `visibility` if there is none."""
    # Inside a `shard_map` the caller, and not this call, has cut the sequence into shards.
    operands = align(operands, () if shards is None or shards.manual else shards.axes)
    query, key = operands.leading
    query_count, key_count = (_whole_length(each, shards) for each in (query, key))
    if max(query_count, key_count) > MAX_LENGTH:
        raise ValueError(
            f"context_parallel joins the shards into {max(query_count, key_count)} tokens; "
            f"the limit is 2**24 = {MAX_LENGTH}."
        )
    if visibility is None:
        numbers = jnp.broadcast_to(_token_numbers(query, shards), query.shape[:2])
        numbers = sharded_like(numbers, query, whole_rows=True)
        ids = None if operands.segment_ids is None else _whole_rows(operands.segment_ids, shards)
        visibility = visibility_of(numbers, query_count, key_count, operands.query_offset, ids)
    visibility = Visibility(*(sharded_like(each, query) for each in visibility))
    return Placed(*varying_like((operands, visibility), operands, visibility), key_count)


def as_given(result: Result, query: jax.Array) -> Result:
    """`result`, split as the caller's `query` was. The selection keeps the split of its heads."""
    moved = jax.tree.map(lambda a: sharded_like(a, query), result._replace(block_indices=None))
    return moved._replace(block_indices=result.block_indices)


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
    starts = document_starts(_whole_rows(ids, shards))
    return numbers - (starts if shards is None else starts[:, numbers])


def _whole_length(array: jax.Array, shards: Shards | None) -> int:
    """The length of the sequence of which `array` holds all or a shard."""
    return array.shape[1] if shards is None else shards.whole_length(array.shape[1])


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
