"""The exact score of each block on a shortlist: its greatest product with the edge's row."""

from dataclasses import dataclass
from functools import partial

from cutlass import Int32

from jax_msa.kernels.device import ptx, softmax
from jax_msa.kernels.device.flow import when
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.device.pipeline import TensorMap
from jax_msa.kernels.key_major import tiles
from jax_msa.kernels.key_major.span import DeviceWorkList, Span
from jax_msa.kernels.key_major.stream import Sources, Stream
from jax_msa.kernels.key_major.streaming_kernel import StreamingKernel


@dataclass(frozen=True)
class Rescore(StreamingKernel):
    needs = tiles.INDEX_LSE

    def trace(
        self,
        shared: SharedMemory,
        work: DeviceWorkList,
        *,
        index_query: TensorMap | Global,
        index_key: TensorMap,
        scores: Global,
    ) -> None:
        stream = self.stream(shared, Sources([index_key], [index_query]))
        self.run(stream, work, partial(self._consume, stream, work, scores))

    def _consume(
        self, stream: Stream, work: DeviceWorkList, scores: Global, consumer: Int32
    ) -> None:
        matrix, first_row = self.matrix, Span(work).scratch_offset
        for step in stream.steps(consumer):
            products = matrix.start(step.rows[0], step.keys[0].T)
            targets = step.partial_rows()
            matrix.finish(products)
            with when(step.masked):
                step.mask(products, -ptx.INFINITY)
            step.release()
            for score, target in zip(softmax.row_maxima(products), targets, strict=True):
                writes = (target >= 0) & ((ptx.lane() & 3) == 0)
                (scores + (first_row + target)).store([score], writes)
