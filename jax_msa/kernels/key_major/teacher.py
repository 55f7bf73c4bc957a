"""The teacher of the index loss: each edge's attention probabilities, summed over its heads."""

from dataclasses import dataclass

from cutlass import Float32, Int32

from jax_msa.kernels.abi import PANEL_BYTES, ROWS
from jax_msa.kernels.device import fragments, ptx, softmax
from jax_msa.kernels.device.flow import Registers, Variable, run_time_range, when
from jax_msa.kernels.device.matrix import Left
from jax_msa.kernels.device.memory import Global, SharedMemory, store_shared
from jax_msa.kernels.device.pipeline import TensorMap
from jax_msa.kernels.key_major.span import DeviceWorkList, Span
from jax_msa.kernels.key_major.stream import Schedule, Sources, Step
from jax_msa.kernels.key_major.streaming_kernel import StreamingKernel


class HeadSums:
    """Sums a matrix of keys by rows over each edge's rows, and writes it out as edges by keys.

    The sum is a product with a constant matrix of zeros and ones, which serves any group size.
    """

    def __init__(self, kernel: StreamingKernel, shared: SharedMemory):
        self._kernel = kernel
        if kernel.group == 1:
            return
        edges = ROWS // kernel.group
        tile = shared.tile(-(-edges // 16) * 16, PANEL_BYTES)  # `ldmatrix` reads 16 rows.
        for index in run_time_range(ptx.thread(), 8 * tile.rows, kernel.threads):
            edge, chunk = ptx.divide(index, 8)
            owners = [ptx.divide(8 * chunk + column, kernel.group)[0] for column in range(8)]
            ones = [ptx.where(owner == edge, Float32(1.0), 0.0) for owner in owners]
            store_shared(tile.chunk(edge, chunk), ptx.pack(kernel.dtype, ones))
        self._membership = tile.band(0, -(-edges // 8) * 8)

    def start(self, probabilities: list[Int32]) -> Registers:
        """Begins the sum, which must be finished like any product."""
        if self._kernel.group > 1:
            return self._kernel.matrix.start(probabilities, self._membership.T)
        words = Registers(Int32, len(probabilities))
        words.assign(probabilities)
        return words

    def store(self, sums: Registers, teacher: Global, step: Step, band: Int32 | int) -> None:
        """Writes the sums for 64 of the keys. `teacher` is the span's part of the array."""
        kernel = self._kernel
        words = ptx.pack(kernel.dtype, list(sums)) if kernel.group > 1 else list(sums)
        text = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
        flipped = [ptx.asm(text, [Int32], [word]) for word in words]
        for index in range(0, len(words), 2):
            edge = 4 * index + (ptx.lane() >> 2)
            keys, column = fragments.widen(flipped[index], flipped[index + 1])
            row = teacher.row(step.cursor + edge, kernel.block_size)
            (row + (ROWS * band + 16 * ptx.warp() + column)).store(keys, edge < step.edges)


@dataclass(frozen=True)
class Teacher(StreamingKernel):
    @property
    def schedule(self) -> Schedule:
        return Schedule(
            consumers=3, cooperative=False, gatherers=3, stages=9, key_buffers=2, registers=152
        )

    def trace(
        self,
        shared: SharedMemory,
        work: DeviceWorkList,
        *,
        query: TensorMap | Global,
        key: TensorMap,
        lse: Global,
        scale: Float32,
        teacher: Global,
    ) -> None:
        head_sums = HeadSums(self, shared)
        stream = self.stream(shared, Sources([key], [query], scalars=[lse], loads_keys=True))
        matrix, bands = self.matrix, range(self.block_size // ROWS)

        def consume(consumer: Int32) -> None:
            own_teacher = teacher.row(Span(work).scratch_offset, self.block_size)
            # With both operands in shared memory, a product 64 columns wide is bound by reading
            # them. So as many keys as there is room for wait in registers.
            resident, loaded = Registers(Int32, self.head_size // 4, 0), Variable(-1)
            for step in stream.steps(consumer):
                first, *others = (step.keys[0].band(band, ROWS) for band in bands)
                with when(step.ordinal != loaded.value):
                    loaded.value = step.ordinal
                    resident.assign(fragments.load(first))
                keys: list[Left] = [list(resident), *others]
                scores = [matrix.start(each, step.rows[0].T) for each in keys]
                matrix.finish(*scores)
                with when(step.masked):
                    for band in bands:
                        step.mask_transposed(scores[band], band, -ptx.INFINITY)
                totals = step.column_scalars(0)
                words = [
                    ptx.pack(self.dtype, softmax.probabilities(scores[band], scale, totals))
                    for band in bands
                ]
                step.release()
                sums = [head_sums.start(words[band]) for band in bands]
                matrix.finish(*sums)
                for band in bands:
                    head_sums.store(sums[band], own_teacher, step, band)

        self.run(stream, work, consume)
