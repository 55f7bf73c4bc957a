"""Attention, the index loss and their gradients, a tile at a time.

Axes in the products: batch `b`, index head `h`, its KV heads `c`, their query heads `g`, a tile's
queries `r` and keys `w`, and channels `d`. Where there is no index head, a KV head stands in.
"""

import functools

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy

from jax_msa.manual_axes import varying_like
from jax_msa.primitives import (
    FEW_QUERIES,
    Gradients,
    LossCotangent,
    LossTerms,
    OutputCotangent,
    Visibility,
)
from jax_msa.quarantine import finite, quarantine
from jax_msa.xla import few_queries
from jax_msa.xla.rows import add, read, wide_dtype, write
from jax_msa.xla.tiles import Tile, for_each_tile

# The running maximum, and the sum of exponentials relative to it.
Softmax = tuple[jax.Array, jax.Array]


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    blocks: jax.Array | None,
    visibility: Visibility,
    *,
    block_size: int,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    """See `Primitives.attend`."""
    if blocks is not None and few_queries.can_attend(blocks, key, block_size):
        return few_queries.attend(
            query, key, value, blocks, visibility, block_size=block_size, scale=scale
        )
    shape = query.shape[:-1]
    index_heads = key.shape[2] if blocks is None else blocks.shape[2]
    query = _split_queries(query, index_heads, key)

    def step(state: tuple[jax.Array, Softmax], tile: Tile) -> tuple[jax.Array, Softmax]:
        out, softmax = state
        k, v = _read_keys(key, tile), _read_keys(value, tile)
        if shape[1] <= FEW_QUERIES:
            k, v = quarantine(k, v)
        logits = _logits(read(query, tile.queries), k, tile, scale)
        softmax, weights, rescale = _online_softmax(softmax, tile, logits)
        added = jnp.einsum("bhrcgw,bhwcd->bhrcgd", weights, v)
        so_far = read(out, tile.queries) * rescale[..., None]
        return write(out, tile.queries, so_far + added), softmax

    dtype = wide_dtype(query)
    rows = query.shape[:-1]
    state = jnp.zeros((*rows, value.shape[-1]), dtype), _empty_softmax(rows, dtype)
    out, (row_max, row_sum) = for_each_tile(
        step,
        varying_like(state, query, key, value),
        blocks,
        visibility,
        index_heads=index_heads,
        key_count=key.shape[1],
        block_size=block_size,
    )
    out = (out / jnp.where(row_sum == 0, 1, row_sum)[..., None]).astype(query.dtype)
    lse = (row_max + jnp.log(row_sum)).astype(jnp.float32)
    return out.reshape(*shape, -1), lse.reshape(shape)


def loss_terms(
    query: jax.Array,
    key: jax.Array,
    lse: jax.Array,
    index_query: jax.Array,
    index_key: jax.Array,
    blocks: jax.Array | None,
    visibility: Visibility,
    *,
    block_size: int,
    scale: float,
    index_scale: float,
) -> LossTerms:
    """See `Primitives.loss_terms`."""
    index_heads = index_query.shape[2]
    query, lse = _split_queries(query, index_heads, key), _split_queries(lse, index_heads, key)
    State = tuple[jax.Array, jax.Array, Softmax]

    def step(state: State, tile: Tile) -> State:
        cross, mass, softmax = state
        logits = _logits(read(query, tile.queries), _read_keys(key, tile), tile, scale)
        teacher = _probabilities(logits, read(lse, tile.queries)).mean(axis=(3, 4))
        scores = _index_scores(
            read(index_query, tile.queries), read(index_key, tile.keys), tile, index_scale
        )
        terms = xlogy(teacher, teacher) - teacher * jnp.where(tile.attended, scores, 0)
        return (
            add(cross, tile.queries, terms.sum(axis=-1)),
            add(mass, tile.queries, teacher.sum(axis=-1)),
            _online_softmax(softmax, tile, scores)[0],
        )

    zeros = jnp.zeros(index_query.shape[:-1], wide_dtype(query))
    state = zeros, zeros, _empty_softmax(zeros.shape, zeros.dtype)
    cross, mass, (row_max, row_sum) = for_each_tile(
        step,
        varying_like(state, query, key, lse, index_query, index_key),
        blocks,
        visibility,
        index_heads=index_heads,
        key_count=key.shape[1],
        block_size=block_size,
    )
    terms = cross, mass, row_max + jnp.log(row_sum)
    return LossTerms(*(term.astype(jnp.float32) for term in terms))


