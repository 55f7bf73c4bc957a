"""Block scores with a running top-k, for a bucket of one document's queries at a time."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.manual_axes import varying_like
from jax_msa.primitives import Candidates, Visibility
from jax_msa.xla import few_queries
from jax_msa.xla.candidates import block_maxima, candidate_range, keep_best, no_candidates
from jax_msa.xla.rows import NO_LABEL, count_up, for_each_bucket, read, take, write

BUCKET_QUERIES = 256
KEYS_PER_STEP = 512


def top_blocks(
    index_query: jax.Array,
    index_key: jax.Array,
    visibility: Visibility,
    *,
    block_size: int,
    count: int,
    init_blocks: int,
    local_blocks: int,
) -> Candidates:
    """See `Primitives.top_blocks`."""
    if few_queries.can_select(index_query, index_key, block_size):
        return few_queries.top_blocks(
            index_query,
            index_key,
            visibility,
            block_size=block_size,
            count=count,
            init_blocks=init_blocks,
            local_blocks=local_blocks,
        )
    batch, query_count, heads, _ = index_query.shape
    key_count = index_key.shape[1]
    operands = index_query, index_key, visibility
    size = min(query_count, BUCKET_QUERIES)
    width = min(block_size, key_count)
    blocks_per_step = max(1, min(KEYS_PER_STEP, key_count) // width)

    # `[B, 1, T]`, since one list of rows serves all heads.
    bounds = candidate_range(visibility, key_count, block_size, init_blocks, local_blocks)
    start, first, last = (each[:, None] for each in (visibility.start, *bounds))

    def rank_bucket(result: Candidates, start: jax.Array, rows: jax.Array) -> Candidates:
        queries = read(index_query[:, :, None], rows)
        lowest = take(first, rows[..., :1])
        highest = jnp.where(rows < query_count, take(last, rows), -1)

        def rank_more(step: jax.Array, best: Candidates) -> Candidates:
            blocks = lowest + step * blocks_per_step + count_up(blocks_per_step)
            scores = _block_scores(queries, index_key, start + blocks * block_size, block_size)
            blocks = blocks[:, :, None, None]
            scores = jnp.where(blocks <= highest[..., None, None], scores, -jnp.inf)
            return keep_best(best, Candidates(scores, jnp.broadcast_to(blocks, scores.shape)))

        steps = jnp.max(highest - lowest) // blocks_per_step + 1
        best = varying_like(no_candidates((batch, 1, size, heads, count)), operands)
        best = lax.fori_loop(jnp.int32(0), steps, rank_more, best)
        return Candidates(*map(write, result, (rows, rows), best))

    result = varying_like(no_candidates((batch, query_count, 1, heads, count)), operands)
    documents = jnp.where(first <= last, start, NO_LABEL)[..., None]
    scores, blocks = for_each_bucket(documents, size, rank_bucket, result)
    return Candidates(scores[:, :, 0], blocks[:, :, 0])


def _block_scores(
    queries: jax.Array, index_key: jax.Array, first_keys: jax.Array, block_size: int
) -> jax.Array:
    """Scores `[B, 1, R, Hi, N]` of the blocks that begin at `first_keys` `[B, 1, N]`."""
    batch, _, size, heads, channels = queries.shape
    _, key_count, key_heads, _ = index_key.shape
    keys = jnp.maximum(first_keys, 0)[..., None] + count_up(min(block_size, key_count))
    # A block that is partly at hand repeats its last key, which leaves its maximum alone.
    keys = jnp.minimum(keys, jnp.minimum(first_keys + block_size, key_count)[..., None] - 1)
    products = jnp.einsum(
        "brhgd,bwhd->brhgw",
        queries.reshape(batch, size, key_heads, -1, channels),
        read(index_key[:, :, None], keys.reshape(batch, 1, -1))[:, 0],
    ).reshape(batch, 1, size, heads, *keys.shape[2:])
    return block_maxima(products)
