"""One branch's gradients, as they grow a round at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_msa.cuda.key_major import scaling
from jax_msa.cuda.key_major.branch import LOG2_E, Branch
from jax_msa.cuda.key_major.query_sums import QuerySums
from jax_msa.cuda.key_major.scaling import Documents
from jax_msa.cuda.key_major.work_list import Round
from jax_msa.cuda.runtime.kernel import Argument, InPlace


class Sums(NamedTuple):
    """A branch's gradients so far."""

    query: jax.Array
    keys: jax.Array
    """Those of keys and of values, stacked on axis 1: a launch may update only one array."""


class BranchGradient:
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
        self.branch, self.scale, self.deterministic = branch, float(scale), deterministic
        self._documents, self._scales_dscores = documents, branch.query.dtype == jnp.float16
        self._has_nan = sum(jnp.isnan(each).any(2, keepdims=True) for each in lse) > 0
        # The factor for dS, by query and by key.
        self.query_scales = jnp.ones(branch.query.shape[:2], jnp.float32)
        self.key_scales = jnp.ones(branch.key.shape[:2], jnp.float32)
        if self._scales_dscores:
            table = scaling.dscore_scale(
                documents.largest_of_queries(score_bounds), documents.largest_of_keys(branch.key)
            )
            self.query_scales = documents.for_queries(table)
            self.key_scales = documents.for_keys(table)
        self.query_sums: QuerySums | None = None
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
        self.accumulator_scales: jax.Array | float = self.scale
        if self.deterministic or self._scales_dscores:
            scales = [each.accumulator_scale for each in self.key_sums]
            self.accumulator_scales = jnp.stack(scales, axis=1)

    def initial(self, d_query: jax.Array | None, row_factors: jax.Array | None) -> Sums:
        """With `row_factors`, the rounds add dQ in the L2 cache."""
        assert d_query is not None
        zeros = self.key_sums[0].zeros(len(self.key_sums))
        if row_factors is not None:
            self.query_sums = QuerySums(self.branch, row_factors, zeros.shape)
            zeros = self.query_sums.zeros()
        return Sums(d_query, zeros)

    def add_round(
        self, name: str, work: Round, sums: Sums, /, **arguments: Argument
    ) -> tuple[Sums, jax.Array | None]:
        """Runs a gradient kernel. Returns the new sums, and the teacher if it wrote one."""
        branch, adding = self.branch, self.query_sums.arguments() if self.query_sums else {}
        keys = self.query_sums.for_new_round(sums.keys) if self.query_sums else sums.keys
        results = branch.stream(
            name,
            work,
            {"deterministic": self.deterministic},
            scale=self.scale * LOG2_E,
            length=branch.plan.keys,
            accumulator_scales=self.accumulator_scales,
            partials=branch.partials(),
            key_sums=InPlace(keys),
            **adding,
            **arguments,
        )
        partials = results["partials"]
        scales = self.scale / self.query_scales if self._scales_dscores else self.scale
        if work.buckets is None:
            adding |= {"key_sums": results["key_sums"]} if adding else {}
            d_query = branch.combine(work, partials, sums.query, scales, **adding)
        else:
            d_query = branch.accumulate(
                work, sums.query, partials=partials, accumulator_scales=scales
            )
        return Sums(d_query, results["key_sums"]), results.get("teacher")

    def final(self, sums: Sums) -> list[jax.Array]:
        keys = self.query_sums.of_keys(sums.keys) if self.query_sums else sums.keys
        pairs = zip(self.key_sums, jnp.unstack(keys, axis=1), strict=True)
        return [sums.query, *(key_sum.gradient(array) for key_sum, array in pairs)]
