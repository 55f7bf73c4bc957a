"""The backward pass."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.cuda import support, tuning
from jax_msa.cuda.key_major import query_sums, scaling
from jax_msa.cuda.key_major.branch import (
    LOG2_E,
    Branch,
    scaled_lse,
    teacher_probabilities,
    work_list,
)
from jax_msa.cuda.key_major.branch_gradient import BranchGradient, Sums
from jax_msa.cuda.key_major.scaling import Documents
from jax_msa.cuda.key_major.work_list import CachedOrder, Round, Rounds, WorkList
from jax_msa.cuda.runtime.kernel import Argument
from jax_msa.kernels.key_major.tiles import gradient_window
from jax_msa.primitives import Gradients, LossCotangent, OutputCotangent, Visibility

BackwardOperands = tuple[
    jax.Array, jax.Array, jax.Array, OutputCotangent | None, LossCotangent | None
]
"""The query, the key, the LSE and the cotangents, as `gradients` takes them."""
QueryGradients = tuple[jax.Array | None, jax.Array | None]
"""Of the query and the index query. A branch with no cotangent has None."""


class RowScalars(NamedTuple):
    """What depends on the queries alone, so that a ring computes it once. `[B, T, heads]` each.

    Only float16 and deterministic sums read the norms.
    """

    lse: jax.Array
    """As `scaled_lse` gives it."""
    main_branch: tuple[jax.Array, jax.Array] | None
    """The norms of the query and of the output's cotangent."""
    index_branch: tuple[jax.Array, jax.Array] | None
    """The norms of the index query, and the index scores' LSE in base 2."""

    @classmethod
    def of(cls, operands: BackwardOperands, index_heads: int) -> "RowScalars":
        query, _, lse, output, loss = operands
        if output is not None:
            # The kernel tells by the LSE which rows may hold NaN, and gathers a group as a whole.
            is_finite = jnp.isfinite(lse) & jnp.isfinite(output.delta)
            is_finite = is_finite.reshape(*lse.shape[:2], index_heads, -1).all(3)
            is_finite = jnp.repeat(is_finite, lse.shape[2] // index_heads, axis=2)
            lse = jnp.where(is_finite | (lse == -jnp.inf), lse, jnp.nan)
        return cls(
            scaled_lse(lse, query),
            output and (scaling.row_norms(query), scaling.row_norms(output.d_out)),
            loss and (scaling.row_norms(loss.index_query), loss.index_lse * LOG2_E),
        )


class Adding(NamedTuple):
    """For each branch that adds its dQ in the L2 cache, its `query_sums.row_factors`."""

    main_factors: jax.Array | None = None
    index_factors: jax.Array | None = None
    main_order: CachedOrder | None = None
    """The main branch's own list, if the sums of a span would not fit in that cache."""
    streams_rows: bool = False
    """Whether those sums leave no room there for the main branch's queries."""

    @classmethod
    def of(cls, edges: WorkList, operands: BackwardOperands) -> "Adding":
        (query, key, _, output, loss), plan, adding = operands, edges.plan, cls()
        if not tuning.fills_windows(plan.keys, plan.blocks_per_query, plan.block_size):
            return adding
        row_factors = partial(query_sums.row_factors, plan.blocks_per_query * plan.block_size)
        if output is not None and query_sums.can_add(query):
            factors = row_factors(key, output.delta, output.value, output.d_out)
            token_bytes = 2 * query.shape[3] * Branch(plan, query, key).group
            run = min(tuning.CACHED_SUM_BYTES // token_bytes, plan.span_length)
            run, adding = 1 << (run.bit_length() - 1), cls(main_factors=factors)
            if edges.is_sorted:  # A dense list's spans are short.
                adding = adding._replace(
                    main_order=CachedOrder(edges, run) if run < plan.span_length else None,
                    streams_rows=run * token_bytes > tuning.CACHED_QUERY_BYTES,
                )
        if loss is not None and query_sums.can_add(loss.index_query):
            factors = row_factors(loss.index_key, 2 * loss.d_loss)
            adding = adding._replace(index_factors=factors)
        return adding


NO_ADDING = Adding()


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
    if blocks is not None:
        heads = blocks.shape[2]
    else:
        heads = _dense_heads(query, key) if loss is None else loss.index_query.shape[2]
    operands = query, key, lse, output, loss
    window = window_size(operands, block_size)
    if blocks is not None and window < block_size:
        blocks = halves(blocks)
    edges = work_list(query, key, heads, blocks, visibility, window, backward=True)
    d_queries = jax.tree.map(lambda a: lax.empty(a.shape, a.dtype), differentiated(operands))
    rows, documents = RowScalars.of(operands, heads), Documents.of(visibility, key.shape[1])
    adding = NO_ADDING if deterministic else Adding.of(edges, operands)
    return gradients_over(
        edges, operands, rows, documents, d_queries, scale, index_scale, deterministic, adding
    )


def gradients_over(
    edges: Rounds,
    operands: BackwardOperands,
    rows: RowScalars,
    documents: Documents,
    d_queries: QueryGradients,
    scale: float,
    index_scale: float,
    deterministic: bool,
    adding: Adding = NO_ADDING,
) -> Gradients:
    """The gradients from `edges`. A ring's visit adds to `d_queries`; one call overwrites them."""
    query, key, _, output, loss = operands
    main, lse = Branch(edges.plan, query, key), rows.lse
    probability_scale = scaling.probability_scale(query.dtype)
    initial: dict[str, Sums] = {}

    if output is not None:
        assert rows.main_branch is not None
        query_norms, norms = rows.main_branch
        value_norm = documents.largest_of_keys(scaling.row_norms(output.value))
        bounds = norms * documents.for_queries(value_norm)[..., None] + jnp.abs(output.delta)
        d_main = BranchGradient(main, documents, bounds, query_norms, scale, deterministic, (lse,))
        d_main.add_key_sum(
            jnp.full_like(d_main.key_scales, 1 / probability_scale), norms * probability_scale
        )
        initial["main"] = d_main.initial(d_queries[0], adding.main_factors)
    if loss is not None:
        assert rows.index_branch is not None
        index_query_norms, index_lse = rows.index_branch
        index = Branch(edges.plan, loss.index_query, loss.index_key)
        d_index = BranchGradient(
            index,
            documents,
            2 * jnp.abs(loss.d_loss),
            index_query_norms,
            index_scale,
            deterministic,
            (lse, loss.index_lse),
        )
        d_loss = loss.d_loss
        if query.dtype == jnp.float16:
            d_loss *= d_index.query_scales[..., None]
        initial["index"] = d_index.initial(d_queries[1], adding.index_factors)

    def run(work: Round, sums: dict[str, Sums]) -> dict[str, Sums]:
        updated = {}
        teacher: jax.Array | None
        if output is None:
            teacher = teacher_probabilities(main, work, lse, scale)
        else:
            optional: dict[str, Argument] = {"teacher": main.teacher()} if loss else {}
            if query.dtype == jnp.float16:
                optional["dscore_scales"] = d_main.key_scales / probability_scale
            main_work = adding.main_order.round(work.index) if adding.main_order else work
            if adding.main_factors is not None:  # One kernel serves both orders.
                places = work.sorted_edges if main_work.places is None else main_work.places
                optional |= {"is_reordered": int(main_work is not work), "places": places}
                optional["streams_rows"] = int(adding.streams_rows)
            updated["main"], teacher = d_main.add_round(
                "backward",
                main_work,
                sums["main"],
                query=main.rows(query),
                d_out=main.rows(output.d_out),
                key=main.windows(key),
                value=main.windows(output.value),
                lse=lse,
                delta=output.delta,
                **optional,
            )
        if loss is not None and teacher is not None:
            updated["index"], _ = d_index.add_round(
                "index_backward",
                work.for_index_branch(),
                sums["index"],
                index_query=index.rows(loss.index_query),
                index_key=index.windows(loss.index_key),
                teacher=main.sum_over_kv_heads(work, teacher),
                lse=index_lse,
                d_loss=d_loss,
                teacher_scale=edges.plan.index_heads / query.shape[2] / probability_scale,
            )
        return updated

    sums = edges.fold(run, initial, query, key, lse, output, loss)
    return Gradients(
        *(d_main.final(sums["main"]) if output else [None] * 3),
        *(d_index.final(sums["index"]) if loss else [None] * 2),
    )


def differentiated(operands: BackwardOperands) -> QueryGradients:
    """The query and the index query, each if its branch has a cotangent."""
    query, _, _, output, loss = operands
    return output and query, loss and loss.index_query


def window_size(operands: BackwardOperands, block_size: int) -> int:
    """The keys that the gradient kernels hold at a time: a block, or half of one."""
    query, *_, loss = operands
    index_size = None if loss is None else loss.index_query.shape[3]
    return gradient_window(block_size, query.shape[3], index_size, support.target().shared_bytes)


def halves(blocks: jax.Array) -> jax.Array:
    """The same keys, as twice as many blocks of half the size. Padding stays negative."""
    return jnp.concatenate([2 * blocks, 2 * blocks + 1], axis=-1)


def _dense_heads(query: jax.Array, key: jax.Array) -> int:
    """With no index heads to follow: the fewest groups of query heads that the kernels can take."""
    heads, per_key = query.shape[2], query.shape[2] // key.shape[2]
    return heads // max(size for size in range(1, support.MAX_GROUP + 1) if per_key % size == 0)
