"""Covering the attended pairs of queries and keys with tiles, each pair exactly once."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.manual_axes import varying_like
from jax_msa.primitives import Visibility
from jax_msa.xla.rows import NO_LABEL, State, count_up, for_each_bucket, idle_unless, take

TILE_QUERIES = 128
DENSE_TILE_KEYS = 256


class Tile(NamedTuple):
    """Row numbers as `jax_msa.xla.rows` has them. A key that no query here sees is idle."""

    queries: jax.Array  # [B, H, R]
    keys: jax.Array  # [B, H, W]
    attended: jax.Array  # [B, H, R, W] bool


def for_each_tile(
    step: Callable[[State, Tile], State],
    state: State,
    blocks: jax.Array | None,
    visibility: Visibility,
    *,
    index_heads: int,
    key_count: int,
    block_size: int,
) -> State:
    """Fold `step(state, tile)` over the selected blocks, or over all visible keys."""
    query_count = visibility.start.shape[1]
    start, position = visibility.start[:, None], visibility.position[:, None]

    def visit(state: State, first_key: jax.Array, queries: jax.Array, width: int) -> State:
        keys = jnp.maximum(first_key, 0) + count_up(min(width, key_count))
        at_hand = keys < jnp.minimum(first_key + width, key_count)
        attended = (
            (queries < query_count)[..., None]
            & at_hand[..., None, :]
            & (take(start, queries)[..., None] <= keys[..., None, :])
            & (keys[..., None, :] <= take(position, queries)[..., None])
        )
        keys = idle_unless(attended.any(axis=-2), keys, key_count)
        return step(state, Tile(queries, keys, attended))

    state = varying_like(state, blocks, visibility)
    if blocks is None:
        return _walk_visible(visit, state, start, position, index_heads, key_count)
    return _walk_selected(visit, state, blocks, start, position, key_count, block_size)


OnTile = Callable[[State, jax.Array, jax.Array, int], State]


def _walk_selected(
    visit: OnTile[State],
    state: State,
    blocks: jax.Array,
    start: jax.Array,
    position: jax.Array,
    key_count: int,
    block_size: int,
) -> State:
    """A tile is one block of keys and some of the queries that selected it.

    Where a document ends inside the block, the short ones that follow it share the tile.
    """
    _, query_count, _, slots = blocks.shape
    blocks = blocks.swapaxes(1, 2)
    first_key = start[..., None] + blocks * block_size
    at_hand = (blocks >= 0) & (first_key > -block_size) & (first_key < key_count)
    # A block has about `slots * block_size` queries, and its last tile is half empty.
    size = min(query_count, TILE_QUERIES, max(16, slots * block_size // 4))
    return for_each_bucket(
        jnp.where(at_hand, first_key, NO_LABEL),
        size,
        lambda state, first_key, queries: visit(state, first_key, queries, block_size),
        state,
        may_join=lambda first_key, queries: take(position, queries) < first_key + block_size,
    )


def _walk_visible(
    visit: OnTile[State],
    state: State,
    start: jax.Array,
    position: jax.Array,
    index_heads: int,
    key_count: int,
) -> State:
    """A tile is a run of queries and a run of the keys that they see."""
    batch, _, query_count = start.shape
    size = min(query_count, TILE_QUERIES)

    def visit_run(run: jax.Array, state: State) -> State:
        queries = jnp.broadcast_to(run * size + count_up(size), (batch, index_heads, size))
        first = jnp.maximum(take(start, queries).min(axis=-1, keepdims=True), 0)
        last = jnp.minimum(take(position, queries).max(axis=-1, keepdims=True), key_count - 1)
        return lax.fori_loop(
            jnp.int32(0),
            jnp.max(last - first) // DENSE_TILE_KEYS + 1,
            lambda n, state: visit(state, first + n * DENSE_TILE_KEYS, queries, DENSE_TILE_KEYS),
            state,
        )

    runs = -(-query_count // size)
    return cast(State, lax.fori_loop(jnp.int32(0), jnp.int32(runs), visit_run, state))
