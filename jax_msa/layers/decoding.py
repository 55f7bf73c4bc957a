"""One decoding call: where its tokens go in the cache, and which cached keys each of them sees.

All of this takes time in proportion to the new tokens, and none in proportion to the capacity.
"""

import dataclasses
import functools
import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_msa.core.promotion import usual_promotion
from jax_msa.layers.cache import CACHED_HEADS, GAP, StackedCache, sharded_as
from jax_msa.layers.options import LayerOptions
from jax_msa.layers.parameters import head_shapes
from jax_msa.layers.projections import Heads
from jax_msa.primitives import Visibility


class Placement(NamedTuple):
    """Of the tokens of one call; `[B, T]` unless stated."""

    is_real: jax.Array  # comes before the row's padding
    is_stored: jax.Array  # is real, and fits in the cache
    positions: jax.Array  # its count within its document, for RoPE
    visibility: Visibility  # in the cache's arrays; a stored token is written at its `position`
    documents: jax.Array  # [B, T, 2], for `StackedCache.documents`
    cache_index: jax.Array  # [B, layers], `StackedCache.index` after the call


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PlacedCache(StackedCache):
    """A cache that has counted a call's tokens in all its layers, and lacks only their heads."""

    placement: Placement  # in the first layer


def place_once(
    options: LayerOptions, cache: StackedCache, x: jax.Array, lengths: jax.Array
) -> PlacedCache:
    """Spare each layer the work of `place`, where all hold the same tokens of one document."""
    placement = place(options, cache, 0, x, lengths, None)
    index = jnp.broadcast_to(placement.cache_index[:, :1], cache.index.shape)
    return PlacedCache(index, cache.heads, cache.documents, placement)


def place(
    options: LayerOptions,
    cache: StackedCache,
    layer_idx: ArrayLike | None,
    x: jax.Array,
    lengths: jax.Array | None,
    segment_ids: jax.Array | None,
) -> Placement:
    """Check a call's arguments, and place the tokens of `x` after those that each row has."""
    if isinstance(cache, PlacedCache):
        start, position = cache.placement.visibility
        layer_start = _checked_layer(layer_idx, cache.index.shape[1]) * (cache.capacity + GAP)
        offset = jnp.where(position >= 0, layer_start, 0)
        return cache.placement._replace(visibility=Visibility(offset + start, offset + position))
    batch, length, _ = x.shape
    _check_fit(options, cache, batch, length)
    return _place(
        cache.index,
        cache.documents,
        _checked_layer(layer_idx, cache.index.shape[1]),
        None if lengths is None else _checked_lengths(lengths, batch),
        None if segment_ids is None else _checked_ids(segment_ids, batch, length),
        length,
        cache.capacity,
    )


def extend(cache: StackedCache, placement: Placement, heads: Heads) -> StackedCache:
    """The cache with the new tokens' `heads`."""
    position = placement.visibility.position
    past_the_end = cache.documents.shape[1] + jnp.arange(position.shape[1], dtype=jnp.int32)[None]
    at = jnp.where(placement.is_stored, position, past_the_end)
    if not isinstance(cache, PlacedCache):
        cache = cache.advance(at, placement.documents, placement.cache_index)
    return cache.store(at, heads)


def follow_keys(cache: StackedCache, heads: Heads) -> StackedCache:
    """On an explicit mesh, the cache split as the new tokens' `heads` are."""
    return StackedCache(
        sharded_as(cache.index, heads["key"], 1),
        {name: sharded_as(stored, heads[name]) for name, stored in cache.heads.items()},
        sharded_as(cache.documents, heads["key"], 1),
    )


def mask_unstored(result: jax.Array, placement: Placement) -> jax.Array:
    """`result`, `[B, T, ...]`, with 0 for padding and NaN for a token that did not fit."""
    trailing = tuple(range(2, result.ndim))
    is_real, is_stored = (
        sharded_as(jnp.broadcast_to(jnp.expand_dims(each, trailing), result.shape), result)
        for each in (placement.is_real, placement.is_stored)
    )
    return jnp.where(is_stored, result, jnp.where(is_real, jnp.nan, jnp.zeros_like(result)))


