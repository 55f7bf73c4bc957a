"""The LSE of each edge's index scores, in base 2. A row is an edge."""

from dataclasses import dataclass
from functools import partial

from cutlass import Float32, Int32

from jax_msa.kernels.device import ptx, softmax
from jax_msa.kernels.device.flow import when
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.device.pipeline import TensorMap
from jax_msa.kernels.key_major import tiles
from jax_msa.kernels.key_major.span import DeviceWorkList, Span
from jax_msa.kernels.key_major.stream import Sources, Stream
from jax_msa.kernels.key_major.streaming_kernel import StreamingKernel


@dataclass(frozen=True)
class IndexLse(StreamingKernel):
    needs = tiles.INDEX_LSE

    def trace(
        self,
        shared: SharedMemory,
        work: DeviceWorkList,
        *,
        index_query: TensorMap | Global,
        index_key: TensorMap,
        scale: Float32,
        partial_lse: Global,
    ) -> None:
        stream = self.stream(shared, Sources([index_key], [index_query]))
        self.run(stream, work, partial(self._consume, stream, work, scale, partial_lse))

    def _consume(
        self,
        stream: Stream,
        work: DeviceWorkList,
        scale: Float32,
        partial_lse: Global,
        consumer: Int32,
    ) -> None:
        matrix, first_row = self.matrix, Span(work).scratch_offset
        for step in stream.steps(consumer):
            scores = matrix.start(step.rows[0], step.keys[0].T)
            targets = step.partial_rows()
            matrix.finish(scores)
            with when(step.masked):
                step.mask(scores, -ptx.INFINITY)
            step.release()
            weights, shifts = softmax.exponentiate(scores, scale)
            for total, shift, target in zip(
                softmax.row_sums(weights), shifts, targets, strict=True
            ):
                writes = (target >= 0) & ((ptx.lane() & 3) == 0)
                (partial_lse + (first_row + target)).store([ptx.log2(total) - shift], writes)
