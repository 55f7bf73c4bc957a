"""Gradients of the main branch and, in passing, the teacher that the index branch's need."""

from dataclasses import dataclass

from cutlass import Float32, Int32

from jax_msa.kernels import ptx, softmax
from jax_msa.kernels.fragments import ROWS
from jax_msa.kernels.gradients import GradientKernel, QueryGradient
from jax_msa.kernels.memory import Global, SharedMemory
from jax_msa.kernels.pipeline import TensorMap
from jax_msa.kernels.span import Span, WorkList
from jax_msa.kernels.stream import Sources
from jax_msa.kernels.teacher import HeadSums


@dataclass(frozen=True)
class Backward(GradientKernel):
    def trace(
        self,
        shared: SharedMemory,
        work: WorkList,
        *,
        query: TensorMap | Global,
        d_out: TensorMap | Global,
        key: TensorMap,
        value: TensorMap,
        lse: Global,
        delta: Global,
        scale: Float32,
        length: Int32,
        gains: Global,
        slots: Global,
        d_key: Global,
        d_value: Global,
        boosts: Global | None = None,
        teacher: Global | None = None,
    ) -> None:
        """`boosts` holds, for each batch row, a factor that lifts score gradients into float16."""
        head_sums = HeadSums(self, shared) if teacher else None
        d_query = QueryGradient(self, shared)
        stream = self.stream(shared, Sources([key, value], [query, d_out], [lse, delta]))
        matrix = self.matrix

        def consume(band: Int32) -> None:
            span = Span(work)
            boost = (boosts + span.batch).load(Float32) if boosts else None
            for window, steps in stream.windows():
                d_keys, d_values = self.accumulator(), self.accumulator()
                for step in steps:
                    (queries, d_outs), (keys, values) = step.rows, step.keys
                    scores = matrix.start(keys.band(band, ROWS), queries.T)
                    d_weights = matrix.start(values.band(band, ROWS), d_outs.T)
                    matrix.finish(scores, pending=1)
                    weights = softmax.probabilities(scores, scale, step, band)
                    packed = ptx.pack(self.dtype, weights)
                    if self.variant & 1:
                        matrix.start(packed, d_outs, into=d_values)
                    matrix.finish(d_weights, pending=self.variant & 1)
                    terms = zip(weights, d_weights, step.column_scalars(1), strict=True)
                    products = [weight * (d_weight - mean) for weight, d_weight, mean in terms]
                    if boost is not None:
                        products = [product * boost for product in products]
                    d_scores = ptx.pack(self.dtype, products)

                    if not self.variant & 1:
                        matrix.start(packed, d_outs, into=d_values)
                    sums = [head_sums.start(packed)] if head_sums else []
                    d_query.share(d_scores, band)
                    if self.variant & 2:
                        matrix.start(d_scores, queries, into=d_keys)
                    partials = d_query.start(keys, band)
                    if not self.variant & 2:
                        matrix.start(d_scores, queries, into=d_keys)
                    targets = step.slots()
                    matrix.finish(d_values, *sums, *(partial for _, partial in partials), pending=0 if self.variant & 2 else 1)
                    d_query.store(partials, slots.row(span.scratch_offset, self.group * self.head_size), targets)
                    if head_sums and teacher:
                        head_sums.store(sums[0], teacher.row(span.scratch_offset, self.block_size), step, band)
                    matrix.finish(d_keys)
                    step.release()
                self.flush(work, window + ROWS * band, length, gains, (d_keys, d_key), (d_values, d_value))

        self.run(stream, work, consume)
