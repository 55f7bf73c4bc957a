"""The forward pass of the index loss: the student's LSE, and the sums that need the teacher."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.cuda.key_major import scaling
from jax_msa.cuda.key_major.branch import (
    LOG2_E,
    Branch,
    scaled_lse,
    teacher_probabilities,
    work_list,
)
from jax_msa.cuda.key_major.work_list import Round
from jax_msa.cuda.runtime.kernel import Fresh
from jax_msa.primitives import LossTerms, Visibility


def index_lse(
    index_query: jax.Array,
    index_key: jax.Array,
    blocks: jax.Array | None,
    visibility: Visibility,
    *,
    block_size: int,
    index_scale: float,
) -> jax.Array:
    heads = index_query.shape[2]
    edges = work_list(index_query, index_key, heads, blocks, visibility, block_size, backward=True)
    plan = edges.plan
    index = Branch(plan, index_query, index_key)

    def run(work: Round, lse: jax.Array) -> jax.Array:
        partial_lse = edge_lse(index, work, index_scale)
        total = jax.nn.logsumexp(jnp.where(work.used(), partial_lse / LOG2_E, -jnp.inf), axis=1)
        return lax.dynamic_update_index_in_dim(lse, total, work.index, 0)

    zeros = jnp.zeros((plan.rounds, plan.round_spans, plan.span_length), jnp.float32)
    return plan.by_token(edges.fold(run, zeros, index_query, index_key))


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
    lse = scaled_lse(lse, query)

    def run(work: Round, sums: jax.Array) -> jax.Array:
        terms = edge_terms(main, index, work, lse, scale, index_scale)
        used = work.used()
        cross, mass = (jnp.where(used, terms[..., i], 0).sum(1) for i in range(2))
        index_lse = jax.nn.logsumexp(jnp.where(used, terms[..., 2] / LOG2_E, -jnp.inf), axis=1)
        return lax.dynamic_update_index_in_dim(
            sums, jnp.stack([cross, mass, index_lse]), work.index, 1
        )

    # Not `lax.empty`, whose type has no mesh: on an explicit one it could not be updated.
    zeros = jnp.zeros((3, plan.rounds, plan.round_spans, plan.span_length), jnp.float32)
    sums = edges.fold(run, zeros, query, key, lse, index_query, index_key)
    return unscaled_terms(query, *map(plan.by_token, sums))


def edge_lse(index: Branch, work: Round, index_scale: float) -> jax.Array:
    """The LSE of each edge's index scores, in base 2, `[round_spans, slots, span_length]`."""
    plan = index.plan
    return index.stream(
        "index_lse",
        work.for_index_branch(),
        index_query=index.rows(index.query),
        index_key=index.windows(index.key),
        scale=index_scale * LOG2_E,
        partial_lse=Fresh((plan.round_spans, plan.blocks_per_query, plan.span_length), jnp.float32),
    )["partial_lse"]


def edge_terms(
    main: Branch, index: Branch, work: Round, lse: jax.Array, scale: float, index_scale: float
) -> jax.Array:
    """`student`'s sums, `[round_spans, slots, span_length, 4]`, given `scaled_lse`."""
    plan = index.plan
    return index.stream(
        "student",
        work.for_index_branch(),
        index_query=index.rows(index.query),
        index_key=index.windows(index.key),
        teacher=main.sum_over_kv_heads(work, teacher_probabilities(main, work, lse, scale)),
        scale=index_scale * LOG2_E,
        terms=Fresh((plan.round_spans, plan.blocks_per_query, plan.span_length, 4), jnp.float32),
    )["terms"]


def unscaled_terms(
    query: jax.Array, cross: jax.Array, mass: jax.Array, index_lse: jax.Array
) -> LossTerms:
    """The kernels' teacher is scaled, and is a sum over heads where the loss wants a mean."""
    total = scaling.probability_scale(query.dtype) * query.shape[2] // mass.shape[2]
    return LossTerms((cross / LOG2_E - mass * math.log(total)) / total, mass / total, index_lse)
