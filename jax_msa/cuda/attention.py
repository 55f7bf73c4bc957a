"""The forward pass of attention."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.cuda.key_major.branch import (
    LOG2_E,
    Branch,
    work_list,
)
from jax_msa.cuda.key_major.plan import check_rows
from jax_msa.cuda.key_major.work_list import Round, seen_keys
from jax_msa.cuda.runtime.kernel import Fresh, Kernel, Tiled
from jax_msa.kernels.abi import DENSE_TOKENS, DENSE_WINDOW
from jax_msa.primitives import Visibility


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
    if blocks is None:
        return _attend_densely(query, key, value, visibility, scale)
    edges = work_list(query, key, blocks.shape[2], blocks, visibility, block_size)
    main = Branch(edges.plan, query, key)

    def run(work: Round, results: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        edge_results = main.stream(
            "forward",
            work,
            query=main.rows(query),
            key=main.windows(key),
            value=main.windows(value),
            scale=scale * LOG2_E,
            partials=main.partials(),
            partial_lse=Fresh(main.per_edge(main.group), jnp.float32),
        )
        sums = main.combine(
            work,
            edge_results["partials"],
            results[0],
            partial_lse=edge_results["partial_lse"],
            lse=Fresh(lse_shape, jnp.float32),
        )
        return sums["out"], lax.dynamic_update_index_in_dim(results[1], sums["lse"], work.index, 0)

    plan = edges.plan
    lse_shape = plan.round_spans, plan.span_length, main.parts * main.group
    initial = lax.empty(query.shape, query.dtype), jnp.zeros((plan.rounds, *lse_shape), jnp.float32)
    out, lse = edges.fold(run, initial, query, key, value)
    return out, plan.by_token(lse).reshape(query.shape[:3])


def _attend_densely(
    query: jax.Array, key: jax.Array, value: jax.Array, visibility: Visibility, scale: float
) -> tuple[jax.Array, jax.Array]:
    batch, queries, heads, size = query.shape
    _, keys, key_heads, _ = key.shape
    check_rows(query, key)
    padding = (0, 0), (0, -queries % DENSE_TOKENS)
    firsts = jnp.pad(jnp.clip(visibility.start, 0, keys), padding, constant_values=keys)
    lasts = jnp.pad(jnp.clip(visibility.position, -1, keys - 1), padding, constant_values=-1)
    firsts, lasts = lax.optimization_barrier((firsts, lasts))  # Too large to fold.
    extents = jnp.broadcast_arrays(
        firsts.reshape(batch, -1, DENSE_TOKENS).min(2) & -DENSE_WINDOW,
        lasts.reshape(batch, -1, DENSE_TOKENS).max(2),
        seen_keys(visibility, keys)[:, None],
        jnp.int32(0),
    )
    results = Kernel("dense_forward", query.dtype, {"head_size": size})(
        (firsts.size // DENSE_TOKENS * heads, 1, 1),
        query=Tiled(query, (batch, queries, heads * size), (1, DENSE_TOKENS)),
        key=Tiled(key, (batch, keys, key_heads * size), (1, DENSE_WINDOW)),
        value=Tiled(value, (batch, keys, key_heads * size), (1, DENSE_WINDOW)),
        firsts=firsts,
        lasts=lasts,
        extents=jnp.stack(extents, axis=-1),
        queries=queries,
        heads=heads,
        heads_per_key=heads // key_heads,
        scale=scale * LOG2_E,
        out=Fresh(query.shape, query.dtype),
        lse=Fresh(query.shape[:3], jnp.float32),
    )
    return results["out"], results["lse"]
