"""Attention of each edge's rows over its keys alone: a partial output, and its LSE."""

from dataclasses import dataclass
from functools import partial

from cutlass import Float32, Int32

from jax_msa.kernels.device import fragments, ptx, softmax
from jax_msa.kernels.device.flow import when
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.device.pipeline import TensorMap
from jax_msa.kernels.key_major import tiles
from jax_msa.kernels.key_major.span import DeviceWorkList, Span
from jax_msa.kernels.key_major.stream import Sources, Stream
from jax_msa.kernels.key_major.streaming_kernel import StreamingKernel


@dataclass(frozen=True)
class Forward(StreamingKernel):
    needs = tiles.FORWARD

    def trace(
        self,
        shared: SharedMemory,
        work: DeviceWorkList,
        *,
        query: TensorMap | Global,
        key: TensorMap,
        value: TensorMap,
        scale: Float32,
        partials: Global,
        partial_lse: Global,
    ) -> None:
        stream = self.stream(shared, Sources(keys=[key, value], rows=[query]))
        self.run(stream, work, partial(self._consume, stream, work, scale, partials, partial_lse))

    def _consume(
        self,
        stream: Stream,
        work: DeviceWorkList,
        scale: Float32,
        partials: Global,
        partial_lse: Global,
        consumer: Int32,
    ) -> None:
        matrix, early = self.matrix, self.schedule.releases_early
        first_row = Span(work).scratch_offset * self.group
        for step in stream.steps(consumer):
            (queries,), (keys, values) = step.rows, step.keys
            scores = matrix.start(queries, keys.T)
            matrix.finish(scores)
            with when(step.masked):
                step.mask(scores, -ptx.INFINITY)
            if early:
                targets = step.partial_rows()
                step.release()
            weights, shifts = softmax.exponentiate(scores, scale)
            row_sums = softmax.row_sums(weights)
            out = matrix.start(ptx.pack(self.dtype, weights), values)
            if not early:
                targets = step.partial_rows()
            matrix.finish(out)
            if not early:
                step.release()

            for half, target in enumerate(targets):
                inverse = ptx.reciprocal(row_sums[half])
                normalised = [value * inverse for value in fragments.row_values(list(out), half)]
                row, used = first_row + target, target >= 0
                fragments.store_partial(
                    partials.row(row, self.head_size), ptx.pack(self.dtype, normalised), used
                )
                lse = ptx.log2(row_sums[half]) - shifts[half]
                (partial_lse + row).store([lse], used & ((ptx.lane() & 3) == 0))
