"""The forward pass: attention, and the index loss's sums."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.cuda.branch import LOG2_E, Branch, lesson, lifted_lse, teach, work_list
from jax_msa.cuda.kernel import Fresh, Kernel, Tiled
from jax_msa.cuda.plan import check_rows
from jax_msa.cuda.work_list import Round, seen_keys
from jax_msa.kernels.sizes import DENSE_TOKENS, DENSE_WINDOW
from jax_msa.primitives import LossTerms, Visibility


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
        slots, slot_lse = main.stream(
            "forward",
            work,
            query=main.rows(query),
            key=main.windows(key),
            value=main.windows(value),
            scale=scale * LOG2_E,
            slots=main.slots(),
            slot_lse=Fresh(main.per_edge(main.group), jnp.float32),
        )
        out, lse = main.combine(
            work, slots, results[0], slot_lse=slot_lse, lse=Fresh(lse_shape, jnp.float32)
        )
        return out, lax.dynamic_update_index_in_dim(results[1], lse, work.index, 0)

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
    out, lse = Kernel("dense_forward", query.dtype, {"head_size": size})(
        (firsts.size // DENSE_TOKENS * heads, 1, 1),
        query=Tiled(query, (batch, queries, heads * size), DENSE_TOKENS),
        key=Tiled(key, (batch, keys, key_heads * size), DENSE_WINDOW),
        value=Tiled(value, (batch, keys, key_heads * size), DENSE_WINDOW),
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
    return out, lse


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
    edges = work_list(query, key, index_query.shape[2], blocks, visibility, block_size)
    plan = edges.plan
    main, index = Branch(plan, query, key), Branch(plan, index_query, index_key)
    lse, lift = lifted_lse(lse, query)

    def run(work: Round, sums: jax.Array) -> jax.Array:
        (terms,) = index.stream(
            "student",
            work.coarse(),
            index_query=index.rows(index_query),
            index_key=index.windows(index_key),
            teacher=lesson(teach(main, work, lse, scale)),
            scale=index_scale * LOG2_E,
            terms=Fresh((plan.round_spans, plan.slots, plan.span_length, 4), jnp.float32),
        )
        used = work.used()
        cross, mass = (jnp.where(used, terms[..., i], 0).sum(1) for i in range(2))
        index_lse = jax.nn.logsumexp(jnp.where(used, terms[..., 2] / LOG2_E, -jnp.inf), axis=1)
        return lax.dynamic_update_index_in_dim(
            sums, jnp.stack([cross, mass, index_lse]), work.index, 1
        )

    # Not `lax.empty`, whose type has no mesh: on an explicit one it could not be updated.
    zeros = jnp.zeros((3, plan.rounds, plan.round_spans, plan.span_length), jnp.float32)
    sums = edges.fold(run, zeros, query, key, lse, index_query, index_key)
    cross, mass, index_lse = map(plan.by_token, sums)
    total = lift * query.shape[2] // plan.index_heads  # Of the kernels' teacher, a lifted sum.
    return LossTerms((cross / LOG2_E - mass * math.log(total)) / total, mass / total, index_lse)