def index_lse(
    index_query: jax.Array,
    index_key: jax.Array,
    blocks: jax.Array | None,
    visibility: Visibility,
    *,
    block_size: int,
    index_scale: float,
) -> jax.Array:
    """See `Primitives.index_lse`."""

    def step(softmax: Softmax, tile: Tile) -> Softmax:
        q, k = read(index_query, tile.queries), read(index_key, tile.keys)
        return _online_softmax(softmax, tile, _index_scores(q, k, tile, index_scale))[0]

    empty = _empty_softmax(index_query.shape[:-1], wide_dtype(index_query))
    row_max, row_sum = for_each_tile(
        step,
        varying_like(empty, index_query, index_key),
        blocks,
        visibility,
        index_heads=index_query.shape[2],
        key_count=index_key.shape[1],
        block_size=block_size,
    )
    return (row_max + jnp.log(row_sum)).astype(jnp.float32)


def gradients(
    query: jax.Array,
    key: jax.Array,
    lse: jax.Array,
    output: OutputCotangent | None,
    loss: LossCotangent | None,
    blocks: jax.Array | None,
    visibility: Visibility,
    *,
    block_size: int,
    scale: float,
    index_scale: float,
    deterministic: bool,
) -> Gradients:
    """See `Primitives.gradients`. They are always repeatable."""
    del deterministic
    if loss is not None:
        index_heads = loss.index_query.shape[2]
    else:
        index_heads = key.shape[2] if blocks is None else blocks.shape[2]
    split = functools.partial(_split_queries, index_heads=index_heads, key=key)
    queries, lse = split(query), split(lse)
    if output is not None:
        output = OutputCotangent(output.value, split(output.d_out), split(output.delta))
    State = dict[str, jax.Array]

    def step(sums: State, tile: Tile) -> State:
        q, k = read(queries, tile.queries), _read_keys(key, tile)
        weights = _probabilities(_logits(q, k, tile, scale), read(lse, tile.queries))
        parts: Contributions = {}
        if output is not None:
            parts |= _main_contributions(q, k, weights, output, tile, scale)
        if loss is not None:
            parts |= _index_contributions(weights.mean(axis=(3, 4)), loss, tile, index_scale)
        return {name: add(sums[name], rows, part) for name, (rows, part) in parts.items()}

    def zeros_per_index_head(like: jax.Array) -> jax.Array:
        return jnp.zeros((*like.shape[:2], index_heads, *like.shape[3:]), wide_dtype(like))

    operands: State = {}
    if output is not None:
        keys, values = _split_keys(key, index_heads), _split_keys(output.value, index_heads)
        operands |= {"query": queries, "key": keys, "value": values}
    if loss is not None:
        operands |= {"index_query": loss.index_query, "index_key": loss.index_key}
    sums = for_each_tile(
        step,
        varying_like(jax.tree.map(zeros_per_index_head, operands), query, key, lse, output, loss),
        blocks,
        visibility,
        index_heads=index_heads,
        key_count=key.shape[1],
        block_size=block_size,
    )
    result = Gradients(None, None, None, None, None)
    if output is not None:
        result = result._replace(
            query=sums["query"].astype(query.dtype).reshape(query.shape),
            key=_sum_index_heads(sums["key"], key),
            value=_sum_index_heads(sums["value"], output.value),
        )
    if loss is not None:
        result = result._replace(
            index_query=sums["index_query"].astype(loss.index_query.dtype),
            index_key=_sum_index_heads(sums["index_key"], loss.index_key),
        )
    return result


# For each operand, the rows that a tile touches and what it adds to their gradient.
Contributions = dict[str, tuple[jax.Array, jax.Array]]


