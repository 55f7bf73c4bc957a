"""Turns attention probabilities into the teacher, by summing them over each edge's query heads."""

from cutlass import Boolean, Float32, Int32, cute

from jax_msa.kernels.abi import PANEL_BYTES, ROWS
from jax_msa.kernels.device import fragments, ptx
from jax_msa.kernels.device.flow import Registers, run_time_range
from jax_msa.kernels.device.memory import Global, SharedMemory, store_shared
from jax_msa.kernels.key_major.stream import Step
from jax_msa.kernels.key_major.streaming_kernel import StreamingKernel
from jax_msa.kernels.key_major.tiles import membership_rows


class HeadSums:
    """Sums a matrix of keys by rows over each edge's rows, and writes it out as edges by keys.

    The sum is a product with a constant matrix that has a one where a row belongs to an edge. That
    serves any group size.
    """

    def __init__(self, kernel: StreamingKernel, shared: SharedMemory):
        self._kernel = kernel
        if kernel.group == 1:
            return
        tile = shared.tile(membership_rows(kernel.group), PANEL_BYTES)
        for index in run_time_range(ptx.thread(), 8 * tile.rows, kernel.threads):
            edge, chunk = ptx.divide(index, 8)
            owners = [ptx.divide(8 * chunk + column, kernel.group)[0] for column in range(8)]
            ones = [ptx.where(owner == edge, Float32(1.0), 0.0) for owner in owners]
            store_shared(tile.chunk(edge, chunk), ptx.pack(kernel.dtype, ones))
        edges = ROWS // kernel.group
        self._membership = tile.band(0, -(-edges // 8) * 8)

    def start(self, probabilities: list[Int32]) -> Registers:
        """Begins the sum, which must be finished like any product."""
        if self._kernel.group > 1:
            return self._kernel.matrix.start(probabilities, self._membership.T)
        words = Registers(Int32, len(probabilities))
        words.assign(probabilities)
        return words

    def store(
        self,
        sums: Registers,
        teacher: Global,
        step: Step,
        band: Int32 | int,
        only_if: Boolean | bool = True,
    ) -> None:
        """Writes the sums for 64 of the keys. `teacher` is the span's part of the array."""
        kernel = self._kernel
        words = ptx.pack(kernel.dtype, list(sums)) if kernel.group > 1 else list(sums)
        transposed = [Int32(cute.arch.movmatrix_trans(word)) for word in words]
        for index in range(0, len(words), 2):
            edge = 4 * index + (ptx.lane() >> 2)
            left, right = [transposed[index]], [transposed[index + 1]]
            keys, column = fragments.widen(left, right, kernel.recomputes)
            row = teacher.row(step.teacher_row(edge), kernel.block_size)
            row += ROWS * band + 16 * ptx.warp() + column
            row.store(keys, (edge < step.edges) & only_if, streaming=step.adds_dq)
