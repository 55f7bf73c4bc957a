"""Gradients of the main branch and, in passing, the teacher that the index branch's need."""

from dataclasses import dataclass

from cutlass import Float32, Int32

from jax_msa.kernels.abi import ROWS
from jax_msa.kernels.device import ptx, softmax
from jax_msa.kernels.device.flow import when
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.device.pipeline import TensorMap
from jax_msa.kernels.key_major.gradients import GradientKernel, QueryGradient
from jax_msa.kernels.key_major.span import DeviceWorkList, Span
from jax_msa.kernels.key_major.stream import Sources, Step
from jax_msa.kernels.key_major.teacher import HeadSums


@dataclass(frozen=True)
class Backward(GradientKernel):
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
        accumulator_scales: Global,
        partials: Global,
        key_sums: Global,
        dscore_scales: Global | None = None,
        teacher: Global | None = None,
    ) -> None:
        """`dscore_scales` has, for each batch row, a factor that fits dS into float16."""
        head_sums = HeadSums(self, shared) if teacher else None
        d_query = QueryGradient(self, shared)
        stream = self.stream(shared, Sources([key, value], [query, d_out], [lse, delta]))
        matrix = self.matrix

        def score_gradients(
            step: Step, band: Int32, dscore_scale: Float32 | None
        ) -> tuple[list[Int32], list[Int32]]:
            """The probabilities and the scores' gradients, packed, as 64 keys by rows."""
            (queries, d_outs), (keys, values) = step.rows, step.keys
            scores = matrix.start(keys.band(band, ROWS), queries.T)
            d_weights = matrix.start(values.band(band, ROWS), d_outs.T)
            totals = step.column_scalars(0)
            matrix.finish(scores, pending=1)
            with when(step.masked):
                step.mask_transposed(scores, band, -ptx.INFINITY)
            weights = softmax.probabilities(scores, scale, totals)
            means = step.column_scalars(1)
            matrix.finish(d_weights)
            terms = zip(weights, d_weights, means, strict=True)
            d_scores = [weight * (d_weight - mean) for weight, d_weight, mean in terms]
            if dscore_scale is not None:
                d_scores = [d_score * dscore_scale for d_score in d_scores]
            return ptx.pack(self.dtype, weights), ptx.pack(self.dtype, d_scores)

        def consume(band: Int32) -> None:
            span = Span(work)
            dscore_scale = (dscore_scales + span.batch).load(Float32) if dscore_scales else None
            own_partials = partials.row(span.scratch_offset, self.group * self.head_size)
            for window, steps in stream.windows():
                d_keys, d_values = self.accumulator(), self.accumulator()
                for step in steps:
                    queries, d_outs = step.rows
                    weights, d_scores = score_gradients(step, band, dscore_scale)
                    sums = head_sums.start(weights) if head_sums else None
                    matrix.start(weights, d_outs, into=d_values)
                    d_query.share(d_scores, step, band)
                    matrix.start(d_scores, queries, into=d_keys)
                    if head_sums and sums and teacher:
                        matrix.finish(sums, pending=2)
                        head_sums.store(
                            sums, teacher.row(span.scratch_offset, self.block_size), step, band
                        )
                    matrix.finish(d_keys, d_values)
                    d_query.end_step(step, band, own_partials)
                self.flush(
                    work,
                    window + ROWS * band,
                    length,
                    accumulator_scales,
                    key_sums,
                    d_keys,
                    d_values,
                )

        self.run(stream, work, consume)
