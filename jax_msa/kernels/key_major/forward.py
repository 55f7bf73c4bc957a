"""Attention of each edge's rows over its keys alone, written to the edge's slot."""

from dataclasses import dataclass

from cutlass import Float32, Int32

from jax_msa.kernels.device import fragments, ptx, softmax
from jax_msa.kernels.device.flow import when
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.device.pipeline import TensorMap
from jax_msa.kernels.key_major.span import DeviceWorkList, Span
from jax_msa.kernels.key_major.stream import Schedule, Sources
from jax_msa.kernels.key_major.streaming_kernel import StreamingKernel


@dataclass(frozen=True)
class Forward(StreamingKernel):
    @property
    def schedule(self) -> Schedule:
        # A step is a chain of product, softmax and product; three at once overlap the units.
        return Schedule(
            consumers=3, cooperative=False, gatherers=3, stages=6, key_buffers=2, registers=152
        )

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
        matrix = self.matrix

        def consume(consumer: Int32) -> None:
            first_slot = Span(work).scratch_offset * self.group
            for step in stream.steps(consumer):
                (queries,), (keys, values) = step.rows, step.keys
                scores = matrix.start(queries, keys.T)
                matrix.finish(scores)
                with when(step.masked):
                    step.mask(scores, -ptx.INFINITY)
                powers, shifts = softmax.exponentiate(scores, scale)
                totals = softmax.row_sums(powers)
                out = matrix.start(ptx.pack(self.dtype, powers), values)
                targets = step.partial_rows()
                matrix.finish(out)
                step.release()

                for half, target in enumerate(targets):
                    inverse = ptx.reciprocal(totals[half])
                    row = [value * inverse for value in fragments.row_values(list(out), half)]
                    slot, used = first_slot + target, target >= 0
                    fragments.store_partial(
                        partials.row(slot, self.head_size), ptx.pack(self.dtype, row), used
                    )
                    lse = ptx.log2(totals[half]) - shifts[half]
                    (partial_lse + slot).store([lse], used & ((ptx.lane() & 3) == 0))

        self.run(stream, work, consume)
