"""Rows of block ids: selecting them, and putting them in order.

Short rows are ordered by comparing all pairs, which fuses into a few passes where a sort would not.
"""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_msa.core.operands import Operands
from jax_msa.core.options import Options
from jax_msa.core.remat import CONTEXT, SELECTION
from jax_msa.core.sharding.explicit_mesh import sharded_like
from jax_msa.primitives import Primitives, Visibility

LONGEST_COMPARED_ROW = 32  # For longer rows, XLA writes the table of comparisons to memory.
UNSORTED_QUERIES = 16
"""Sorted rows help many queries find the blocks that they share. Decoding skips the sort."""


def blocks_to_attend(
    primitives: Primitives,
    operands: Operands,
    visibility: Visibility,
    options: Options,
    key_count: int,
) -> tuple[jax.Array, jax.Array]:
    """The blocks to attend to, and the same in rows as long as the caller asked for.

    The first are no more than the keys can fill, so that a huge `top_k_blocks` costs nothing.
    """
    existing = -(-key_count // options.block_size)
    if operands.block_indices is not None:
        count = operands.block_indices.shape[-1]
        blocks = _accept_blocks(operands.block_indices, visibility, options.block_size)
        blocks = blocks[..., :existing]
    elif (count := options.top_k_blocks) >= existing:
        blocks = _visible_blocks(operands.index_query, visibility, options.block_size, existing)
    else:
        index_query, index_key = operands.index_query, operands.index_key
        blocks = _choose_blocks(primitives, index_query, index_key, visibility, options)
        if blocks.shape[1] <= UNSORTED_QUERIES:
            blocks = _named_selection(blocks)
            return blocks, _padded(ascending(blocks), count)
        blocks = ascending(blocks)
    blocks = _named_selection(blocks)
    return blocks, _padded(blocks, count)


def _named_selection(blocks: jax.Array) -> jax.Array:
    return checkpoint_name(checkpoint_name(blocks, SELECTION), CONTEXT)


def _visible_blocks(
    index_query: jax.Array, visibility: Visibility, block_size: int, existing: int
) -> jax.Array:
    """The selection when there is room for every block, so that none needs a score."""
    blocks = jnp.arange(existing, dtype=jnp.int32)
    blocks = jnp.where(blocks <= _own_block(visibility, block_size), blocks, -1)
    return _for_each_query(blocks, index_query)


def _choose_blocks(
    primitives: Primitives,
    index_query: jax.Array,
    index_key: jax.Array,
    visibility: Visibility,
    options: Options,
) -> jax.Array:
    """The forced blocks and the best of the rest, `[B, T, Hi, top_k_blocks]`, in no order."""
    own = _own_block(visibility, options.block_size)
    parts = []
    # No part may be empty. JAX moves what no layer changes out of a `scan` over layers, and XLA
    # (jax 0.11.2) crashes on an empty array that so passes from one `shard_map` to another.
    if options.init_blocks:
        first = jnp.arange(options.init_blocks, dtype=jnp.int32)
        parts.append(jnp.where(first <= own - options.local_blocks, first, -1))
    parts.append(own - jnp.arange(options.local_blocks, dtype=jnp.int32))
    if options.scored_blocks:
        candidates = primitives.top_blocks(
            _for_scoring(index_query, options),
            _for_scoring(index_key, options),
            visibility,
            block_size=options.block_size,
            count=options.scored_blocks,
            init_blocks=options.init_blocks,
            local_blocks=options.local_blocks,
        )
        parts.append(candidates.blocks)
    parts = [_for_each_query(part, index_query) for part in parts]
    return jnp.maximum(jnp.concatenate(parts, axis=-1), -1)


def _for_each_query(blocks: jax.Array, index_query: jax.Array) -> jax.Array:
    """`blocks` as `[B, T, Hi, ids]`, on the devices of `index_query`."""
    # `jit` forgets the devices of an operand that nothing reads. XLA later folds these zeros away.
    zeros = 0 * jnp.isnan(index_query[..., :1]).astype(jnp.int32)
    blocks = jnp.broadcast_to(blocks, (*index_query.shape[:3], blocks.shape[-1]))
    return sharded_like(blocks, index_query) + zeros


def _accept_blocks(block_indices: jax.Array, visibility: Visibility, block_size: int) -> jax.Array:
    """A caller's ids in order, without those that are negative, future or repeated."""
    blocks = jnp.where(block_indices <= _own_block(visibility, block_size), block_indices, -1)
    if blocks.shape[-1] > LONGEST_COMPARED_ROW:
        blocks = jnp.sort(blocks)
        repeated = repeats_in_sorted(blocks)
    else:
        repeated = repeats(blocks)
    return ascending(jnp.where(repeated, -1, blocks))


def _padded(blocks: jax.Array, count: int) -> jax.Array:
    """Rows of ids, lengthened to `count` with -1."""
    widths = [(0, 0)] * 3 + [(0, count - blocks.shape[-1])]
    return jnp.pad(blocks, widths, constant_values=-1) if count > blocks.shape[-1] else blocks


def repeats(blocks: jax.Array) -> jax.Array:
    """Which ids also stand earlier in their row, by comparing all pairs."""
    places = jnp.arange(blocks.shape[-1])
    same = blocks[..., None] == blocks[..., None, :]
    return jnp.any(same & (places < places[:, None]), axis=-1)


def repeats_in_sorted(blocks: jax.Array) -> jax.Array:
    """`repeats` for sorted rows, of any length."""
    return (blocks == jnp.roll(blocks, 1, axis=-1)) & (jnp.arange(blocks.shape[-1]) > 0)


def _own_block(visibility: Visibility, block_size: int) -> jax.Array:
    """`[B, T, 1, 1]`; negative for a query before the first key."""
    return ((visibility.position - visibility.start) // block_size)[:, :, None, None]


def _for_scoring(array: jax.Array, options: Options) -> jax.Array:
    """`array` in `selection_dtype`, saturating.

    It is not rescaled: a scale taken from the data would let one token change another's score.
    """
    array = jax.lax.stop_gradient(array)
    if options.selection_dtype is None or array.dtype == options.selection_dtype:
        return array
    largest = float(jnp.finfo(options.selection_dtype).max)
    return jnp.clip(array, -largest, largest).astype(options.selection_dtype)


def ascending(blocks: jax.Array) -> jax.Array:
    """Distinct ids in ascending order, followed by -1 for each negative one."""
    places = jnp.arange(blocks.shape[-1], dtype=jnp.int32)
    unsigned = jnp.maximum(blocks, -1).astype(jnp.uint32)  # -1 becomes the greatest
    if len(places) > LONGEST_COMPARED_ROW:
        return jnp.sort(unsigned).astype(jnp.int32)
    # The tables are reduced over their rows, which takes XLA's GPU kernels a tenth of the time.
    rank = jnp.sum(unsigned[..., None] < unsigned[..., None, :], axis=-2, dtype=jnp.int32)
    # Not a constant -1, which JAX would move out of a `scan` as an array of the table's size.
    padding = jnp.minimum(unsigned.astype(jnp.int32), -1)[..., None]
    placed = jnp.where(rank[..., None] == places, blocks[..., None], padding)
    return placed.max(axis=-2, initial=-1)
