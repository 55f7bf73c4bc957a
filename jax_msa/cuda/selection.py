"""Scores and ranks blocks in one kernel."""

import jax
import jax.numpy as jnp

from jax_msa.cuda import support
from jax_msa.cuda.key_major.plan import check_rows
from jax_msa.cuda.runtime.kernel import Fresh, Kernel, Tiled
from jax_msa.kernels.abi import NO_DOCUMENT, PANEL_BYTES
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
    index_query, index_key = _fill_panel(index_query), _fill_panel(index_key)
    batch, queries, heads, size = index_query.shape
    _, keys, key_heads, _ = index_key.shape
    check_rows(index_query, index_key)
    tokens, width = _tile(count, block_size, index_query.dtype.itemsize)

    start, position = visibility
    first = jnp.maximum(init_blocks, -start // block_size)
    last = jnp.minimum(
        (position - start) // block_size - local_blocks, (keys - 1 - start) // block_size
    )
    padding = (0, 0), (0, -queries % tokens)
    starts = jnp.pad(
        jnp.where(first <= last, start, NO_DOCUMENT), padding, constant_values=NO_DOCUMENT
    )

    options = {
        "row_bytes": size * index_query.dtype.itemsize,
        "block_size": block_size,
        "count": count,
        "tokens": tokens,
        "width": width,
    }
    best = Kernel("select", index_query.dtype, options)(
        (starts.size // tokens * heads, 1, 1),
        index_query=index_query,
        index_key=Tiled(index_key, (batch, keys, key_heads * size), (1, block_size)),
        starts=starts,
        lasts=jnp.pad(last, padding),
        queries=queries,
        keys=keys,
        heads=heads,
        heads_per_key=heads // key_heads,
        init_blocks=init_blocks,
        scores=Fresh((batch, queries, heads, count), jnp.float32),
        blocks=Fresh((batch, queries, heads, count), jnp.int32),
    )
    return Candidates(best["scores"], best["blocks"])


def _tile(count: int, block_size: int, itemsize: int) -> tuple[int, int]:
    """The most queries, and keys at a time, that fit in registers beside lists of `count`."""
    crowding = (count > 16) + (count > 32)
    if support.target()[1] == "wgmma":
        tokens, width = [(256, 128), (128, 128), (128, 64)][crowding]
    else:  # `mma.sync` needs registers for the keys too, and more still to widen FP8.
        tokens, width = 128, [128, 64, 32][2 if itemsize == 1 else crowding]
    return tokens, min(width, block_size)


def _fill_panel(array: jax.Array) -> jax.Array:
    """Pads rows of 64 one-byte channels with zeros, to the least that the kernel takes."""
    missing = max(0, PANEL_BYTES // array.dtype.itemsize - array.shape[-1])
    return jnp.pad(array, [(0, 0)] * 3 + [(0, missing)])
