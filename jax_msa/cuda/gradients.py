"""The backward pass."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.cuda import support
from jax_msa.cuda.key_major import scaling
from jax_msa.cuda.key_major.branch import (
    BACKWARD_EDGES,
    LOG2_E,
    Branch,
    scaled_lse,
    sum_over_kv_heads,
    teacher_probabilities,
    work_list,
)
from jax_msa.cuda.key_major.work_list import Round
from jax_msa.cuda.runtime.kernel import Argument, InPlace
from jax_msa.kernels.key_major.tiles import gradient_window
from jax_msa.primitives import Gradients, LossCotangent, OutputCotangent, Visibility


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
        visibility: Visibility,
        score_bounds: jax.Array,
        scale: float,
        deterministic: bool,
        lse: tuple[jax.Array, ...],
    ):
        """`score_bounds` bounds the summed magnitudes of each row's score gradients.

        A NaN among the scores shows in `lse`, and must show in the integer sums' bounds too.
        """
        self._has_nan = sum(jnp.isnan(each).any((1, 2)) for each in lse) > 0
        self.branch, self.scale, self.deterministic = branch, scale, deterministic
        self.dscore_scale = jnp.ones(len(branch.query), jnp.float32)
        if branch.query.dtype == jnp.float16:
            self.dscore_scale = scaling.dscore_scale(
                scaling.largest(score_bounds), branch.key, visibility
            )
        self.key_sums: list[scaling.KeySum] = []
        bounds = score_bounds * scaling.row_norms(branch.query) * self.dscore_scale[:, None, None]
        self.add_key_sum(scale / self.dscore_scale, bounds)

    def add_key_sum(self, factor: jax.Array, row_bounds: jax.Array) -> None:
        bound = jnp.where(self._has_nan, jnp.nan, row_bounds.sum((1, 2)))
        shape = self.branch.key.shape
        self.key_sums.append(scaling.KeySum(shape, factor, bound if self.deterministic else None))
        self.accumulator_scales = jnp.stack(
            [each.accumulator_scale for each in self.key_sums], axis=1
        )

    def initial(self) -> _Sums:
        query = self.branch.query
        keys = self.key_sums[0].zeros(len(self.key_sums))
        return _Sums(lax.empty(query.shape, query.dtype), keys)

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
        query_scales = self.scale / self.dscore_scale
        d_query = branch.combine(work, results["partials"], sums.query, query_scales)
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
    index_size = None if loss is None else loss.index_query.shape[3]
    window = gradient_window(block_size, query.shape[3], index_size, support.target().shared_bytes)
    if blocks is not None and window < block_size:
        blocks = _halves(blocks)
    edges = work_list(query, key, heads, blocks, visibility, window, BACKWARD_EDGES)
    main = Branch(edges.plan, query, key)
    lse, probability_scale = scaled_lse(lse, query)
    initial: dict[str, _Sums] = {}

    if output is not None:
        norms = scaling.row_norms(output.d_out)
        value_norm = scaling.largest(scaling.row_norms(scaling.seen(output.value, visibility)))
        bounds = norms * value_norm[:, None, None] + jnp.abs(output.delta)
        d_main = _BranchGradient(main, visibility, bounds, scale, deterministic, (lse,))
        d_main.add_key_sum(
            jnp.full_like(d_main.dscore_scale, 1 / probability_scale), norms * probability_scale
        )
        initial["main"] = d_main.initial()
    if loss is not None:
        index = Branch(edges.plan, loss.index_query, loss.index_key)
        d_index = _BranchGradient(
            index,
            visibility,
            2 * jnp.abs(loss.d_loss),
            index_scale,
            deterministic,
            (lse, loss.index_lse),
        )
        index_lse, d_loss = (
            loss.index_lse * LOG2_E,
            loss.d_loss * d_index.dscore_scale[:, None, None],
        )
        initial["index"] = d_index.initial()

    def run(work: Round, sums: dict[str, _Sums]) -> dict[str, _Sums]:
        updated = {}
        teacher: jax.Array | None
        if output is None:
            teacher = teacher_probabilities(main, work, lse, scale)
        else:
            optional: dict[str, Argument] = {"teacher": main.teacher()} if loss else {}
            if query.dtype == jnp.float16:
                optional["dscore_scales"] = d_main.dscore_scale / probability_scale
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
                teacher=sum_over_kv_heads(teacher),
                lse=index_lse,
                d_loss=d_loss,
                teacher_scale=heads / query.shape[2] / probability_scale,
            )
        return updated

    sums = edges.fold(run, initial, query, key, lse, output, loss)
    return Gradients(
        *(d_main.final(sums["main"]) if output else [None] * 3),
        *(d_index.final(sums["index"]) if loss else [None] * 2),
    )


def _halves(blocks: jax.Array) -> jax.Array:
    """The same keys, as twice as many blocks of half the size. Padding stays negative."""
    return jnp.concatenate([2 * blocks, 2 * blocks + 1], axis=-1)


def _dense_heads(query: jax.Array, key: jax.Array) -> int:
    """With no index heads to follow: the fewest groups of query heads that the kernels can take."""
    heads, per_key = query.shape[2], query.shape[2] // key.shape[2]
    return heads // max(size for size in range(1, support.MAX_GROUP + 1) if per_key % size == 0)
