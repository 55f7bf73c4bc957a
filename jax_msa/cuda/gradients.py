"""The backward pass."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.cuda import support, tuning
from jax_msa.cuda.key_major import scaling
from jax_msa.cuda.key_major.branch import (
    LOG2_E,
    Branch,
    scaled_lse,
    teacher_probabilities,
    work_list,
)
from jax_msa.cuda.key_major.scaling import Documents
from jax_msa.cuda.key_major.work_list import Round, Rounds
from jax_msa.cuda.runtime.kernel import Argument, InPlace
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


class _Sums(NamedTuple):
    """A branch's gradients so far."""

    query: jax.Array
    keys: jax.Array
    """Those of keys and of values, stacked on axis 1: a launch may update only one array."""


class _BranchGradient:
    """What the gradients of the two branches share: their scaling and their accumulators."""

    def __init__(
        self,
        branch: Branch,
        documents: Documents,
        score_bounds: jax.Array,
        query_norms: jax.Array,
        scale: float,
        deterministic: bool,
        lse: tuple[jax.Array, ...],
    ):
        """`score_bounds` bounds the summed magnitudes of each row's score gradients.

        A NaN among the scores shows in `lse`, and must show in the integer sums' bounds too.
        """
        self.branch, self.scale, self.deterministic = branch, scale, deterministic
        self._documents = documents
        self._has_nan = sum(jnp.isnan(each).any(2, keepdims=True) for each in lse) > 0
        # The factor for dS, by query and by key.
        self.query_scales = jnp.ones(branch.query.shape[:2], jnp.float32)
        self.key_scales = jnp.ones(branch.key.shape[:2], jnp.float32)
        if branch.query.dtype == jnp.float16:
            table = scaling.dscore_scale(
                documents.largest_of_queries(score_bounds), documents.largest_of_keys(branch.key)
            )
            self.query_scales = documents.for_queries(table)
            self.key_scales = documents.for_keys(table)
        self.key_sums: list[scaling.KeySum] = []
        bounds = score_bounds * query_norms * self.query_scales[..., None]
        self.add_key_sum(scale / self.key_scales, bounds)

    def add_key_sum(self, factor: jax.Array, row_bounds: jax.Array) -> None:
        bound = None
        if self.deterministic:
            documents, (_, tokens, heads) = self._documents, row_bounds.shape
            largest = documents.largest_of_queries(jnp.where(self._has_nan, jnp.nan, row_bounds))
            bound = documents.for_keys(largest) * float(tokens * heads)
        self.key_sums.append(scaling.KeySum(self.branch.key.shape, factor, bound))
        self.accumulator_scales = jnp.stack(
            [each.accumulator_scale for each in self.key_sums], axis=1
        )

    def initial(self, d_query: jax.Array | None) -> _Sums:
        assert d_query is not None
        return _Sums(d_query, self.key_sums[0].zeros(len(self.key_sums)))

    def add_round(
        self, name: str, work: Round, sums: _Sums, /, **arguments: Argument
    ) -> tuple[_Sums, jax.Array | None]:
        """Runs a gradient kernel. Returns the new sums, and the teacher if it wrote one."""
        branch = self.branch
        results = branch.stream(
            name,
            work,
            {"deterministic": self.deterministic},
            scale=self.scale * LOG2_E,
            length=branch.plan.keys,
            accumulator_scales=self.accumulator_scales,
            partials=branch.partials(),
            key_sums=InPlace(sums.keys),
            **arguments,
        )
        partials, scales = results["partials"], self.scale / self.query_scales
        if work.buckets is None:
            d_query = branch.combine(work, partials, sums.query, scales)
        else:
            d_query = branch.accumulate(
                work, sums.query, partials=partials, accumulator_scales=scales
            )
        return _Sums(d_query, results["key_sums"]), results.get("teacher")

    def final(self, sums: _Sums) -> list[jax.Array]:
        pairs = zip(self.key_sums, jnp.unstack(sums.keys, axis=1), strict=True)
        return [sums.query, *(key_sum.gradient(array) for key_sum, array in pairs)]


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
    edges = work_list(query, key, heads, blocks, visibility, window, tuning.BACKWARD_EDGES)
    d_queries = jax.tree.map(lambda a: lax.empty(a.shape, a.dtype), differentiated(operands))
    rows, documents = RowScalars.of(operands, heads), Documents.of(visibility, key.shape[1])
    return gradients_over(
        edges, operands, rows, documents, d_queries, scale, index_scale, deterministic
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
) -> Gradients:
    """The gradients from `edges`. A ring's visit adds to `d_queries`; one call overwrites them."""
    query, key, _, output, loss = operands
    main, lse = Branch(edges.plan, query, key), rows.lse
    probability_scale = scaling.probability_scale(query.dtype)
    initial: dict[str, _Sums] = {}

    if output is not None:
        assert rows.main_branch is not None
        query_norms, norms = rows.main_branch
        value_norm = documents.largest_of_keys(scaling.row_norms(output.value))
        bounds = norms * documents.for_queries(value_norm)[..., None] + jnp.abs(output.delta)
        d_main = _BranchGradient(main, documents, bounds, query_norms, scale, deterministic, (lse,))
        d_main.add_key_sum(
            jnp.full_like(d_main.key_scales, 1 / probability_scale), norms * probability_scale
        )
        initial["main"] = d_main.initial(d_queries[0])
    if loss is not None:
        assert rows.index_branch is not None
        index_query_norms, index_lse = rows.index_branch
        index = Branch(edges.plan, loss.index_query, loss.index_key)
        d_index = _BranchGradient(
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
        initial["index"] = d_index.initial(d_queries[1])

    def run(work: Round, sums: dict[str, _Sums]) -> dict[str, _Sums]:
        updated = {}
        teacher: jax.Array | None
        if output is None:
            teacher = teacher_probabilities(main, work, lse, scale)
        else:
            optional: dict[str, Argument] = {"teacher": main.teacher()} if loss else {}
            if query.dtype == jnp.float16:
                optional["dscore_scales"] = d_main.key_scales / probability_scale
            updated["main"], teacher = d_main.add_round(
                "backward",
                work,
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
