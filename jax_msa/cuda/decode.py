"""Attention for a few queries: a thread block for each selected block, and no work list."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jax_msa.cuda.key_major.branch import LOG2_E, key_windows
from jax_msa.cuda.key_major.plan import check_count
from jax_msa.cuda.runtime.kernel import Fresh, Kernel
from jax_msa.kernels.abi import COMBINE_CHANNELS, DECODE_COMBINE_THREADS
from jax_msa.primitives import Visibility


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    blocks: jax.Array,
    visibility: Visibility,
    block_size: int,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    batch, queries, query_heads, size = query.shape
    _, keys, key_heads, _ = key.shape
    _, _, index_heads, slots = blocks.shape
    heads, rows = max(index_heads, key_heads), batch * queries * query_heads
    check_count(query, rows * slots, "partial outputs")
    partials = Kernel("decode", query.dtype, {"head_size": size, "block_size": block_size})(
        (batch * queries * heads, slots, 1),
        query=query,
        key=replace(key_windows(key, block_size), streamed_run=size),
        value=replace(key_windows(value, block_size), streamed_run=size),
        blocks=blocks,
        start=visibility.start,
        position=visibility.position,
        queries=queries,
        keys=keys,
        heads=heads,
        heads_per_key=heads // key_heads,
        parts=heads // index_heads,
        group=query_heads // heads,
        scale=scale * LOG2_E,
        partials=Fresh((rows, slots, size), query.dtype),
        partial_lse=Fresh((rows, slots), jnp.float32),
    )
    results = Kernel("decode_combine", query.dtype, {"head_size": size})(
        (-(-rows * size // (COMBINE_CHANNELS * DECODE_COMBINE_THREADS)), 1, 1),
        **partials,
        rows=rows,
        slots=slots,
        out=Fresh(query.shape, query.dtype),
        lse=Fresh(query.shape[:3], jnp.float32),
    )
    return results["out"], results["lse"]
