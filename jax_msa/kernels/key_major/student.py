"""The index loss's sums over each edge's keys, in base 2. A row is an edge."""

from dataclasses import dataclass
from functools import partial

from cutlass import Float32, Int32

from jax_msa.kernels.device import fragments, ptx, softmax
from jax_msa.kernels.device.flow import Registers, when
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.device.pipeline import TensorMap
from jax_msa.kernels.key_major import tiles
from jax_msa.kernels.key_major.span import DeviceWorkList, Span
from jax_msa.kernels.key_major.stream import Sources, Stream
from jax_msa.kernels.key_major.streaming_kernel import StreamingKernel

TINY = 1e-37
"""Stands in for a probability of zero under the logarithm."""
LOWEST = -1e30
"""Stands in for a score of -inf, whose product with a probability of zero would be NaN."""


@dataclass(frozen=True)
class Student(StreamingKernel):
    needs = tiles.STUDENT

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
        """Writes four floats for each edge, from the teacher `p` and the index scores `s`.

        They are the sum of `p (log p - s)`, the sum of `p`, the LSE of `s`, and padding.
        """
        stream = self.stream(shared, Sources([index_key], [index_query], teacher=teacher))
        self.run(stream, work, partial(self._consume, stream, work, scale, terms))

    def _consume(
        self, stream: Stream, work: DeviceWorkList, scale: Float32, terms: Global, consumer: Int32
    ) -> None:
        matrix, first_row = self.matrix, Span(work).scratch_offset
        for step in stream.steps(consumer):
            scores = matrix.start(step.rows[0], step.keys[0].T)
            words, targets = fragments.load(step.teacher), step.partial_rows()
            matrix.finish(scores)
            teacher = Registers(Float32, len(scores))
            teacher.assign(ptx.unpack(self.dtype, words))
            with when(step.masked):  # At another document's keys, either may be NaN.
                step.mask(teacher, 0.0)
                step.mask(scores, LOWEST)
            masses = softmax.row_sums(list(teacher))
            crosses = softmax.row_sums(
                [
                    p * ptx.fma(score, -scale, ptx.log2(p + TINY))
                    for p, score in zip(teacher, scores, strict=True)
                ]
            )
            step.release()
            weights, shifts = softmax.exponentiate(scores, scale)
            for half, total in enumerate(softmax.row_sums(weights)):
                sums = [crosses[half], masses[half], ptx.log2(total) - shifts[half], Float32(0)]
                writes = (targets[half] >= 0) & ((ptx.lane() & 3) == 0)
                terms.row(first_row + targets[half], 4).store(sums, writes)
