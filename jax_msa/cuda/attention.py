"""The forward pass: attention, and the index loss's sums."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.cuda.branch import LOG2_E, Branch, lesson, teach, work_list
from jax_msa.cuda.kernel import Fresh, InPlace
from jax_msa.cuda.work_list import Round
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
    heads = dense_heads(query, key) if blocks is None else blocks.shape[2]
    edges = work_list(query, key, heads, blocks, visibility, block_size)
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
        out, lse = main.combine(work, slots, results[0], slot_lse=slot_lse, lse=InPlace(results[1]))
        return out, lse

    empty = lax.empty(query.shape, query.dtype), lax.empty(query.shape[:3], jnp.float32)
    return edges.fold(run, empty, query, key, value)


def dense_heads(query: jax.Array, key: jax.Array) -> int:
    """With no index heads to follow: the fewest groups of query heads that the kernels can take."""
    heads, key_heads = query.shape[2], key.shape[2]
    return heads // max(size for size in range(1, 33) if heads // key_heads % size == 0)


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
    lse = lse * LOG2_E
    group = query.shape[2] // plan.index_heads

    def run(work: Round, sums: jax.Array) -> jax.Array:
        (terms,) = index.stream(
            "student",
            work,
            index_query=index.rows(index_query),
            index_key=index.windows(index_key),
            teacher=lesson(teach(main, work, lse, scale)),
            scale=index_scale * LOG2_E,
            terms=Fresh((plan.round_spans, plan.slots, plan.span_length, 4), jnp.float32),
        )
        used = work.used()
        cross, mass = (jnp.where(used, terms[..., i], 0).sum(1) for i in range(2))
        index_lse = jax.nn.logsumexp(jnp.where(used, terms[..., 2] / LOG2_E, -jnp.inf), axis=1)
        return lax.dynamic_update_index_in_dim(sums, jnp.stack([cross, mass, index_lse]), work.index, 1)

    empty = lax.empty((3, plan.rounds, plan.round_spans, plan.span_length), jnp.float32)
    sums = edges.fold(run, empty, query, key, lse, index_query, index_key)
    cross, mass, index_lse = map(plan.by_token, sums)
    # The kernels' teacher is the sum over the group, and not yet the mean.
    return LossTerms((cross / LOG2_E - mass * math.log(group)) / group, mass / group, index_lse)
