"""Gradients of the main branch and, on the way, the teacher that `index_backward` needs."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from cutlass import Float32, Int32

from jax_msa.kernels.abi import ROWS
from jax_msa.kernels.device import fragments, ptx, softmax
from jax_msa.kernels.device.flow import when
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.device.pipeline import TensorMap
from jax_msa.kernels.key_major import tiles
from jax_msa.kernels.key_major.gradients import GradientKernel, KeySums, QueryGradient
from jax_msa.kernels.key_major.head_sums import HeadSums
from jax_msa.kernels.key_major.query_sums import QuerySums
from jax_msa.kernels.key_major.span import DeviceWorkList, Span
from jax_msa.kernels.key_major.stream import ListOrder, Sources, Step, Stream


@dataclass(frozen=True)
class Backward(GradientKernel):
    needs = tiles.BACKWARD

    @property
    def limits_reordering(self) -> bool:
        """Always with wgmma, or ptxas spills or moves descriptors out of uniform registers."""
        return self.low_register or self.instruction == "wgmma"

    def trace(
        self,
        shared: SharedMemory,
        work: DeviceWorkList,
        *,
        query: TensorMap | Global,
        d_out: TensorMap | Global,
        key: TensorMap,
        value: TensorMap,
        lse: Global,
        delta: Global,
        scale: Float32,
        length: Int32,
        accumulator_scales: Global | Float32,
        partials: Global,
        key_sums: Global,
        dscore_scales: Global | None = None,
        teacher: Global | None = None,
        streams_rows: Int32 | None = None,
        is_reordered: Int32 | None = None,
        places: Global | None = None,
        **adding: Any,
    ) -> None:
        """`dscore_scales`, `[B, length]`, has for each key a factor that fits dS into float16.

        With the fields of `QuerySumsArguments` it adds dQ in place, and takes those of `ListOrder`.
        """
        head_sums = HeadSums(self, shared) if teacher else None
        sums = QuerySums(work, self.head_size, self.group, key_sums, **adding) if adding else None
        d_query = QueryGradient(self, shared, sums)
        scalars = [lse, delta, sums.factors] if sums else [lse, delta]
        order = ListOrder(streams_rows != 0, is_reordered != 0, places) if places else None
        sources = Sources([key, value], [query, d_out], scalars, query_sums=sums, order=order)
        stream = self.stream(shared, sources)
        consume = partial(
            self._consume,
            stream=stream,
            work=work,
            scale=scale,
            dscore_scales=dscore_scales,
            d_query=d_query,
            partials=partials,
            key_sums=KeySums(key_sums, accumulator_scales, length, stream.key_eviction_policy),
            head_sums=head_sums,
            teacher=teacher,
        )
        self.run(stream, work, consume)

    def _consume(
        self,
        consumer: Int32,
        *,
        stream: Stream,
        work: DeviceWorkList,
        scale: Float32,
        dscore_scales: Global | None,
        d_query: QueryGradient,
        partials: Global,
        key_sums: KeySums,
        head_sums: HeadSums | None,
        teacher: Global | None,
    ) -> None:
        matrix, portion, span = self.matrix, self.portion(consumer), Span(work)
        partials = partials.row(span.scratch_offset, self.group * self.head_size)
        for window, steps in stream.windows():
            d_keys, d_values = portion.zeros(), portion.zeros()
            factors = None
            if dscore_scales:
                # ptxas takes a shuffled copy for a new value, so `flush` finds its keys anew.
                first = ptx.broadcast(window) if self.recomputes else window
                factors = portion.per_key(dscore_scales.row(span.batch, key_sums.length), first)
            for step in steps:
                queries, d_outs = step.rows
                weights, d_scores = self._score_gradients(step, portion.band, scale, factors)
                sums = head_sums.start(weights) if head_sums else None
                matrix.start(weights, portion.of(d_outs), into=d_values)
                d_query.store_dscores(d_scores, step, portion)
                matrix.start(d_scores, portion.of(queries), into=d_keys)
                if head_sums and sums and teacher:
                    matrix.finish(sums, pending=2)
                    target = teacher.row(span.scratch_offset, self.block_size)
                    head_sums.store(sums, target, step, portion.band, only_if=portion.slice == 0)
                matrix.finish(d_keys, d_values)
                d_query.end_step(step, portion, partials)
            self.flush(work, window, portion, key_sums, d_keys, d_values)

    def _score_gradients(
        self, step: Step, band: Int32, scale: Float32, factors: list[Float32] | None
    ) -> tuple[list[Int32], list[Int32]]:
        """P and dS for 64 of the keys, transposed and packed."""
        matrix, (queries, d_outs), (keys, values) = self.matrix, step.rows, step.keys
        # The scores become P in place, and dP becomes dS.
        weights = matrix.start(keys.band(band, ROWS), queries.T)
        d_scores = matrix.start(values.band(band, ROWS), d_outs.T)
        lse = step.column_scalars(0)
        matrix.finish(weights, pending=1)
        weights.assign(softmax.probabilities(weights, scale, lse))
        deltas = step.column_scalars(1)
        matrix.finish(d_scores)
        terms = zip(weights, d_scores, deltas, strict=True)
        d_scores.assign(weight * (d_weight - delta) for weight, d_weight, delta in terms)
        if factors:
            d_scores.assign(each * factors[fragments.half_of(i)] for i, each in enumerate(d_scores))
        with when(step.masked):  # Last, so that no NaN reaches another document's keys.
            step.mask_transposed(band, weights, d_scores)
        return ptx.pack(self.dtype, list(weights)), ptx.pack(self.dtype, list(d_scores))
