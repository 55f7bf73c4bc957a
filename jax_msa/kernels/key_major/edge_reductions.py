"""Kernels that reduce each edge's index scores to one number. A row is an edge."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from cutlass import Float32, Int32

from jax_msa.kernels.device import ptx, softmax
from jax_msa.kernels.device.flow import Registers, when
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.device.pipeline import TensorMap
from jax_msa.kernels.key_major import tiles
from jax_msa.kernels.key_major.span import DeviceWorkList, Span
from jax_msa.kernels.key_major.stream import Sources
from jax_msa.kernels.key_major.streaming_kernel import StreamingKernel


@dataclass(frozen=True)
class EdgeReduction(StreamingKernel):
    needs = tiles.INDEX_LSE

    def reduce_edges(
        self,
        shared: SharedMemory,
        work: DeviceWorkList,
        sources: Sources,
        reduce: Callable[[Registers], Iterable[Float32]],
        results: Global,
    ) -> None:
        """`reduce` gives a number for each of the thread's two rows of a step's scores."""
        stream = self.stream(shared, sources)

        def consume(consumer: Int32) -> None:
            matrix, first_row = self.matrix, Span(work).scratch_offset
            for step in stream.steps(consumer):
                scores = matrix.start(step.rows[0], step.keys[0].T)
                targets = step.partial_rows()
                matrix.finish(scores)
                with when(step.masked):
                    step.mask(scores, -ptx.INFINITY)
                step.release()
                for result, target in zip(reduce(scores), targets, strict=True):
                    writes = (target >= 0) & ((ptx.lane() & 3) == 0)
                    (results + (first_row + target)).store([result], writes)

        self.run(stream, work, consume)


@dataclass(frozen=True)
class IndexLse(EdgeReduction):
    """The LSE of each edge's scores, in base 2."""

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
        def lse(scores: Registers) -> Iterator[Float32]:
            weights, shifts = softmax.exponentiate(scores, scale)
            for total, shift in zip(softmax.row_sums(weights), shifts, strict=True):
                yield ptx.log2(total) - shift

        self.reduce_edges(shared, work, Sources([index_key], [index_query]), lse, partial_lse)


@dataclass(frozen=True)
class Rescore(EdgeReduction):
    """The exact score of each block on a shortlist: the greatest of its edge's scores."""

    def trace(
        self,
        shared: SharedMemory,
        work: DeviceWorkList,
        *,
        index_query: TensorMap | Global,
        index_key: TensorMap,
        scores: Global,
    ) -> None:
        sources = Sources([index_key], [index_query])
        self.reduce_edges(shared, work, sources, softmax.row_maxima, scores)
