"""Scores and ranks blocks. Where queries are few, it splits the keys and merges the lists."""

import jax
import jax.numpy as jnp

from jax_msa.cuda import filtering, support, tuning
from jax_msa.cuda.filtering import Rule
from jax_msa.cuda.key_major.plan import check_rows, pad
from jax_msa.cuda.runtime.kernel import Fresh, Kernel, Tiled
from jax_msa.kernels.abi import PANEL_BYTES, ROWS
from jax_msa.primitives import Candidates, Visibility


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
    check_rows(index_query, index_key)
    rule = Rule(block_size, count, init_blocks, local_blocks)
    if filtering.may_pay(index_query, index_key, rule):
        return filtering.top_blocks(index_query, index_key, visibility, rule, score_all)
    return score_all(index_query, index_key, visibility, rule)


def score_all(
    index_query: jax.Array, index_key: jax.Array, visibility: Visibility, rule: Rule
) -> Candidates:
    block_size, count, init_blocks, local_blocks = rule
    batch, queries, heads, size = index_query.shape
    _, keys, key_heads, _ = index_key.shape
    itemsize, heads_per_key = index_query.dtype.itemsize, heads // key_heads
    size = max(size, PANEL_BYTES // itemsize)  # TMA widens the keys with zeros.

    rows, width = tuning.selection_tile(
        count, size, itemsize, support.target().instruction == "wgmma"
    )
    packed_heads, options = 1, dict[str, int | str]()
    if queries * heads_per_key <= rows:  # One read of the keys can serve all their heads.
        packed_heads = heads_per_key
        rows = max(ROWS, 1 << (queries * heads_per_key - 1).bit_length())
    elif support.target().tcgen05:
        rows, width = tuning.tcgen05_selection_tile(count, block_size)
        options["instruction"] = "tcgen05"
    ctas = batch * -(-queries // rows) * heads // packed_heads
    splits = tuning.selection_splits(
        ctas, rows, queries, keys, block_size, support.multiprocessors()
    )

    options |= {
        "row_bytes": size * itemsize,
        "block_size": block_size,
        "count": count,
        "rows": rows,
        "width": min(width, block_size),
    }
    shape = batch, queries, heads
    adjacent_keys = block_size if key_heads == 1 else 1
    streamed_run = adjacent_keys * index_key.shape[3] if rows == ROWS else 0
    best = Kernel("select", index_query.dtype, options)(
        (ctas, splits, 1),
        index_query=pad(index_query, 3, size, 0),
        index_key=Tiled(index_key, index_key.shape, (1, block_size, 1), streamed_run),
        start=visibility.start,
        position=visibility.position,
        queries=queries,
        keys=keys,
        heads=heads,
        heads_per_key=heads_per_key,
        packed_heads=packed_heads,
        init_blocks=init_blocks,
        local_blocks=local_blocks,
        scores=Fresh((*shape, splits * count), jnp.float32),
        blocks=Fresh((*shape, splits * count), jnp.int32),
    )
    if splits > 1:
        best = Kernel("merge_lists", index_query.dtype, {"count": count})(
            (batch * queries * heads, 1, 1),
            list_scores=best["scores"],
            list_blocks=best["blocks"],
            splits=splits,
            scores=Fresh((*shape, count), jnp.float32),
            blocks=Fresh((*shape, count), jnp.int32),
        )
    return Candidates(best["scores"], best["blocks"])