def _main_contributions(
    q: jax.Array,
    k: jax.Array,
    weights: jax.Array,
    output: OutputCotangent,
    tile: Tile,
    scale: float,
) -> Contributions:
    d_out, delta = read(output.d_out, tile.queries), read(output.delta, tile.queries)[..., None]
    d_weights = jnp.einsum("bhrcgd,bhwcd->bhrcgw", d_out, _read_keys(output.value, tile))
    # A row's NaN must reach the keys that it attends to and no others, so it goes by the weights.
    attended = tile.attended[:, :, :, None, None]
    d_logits = jnp.where(attended, weights * (d_weights - delta) * scale, 0)
    weights = jnp.where(attended, jnp.where(jnp.isfinite(delta), weights, jnp.nan), 0)
    return {
        "query": (tile.queries, jnp.einsum("bhrcgw,bhwcd->bhrcgd", d_logits, k)),
        "key": (tile.keys, jnp.einsum("bhrcgw,bhrcgd->bhwcd", d_logits, finite(q))),
        "value": (tile.keys, jnp.einsum("bhrcgw,bhrcgd->bhwcd", weights, finite(d_out))),
    }


def _index_contributions(
    teacher: jax.Array, loss: LossCotangent, tile: Tile, scale: float
) -> Contributions:
    q, k = read(loss.index_query, tile.queries), read(loss.index_key, tile.keys)
    student = _probabilities(_index_scores(q, k, tile, scale), read(loss.index_lse, tile.queries))
    d_scores = (student - teacher) * read(loss.d_loss, tile.queries)[..., None] * scale
    d_scores = jnp.where(tile.attended, d_scores, 0)
    return {
        "index_query": (tile.queries, jnp.einsum("bhrw,bhwd->bhrd", d_scores, k)),
        "index_key": (tile.keys, jnp.einsum("bhrw,bhrd->bhwd", d_scores, finite(q))),
    }


def _split_keys(array: jax.Array, index_heads: int) -> jax.Array:
    """`[B, S, Hkv, D]` as `[B, S, h, c, D]`, where `h` is the lesser of `Hkv` and `index_heads`."""
    batch, length, heads, size = array.shape
    return array.reshape(batch, length, min(heads, index_heads), -1, size)


def _read_keys(array: jax.Array, tile: Tile) -> jax.Array:
    return read(_split_keys(array, tile.keys.shape[1]), tile.keys)


def _split_queries(array: jax.Array, index_heads: int, key: jax.Array) -> jax.Array:
    """`[B, T, Hq, ...]` as `[B, T, h, c, g, ...]`."""
    kv_heads = max(1, key.shape[2] // index_heads)
    return array.reshape(*array.shape[:2], index_heads, kv_heads, -1, *array.shape[3:])


def _sum_index_heads(gradient: jax.Array, operand: jax.Array) -> jax.Array:
    """The gradient of `operand`, from those of the index heads that share each of its heads."""
    return gradient.reshape(*operand.shape[:3], -1, operand.shape[3]).sum(axis=3)


def _logits(q: jax.Array, k: jax.Array, tile: Tile, scale: float) -> jax.Array:
    products = jnp.einsum("bhrcgd,bhwcd->bhrcgw", q, k)
    return jnp.where(tile.attended[:, :, :, None, None], products * scale, -jnp.inf)


def _index_scores(q: jax.Array, k: jax.Array, tile: Tile, scale: float) -> jax.Array:
    return jnp.where(tile.attended, jnp.einsum("bhrd,bhwd->bhrw", q, k) * scale, -jnp.inf)


def _probabilities(logits: jax.Array, lse: jax.Array) -> jax.Array:
    """`exp(logits - lse)`, and zeros in a row with no key."""
    return jnp.exp(logits - jnp.where(lse == -jnp.inf, 0, lse)[..., None])


def _empty_softmax(shape: tuple[int, ...], dtype: jnp.dtype) -> Softmax:
    return jnp.full(shape, -jnp.inf, dtype), jnp.zeros(shape, dtype)


def _online_softmax(
    softmax: Softmax, tile: Tile, logits: jax.Array
) -> tuple[Softmax, jax.Array, jax.Array]:
    """A step of online softmax. Also returns the tile's weights, and the earlier sums' factor."""
    row_maxes, row_sums = softmax
    earlier = read(row_maxes, tile.queries)
    row_max = jnp.maximum(earlier, logits.max(axis=-1))
    weights = _probabilities(logits, row_max)
    rescale = _probabilities(earlier[..., None], row_max)[..., 0]
    row_sum = read(row_sums, tile.queries) * rescale + weights.sum(axis=-1)
    softmax = write(row_maxes, tile.queries, row_max), write(row_sums, tile.queries, row_sum)
    return softmax, weights, rescale