@functools.partial(jax.jit, static_argnames=("length", "capacity"))
@usual_promotion()
def _place(
    index: jax.Array,
    documents: jax.Array,
    layer: jax.Array,
    lengths: jax.Array | None,
    ids: jax.Array | None,
    length: int,
    capacity: int,
) -> Placement:
    is_layer = jnp.arange(index.shape[1], dtype=jnp.int32) == layer
    layer_start = layer * (capacity + GAP)
    before = lax.dynamic_index_in_dim(index, layer, axis=1)  # [B, 1], like `after` and `last`
    after = before + (length if lengths is None else jnp.clip(lengths, 0, length)[:, None])
    tokens = before + jnp.arange(length, dtype=jnp.int32)
    # A traced `layer_idx` that names no layer stores nothing, and so gives NaN.
    last = jnp.where(is_layer.any(), jnp.minimum(after, capacity), 0) - 1
    is_stored = tokens <= last

    previous = sharded_as(layer_start + jnp.clip(before - 1, 0, capacity - 1), documents, 1)
    document = jnp.take_along_axis(documents, previous[..., None], axis=1, mode="clip")
    previous_id, start = jnp.moveaxis(jnp.where(before[..., None] > 0, document, 0), -1, 0)
    if ids is None:
        ids, start = (jnp.broadcast_to(each, tokens.shape) for each in (previous_id, start))
    else:
        changes = ids != jnp.roll(ids, 1, axis=1)
        ids = ids.astype(jnp.int32)
        begins = jnp.where(tokens == before, ids != previous_id, changes) & is_stored
        start = lax.cummax(jnp.where(begins, tokens, start), axis=1)

    # A token that is not stored stands at the row's last stored one. So no query reaches what lies
    # beyond that, which an earlier request may have left full of NaN.
    offset = jnp.where(last >= 0, layer_start, 0)
    return Placement(
        is_real=tokens < after,
        is_stored=is_stored,
        positions=tokens - start,
        visibility=Visibility(offset + start, offset + jnp.minimum(tokens, last)),
        documents=jnp.stack([sharded_as(ids, start), start], axis=-1),
        cache_index=jnp.where(is_layer, after, index),
    )


def _check_fit(options: LayerOptions, cache: StackedCache, batch: int, length: int) -> None:
    if not isinstance(cache, StackedCache):
        raise TypeError(f"cache must come from make_stacked_cache, but got {type(cache).__name__}")
    needed = {name: shape for name, shape in head_shapes(options).items() if name in CACHED_HEADS}
    held = {name: array.shape[2:] for name, array in cache.heads.items()}
    if held != needed:
        raise ValueError(f"the cache has the heads {held}, but this layer needs {needed}")
    rows = len(cache.index)
    if batch != rows or length > cache.capacity:
        raise ValueError(
            f"x has {batch} rows of {length} tokens, but the cache has {rows} rows of at most "
            f"{cache.capacity}; make a cache that fits"
        )


def _checked_layer(layer_idx: ArrayLike | None, layers: int) -> jax.Array:
    if layer_idx is None and layers == 1:
        layer_idx = 0
    if isinstance(layer_idx, numbers.Integral):
        is_valid = 0 <= int(layer_idx) < layers
    else:
        is_scalar = isinstance(layer_idx, jax.Array) and layer_idx.shape == ()
        is_valid = is_scalar and jnp.issubdtype(jnp.result_type(layer_idx), jnp.integer)
    if not is_valid:
        raise ValueError(
            f"layer_idx must be an integer from 0 to {layers - 1}, but got {layer_idx!r}"
        )
    return jnp.asarray(layer_idx, jnp.int32)


def _checked_lengths(lengths: jax.Array, batch: int) -> jax.Array:
    lengths = jnp.asarray(lengths)
    if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(
            f"lengths must be {batch} integers, one for each row of x, but got "
            f"{lengths.dtype}{list(lengths.shape)}"
        )
    return lengths.astype(jnp.int32)


def _checked_ids(segment_ids: jax.Array | np.ndarray, batch: int, length: int) -> jax.Array:
    ids = jnp.asarray(segment_ids)
    if ids.shape != (batch, length) or not jnp.isdtype(ids.dtype, ("bool", "integral")):
        raise ValueError(
            f"segment_ids must be [{batch}, {length}] integers, one for each token of x, but got "
            f"{ids.dtype}{list(ids.shape)}"
        )
    # The cache keeps 32 bits of an id, to compare with the next call's first.
    if isinstance(segment_ids, np.ndarray) and (segment_ids.astype(ids.dtype) != segment_ids).any():
        raise ValueError("segment_ids must fit in 32 bits when decoding")
    return ids
