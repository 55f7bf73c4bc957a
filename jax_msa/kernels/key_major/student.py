"""The index loss's sums over each edge's keys, in base 2. A row is an edge."""

from dataclasses import dataclass

from cutlass import Float32, Int32

from jax_msa.kernels.device import fragments, ptx, softmax
from jax_msa.kernels.device.flow import when
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.device.pipeline import TensorMap
from jax_msa.kernels.key_major.span import DeviceWorkList, Span
from jax_msa.kernels.key_major.stream import Schedule, Sources
from jax_msa.kernels.key_major.streaming_kernel import StreamingKernel

TINY = 1e-37
"""Stands in for a probability of zero under the logarithm."""


@dataclass(frozen=True)
class Student(StreamingKernel):
    @property
    def schedule(self) -> Schedule:
        return Schedule(
            consumers=2, cooperative=False, gatherers=2, stages=4, key_buffers=3, registers=224
        )

    def trace(
        self,
        shared: SharedMemory,
        work: DeviceWorkList,
        *,
        index_query: TensorMap | Global,
        index_key: TensorMap,
        teacher: TensorMap,
        scale: Float32,
        terms: Global,
    ) -> None:
        """Writes, to each edge's four floats, the sums of `p (log p - s)` and `p`, and the LSE."""
        stream = self.stream(shared, Sources([index_key], [index_query], teacher=teacher))
        matrix = self.matrix

        def consume(consumer: Int32) -> None:
            first_slot = Span(work).scratch_offset
            for step in stream.steps(consumer):
                scores = matrix.start(step.rows[0], step.keys[0].T)
                words, targets = fragments.load(step.teacher), step.partial_rows()
                matrix.finish(scores)
                taught = ptx.unpack(self.dtype, words)
                masses = softmax.row_sums(taught)
                crosses = softmax.row_sums(
                    [
                        p * ptx.fma(score, -scale, ptx.log2(p + TINY))
                        for p, score in zip(taught, scores, strict=True)
                    ]
                )
                with when(step.masked):
                    step.mask(scores, -ptx.INFINITY)
                step.release()
                powers, shifts = softmax.exponentiate(scores, scale)
                for half, total in enumerate(softmax.row_sums(powers)):
                    sums = [crosses[half], masses[half], ptx.log2(total) - shifts[half], Float32(0)]
                    writes = (targets[half] >= 0) & ((ptx.lane() & 3) == 0)
                    terms.row(first_slot + targets[half], 4).store(sums, writes)

        self.run(stream, work, consume)
