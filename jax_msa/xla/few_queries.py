"""Selection and attention for the few queries of a decoding step, as a handful of large operations.

Selection multiplies the queries with all the index keys at once. Attention gathers each query's
blocks. Neither sorts queries into tiles, which pays only when many of them share a block.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.manual_axes import varying_like
from jax_msa.primitives import Candidates, Visibility
from jax_msa.xla import candidates
from jax_msa.xla.rows import count_up, read, wide_dtype

MAX_QUERIES = 8
MAX_GATHERED_KEYS = 2**16  # for one batch row and index head, over all its queries
MAX_GATHERED_ELEMENTS = 2**27  # of keys, in a whole call: 1 GiB with their values, in float32

# The most index keys in one product. A longer array is read a window at a time, and only as far as
# the queries see: it may be a cache that is mostly empty, or that holds other layers too. A loop's
# iteration is cheap on a CPU, while a GPU waits for the host in each.
CPU_WINDOW = 2**12  # for each batch row
ACCELERATOR_WINDOW = 2**18  # for all rows together


def can_select(index_query: jax.Array, index_key: jax.Array, block_size: int) -> bool:
    if jax.export.is_symbolic_dim(index_key.shape[0]):  # The window's size depends on the batch.
        return False
    fits_window = block_size <= min(index_key.shape[1], CPU_WINDOW // 2)
    return index_query.shape[1] <= MAX_QUERIES and fits_window


def can_attend(blocks: jax.Array, key: jax.Array, block_size: int) -> bool:
    batch, queries, index_heads, slots = blocks.shape
    if jax.export.is_symbolic_dim(batch):  # Nothing bounds what it would gather.
        return False
    _, key_count, kv_heads, channels = key.shape
    gathered = queries * slots * min(block_size, key_count)
    elements = batch * max(index_heads, kv_heads) * gathered * channels
    fits = gathered <= MAX_GATHERED_KEYS and elements <= MAX_GATHERED_ELEMENTS
    return queries <= MAX_QUERIES and fits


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
    key_count = index_key.shape[1]
    bounds = candidates.candidate_range(
        visibility, key_count, block_size, init_blocks, local_blocks
    )
    operands = index_query, index_key, visibility.start, *bounds
    rank = functools.partial(_rank, block_size=block_size, count=count)
    if key_count <= CPU_WINDOW:
        return rank(*operands, window=CPU_WINDOW)
    return lax.platform_dependent(
        *operands,
        cpu=functools.partial(rank, window=CPU_WINDOW),
        default=functools.partial(
            rank, window=max(ACCELERATOR_WINDOW // len(index_key), CPU_WINDOW)
        ),
    )


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    blocks: jax.Array,
    visibility: Visibility,
    *,
    block_size: int,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    """See `Primitives.attend`.

    Axes in the products: batch `b`, index head `h`, query `t`, the index head's KV heads `c`, their
    query heads `g`, selected block `n`, its keys `w`, and channels `d`.
    """
    batch, length, index_heads, _ = blocks.shape
    _, key_count, kv_heads, _ = key.shape
    start, position = (each[:, None, :, None, None] for each in visibility)
    blocks = blocks.swapaxes(1, 2)[..., None]
    first_key = start + blocks * block_size
    keys = jnp.maximum(first_key, 0) + count_up(min(block_size, key_count))  # [B, h, t, n, w]
    end = jnp.minimum(jnp.minimum(first_key + block_size, position + 1), key_count)
    attended = (blocks >= 0) & (keys < end)

    def gather(array: jax.Array) -> jax.Array:
        """`[B, h, t, n, w, c, d]`, with zeros for the unseen keys, which may hold NaN."""
        by_head = array.reshape(batch, key_count, min(kv_heads, index_heads), -1, array.shape[3])
        rows = read(by_head, jnp.where(attended, keys, key_count).reshape(batch, index_heads, -1))
        return rows.reshape(*keys.shape, *by_head.shape[3:])

    own_kv_heads = max(1, kv_heads // index_heads)
    queries = query.reshape(batch, length, index_heads, own_kv_heads, -1, query.shape[3])
    products = jnp.einsum("bthcgd,bhtnwcd->bhtcgnw", queries.astype(wide_dtype(query)), gather(key))
    logits = jnp.where(attended[:, :, :, None, None], products * scale, -jnp.inf)
    row_max = logits.max(axis=(-2, -1))
    weights = jnp.exp(logits - jnp.where(row_max == -jnp.inf, 0, row_max)[..., None, None])
    row_sum = weights.sum(axis=(-2, -1))
    # One product for each block, summed afterwards, spreads the work over more of a GPU.
    out = jnp.einsum("bhtcgnw,bhtnwcd->bhtcngd", weights, gather(value)).sum(axis=4)
    out = (out / jnp.where(row_sum == 0, 1, row_sum)[..., None]).astype(query.dtype)
    lse = (row_max + jnp.log(row_sum)).astype(jnp.float32)
    shape = query.shape[:3]
    return out.swapaxes(1, 2).reshape(*shape, -1), lse.swapaxes(1, 2).reshape(shape)


def _rank(
    index_query: jax.Array,
    index_key: jax.Array,
    start: jax.Array,
    first: jax.Array,
    last: jax.Array,
    *,
    block_size: int,
    count: int,
    window: int,
) -> Candidates:
    """The best of each query's blocks from `first` to `last`, reading `window` keys at a time."""
    key_count = index_key.shape[1]

    def scored(keys: jax.Array, start: jax.Array, first: jax.Array, last: jax.Array) -> Candidates:
        scores, blocks = _block_scores(index_query, keys, start, block_size)
        is_candidate = (first[..., None, None] <= blocks) & (blocks <= last[..., None, None])
        scores = jnp.where(is_candidate, scores, -jnp.inf)
        return Candidates(scores, jnp.broadcast_to(blocks, scores.shape))

    best = candidates.no_candidates((*index_query.shape[:3], count))
    best = varying_like(best, index_query, index_key, start, last)
    if key_count <= window:
        return candidates.keep_best(best, scored(index_key, start, first, last))

    # Step `n` scores the blocks that begin in its `stride` keys, and so end within its window.
    stride = window - block_size
    lowest = jnp.where(first <= last, start + first * block_size, key_count).min(axis=1)
    highest = jnp.where(first <= last, start + last * block_size, -block_size).max(axis=1)

    def rank_window(step: jax.Array, best: Candidates) -> Candidates:
        begin = (lowest + step * stride)[:, None]
        origin = jnp.clip(begin, 0, key_count - window)
        read_window = functools.partial(lax.dynamic_slice_in_dim, slice_size=window)
        keys = jax.vmap(read_window)(index_key, origin[:, 0])
        first_here = jnp.maximum(first, -((start - begin) // block_size))
        last_here = jnp.minimum(last, (begin + stride - 1 - start) // block_size)
        return candidates.keep_best(best, scored(keys, start - origin, first_here, last_here))

    return lax.fori_loop(jnp.int32(0), jnp.max(highest - lowest) // stride + 1, rank_window, best)


def _block_scores(
    index_query: jax.Array, keys: jax.Array, start: jax.Array, block_size: int
) -> Candidates:
    """Scores `[B, T, Hi, N]` and ids `[B, T, 1, N]` of all the blocks that overlap `keys`.

    `start`, `[B, T]`, is where each query's document begins relative to `keys`.
    """
    batch, length, heads, channels = index_query.shape
    _, key_count, key_heads, _ = keys.shape
    products = jnp.einsum(
        "bthgd,bshd->bthgs",
        index_query.reshape(batch, length, key_heads, -1, channels),
        keys,
        preferred_element_type=wide_dtype(keys),
    ).reshape(batch, length, heads, key_count)

    # Shift each query's products so that its blocks begin at multiples of `block_size`.
    block_count = -(-(key_count - 1) // block_size) + 1
    padding = (block_size, block_count * block_size - key_count)
    padded = jnp.pad(products, ((0, 0), (0, 0), (0, 0), padding), constant_values=-jnp.inf)
    shift = functools.partial(lax.dynamic_slice_in_dim, slice_size=block_count * block_size, axis=1)
    aligned = jax.vmap(jax.vmap(shift))(padded, block_size - -start % block_size)
    scores = candidates.block_maxima(aligned.reshape(batch, length, heads, -1, block_size))
    return Candidates(scores, (-start // block_size)[..., None, None] + count_up(block_count))
