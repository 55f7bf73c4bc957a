"""Attention a tile of queries at a time: alone in warm-up, otherwise after the key-major kernel.

`split` gives each tile the blocks that many of its tokens selected. The key-major kernel turns the
other edges into partial outputs, which the query-major kernel folds into its own result.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.cuda import support, tuning
from jax_msa.cuda.key_major.branch import LOG2_E, Branch, key_windows
from jax_msa.cuda.key_major.plan import pad
from jax_msa.cuda.key_major.work_list import Round, seen_keys, span_records
from jax_msa.cuda.runtime.kernel import Argument, Fresh, Kernel, Tiled
from jax_msa.kernels import abi
from jax_msa.primitives import Visibility


def attend_densely(
    query: jax.Array, key: jax.Array, value: jax.Array, visibility: Visibility, scale: float
) -> tuple[jax.Array, jax.Array]:
    batch, queries, heads, _ = query.shape
    keys, tokens = key.shape[1], jnp.arange(0, queries, abi.TILE_ROWS, dtype=jnp.int32)
    start, last = lax.optimization_barrier(  # Stops XLA from constant-folding these arrays.
        (jnp.clip(visibility.start, 0, keys), jnp.clip(visibility.position, -1, keys - 1))
    )

    def by_tile(array: jax.Array, fill: int) -> jax.Array:
        return pad(array, 1, len(tokens) * abi.TILE_ROWS, fill).reshape(batch, len(tokens), -1)

    origin = by_tile(start, keys).min(2) & -abi.DENSE_WINDOW
    record = abi.TileRecord(
        batch=jnp.arange(batch, dtype=jnp.int32)[:, None],
        token=tokens[None],
        tokens=jnp.minimum(queries - tokens, abi.TILE_ROWS)[None],
        index_head=jnp.int32(0),
        key_limit=seen_keys(visibility, keys)[:, None],
        origin=origin,
        windows=jnp.maximum((by_tile(last, -1).max(2) - origin) // abi.DENSE_WINDOW + 1, 0),
        slots=jnp.int32(0),
    )
    results = attend_tiles(
        (query, key, value),
        scale,
        window=abi.DENSE_WINDOW,
        group=1,
        parts=heads,
        round_tiles=origin.size,
        start=start,
        last=last,
        tiles=jnp.stack(jnp.broadcast_arrays(*record), axis=-1),
        round=jnp.int32(0),
        out=Fresh(query.shape, query.dtype),
    )
    return results["out"], rows_by_token(results["lse"], 1, batch)[:, :queries]


def partial_outputs(
    main: Branch, work: Round, value: jax.Array, scale: float
) -> dict[str, jax.Array]:
    """The `partials` and the `partial_lse` of a round's edges, from the key-major kernel."""
    return main.stream(
        "forward",
        work,
        query=main.rows(main.query),
        key=main.windows(main.key),
        value=main.windows(value),
        scale=scale * LOG2_E,
        partials=main.partials(),
        partial_lse=Fresh(main.per_edge(main.group), jnp.float32),
    )


def split_selection(
    main: Branch, blocks: jax.Array, visibility: Visibility, last: jax.Array
) -> dict[str, jax.Array]:
    """The arrays that `abi.TileRecord` describes."""
    plan, tokens = main.plan, abi.tile_tokens(main.group)
    spans, slots = plan.padded_spans, plan.blocks_per_query
    tiles = spans * -(-plan.span_length // tokens)
    least_tokens = math.ceil(tuning.SHARED_FRACTION * tokens)
    most_windows = tokens * slots // least_tokens
    options = {"block_size": plan.block_size, "group": main.group}
    return Kernel("split", main.query.dtype, options)(
        (-(-tiles // abi.SPLIT_WARPS), 1, 1),
        blocks=blocks,
        start=visibility.start,
        last=last,
        spans=span_records(plan, seen_keys(visibility, plan.keys)),
        tile_count=tiles,
        queries=plan.queries,
        index_heads=plan.index_heads,
        blocks_per_query=slots,
        span_length=plan.span_length,
        round_spans=plan.round_spans,
        parts=main.parts,
        least_tokens=least_tokens,
        most_windows=most_windows,
        tiles=Fresh((tiles, len(abi.TileRecord._fields)), jnp.int32),
        shared_windows=Fresh((tiles, most_windows, abi.shared_window_words(main.group)), jnp.int32),
        partial_counts=Fresh((tiles, tokens), jnp.int32),
        ranges=Fresh((spans, slots, plan.span_length), jnp.int32),
    )


def tile_operands(
    operands: tuple[jax.Array, jax.Array, jax.Array], scale: float, window: int, group: int
) -> dict[str, Argument]:
    """The arguments by which a query-major kernel reads the query, the key and the value."""
    query, key, value = operands
    heads = query.shape[2] // group
    return {
        "query": Tiled(query, query.shape, (1, abi.tile_tokens(group), group)),
        "key": key_windows(key, window),
        "value": key_windows(value, window),
        "queries": query.shape[1],
        "heads": heads,
        "heads_per_key": heads // key.shape[2],
        "scale": scale * LOG2_E,
    }


def attend_tiles(
    operands: tuple[jax.Array, jax.Array, jax.Array],
    scale: float,
    *,
    window: int,
    group: int,
    parts: int,
    round_tiles: int,
    **arguments: Argument,
) -> dict[str, jax.Array]:
    """Launches the query-major kernel on one round's tiles."""
    query = operands[0]
    options = {"head_size": query.shape[3], "window": window, "group": group}
    return Kernel("query_major", query.dtype, options)(
        (min(round_tiles * parts, support.multiprocessors()), 1, 1),
        **tile_operands(operands, scale, window, group),
        round_tiles=round_tiles,
        parts=parts,
        lse=Fresh((round_tiles, parts, abi.TILE_ROWS), jnp.float32),
        **arguments,
    )


def rows_by_token(rows: jax.Array, group: int, runs: int) -> jax.Array:
    """`[tiles, parts, TILE_ROWS]` as `[runs, tokens, parts * group]`, for equal runs of tiles."""
    tiles, parts, _ = rows.shape
    tokens = abi.tile_tokens(group)
    rows = rows[..., : tokens * group].reshape(tiles, parts, tokens, group)
    return rows.swapaxes(1, 2).reshape(runs, -1, parts * group)
