"""Gradients of the index branch, from the student less the teacher. A row is an edge."""

from dataclasses import dataclass, replace

from cutlass import Float32, Int32

from jax_msa.kernels.abi import ROWS
from jax_msa.kernels.device import fragments, ptx, softmax
from jax_msa.kernels.device.flow import when
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.device.pipeline import TensorMap
from jax_msa.kernels.key_major.gradients import GradientKernel, QueryGradient
from jax_msa.kernels.key_major.span import DeviceWorkList, Span
from jax_msa.kernels.key_major.stream import Schedule, Sources


@dataclass(frozen=True)
class IndexBackward(GradientKernel):
    @property
    def schedule(self) -> Schedule:
        # Windows have few steps here, and there is room to load the next one early.
        return replace(super().schedule, key_buffers=2, registers=216)

    def trace(
        self,
        shared: SharedMemory,
        work: DeviceWorkList,
        *,
        index_query: TensorMap | Global,
        index_key: TensorMap,
        teacher: TensorMap,
        lse: Global,
        d_loss: Global,
        scale: Float32,
        teacher_scale: Float32,
        length: Int32,
        accumulator_scales: Global,
        partials: Global,
        key_sums: Global,
    ) -> None:
        d_query = QueryGradient(self, shared)
        stream = self.stream(shared, Sources([index_key], [index_query], [lse, d_loss], teacher))
        matrix = self.matrix

        def consume(band: Int32) -> None:
            own_partials = partials.row(Span(work).scratch_offset, self.head_size)
            for window, steps in stream.windows():
                d_keys = self.accumulator()
                for step in steps:
                    (queries,), (keys,) = step.rows, step.keys
                    scores = matrix.start(keys.band(band, ROWS), queries.T)
                    taught = ptx.unpack(self.dtype, fragments.load(step.teacher.panel(band).T))
                    totals, weights = step.column_scalars(0), step.column_scalars(1)
                    matrix.finish(scores)
                    terms = zip(
                        softmax.probabilities(scores, scale, totals), taught, weights, strict=True
                    )
                    scores.assign(ptx.fma(p, -teacher_scale, q) * weight for q, p, weight in terms)
                    with when(step.masked):  # Last, since an unused row's teacher may be anything.
                        step.mask_transposed(scores, band, 0.0)
                    d_scores = ptx.pack(self.dtype, list(scores))

                    matrix.start(d_scores, queries, into=d_keys)
                    d_query.share(d_scores, step, band)
                    matrix.finish(d_keys)
                    d_query.end_step(step, band, own_partials)
                self.flush(work, window + ROWS * band, length, accumulator_scales, key_sums, d_keys)

        self.run(stream, work, consume)
