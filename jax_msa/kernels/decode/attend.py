"""Attention of one edge's rows over its keys alone. A thread block serves one edge and KV head."""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device import fragments, ptx, softmax
from jax_msa.kernels.device.flow import Registers, run_time_range, when
from jax_msa.kernels.device.memory import (
    Global,
    SharedMemory,
    SmemTile,
    async_proxy_fence,
    store_shared,
)
from jax_msa.kernels.device.pipeline import Barrier, StageBarriers, TensorMap, eviction_policy


@dataclass(frozen=True)
class Decode(DeviceKernel):
    head_size: int
    block_size: int

    @property
    def threads(self) -> int:
        return ptx.WARPGROUP

    @property
    def ctas_per_sm(self) -> int:
        """Nothing within a thread block hides its loads, so several must run side by side."""
        return 3 if self.head_size <= 128 else 1

    def trace(
        self,
        shared: SharedMemory,
        *,
        query: Global,
        key: TensorMap,
        value: TensorMap,
        blocks: Global,
        start: Global,
        position: Global,
        queries: Int32,
        keys: Int32,
        heads: Int32,
        heads_per_key: Int32,
        parts: Int32,
        group: Int32,
        scale: Float32,
        partials: Global,
        partial_lse: Global,
    ) -> None:
        """A token has `heads` groups of `group` rows; `parts` groups share an index head.

        The grid is groups by slots, and the results are `[query rows, slots, ...]`.
        """
        tiles = [shared.tile(self.block_size, 2 * self.head_size) for _ in (key, value)]
        barriers = StageBarriers(shared, len(tiles), arrivals=1)
        cute.arch.mbarrier_init_fence()
        async_proxy_fence()
        cute.arch.barrier()

        (number, slot, _), slots = cute.arch.block_idx(), cute.arch.grid_dim()[1]
        token, head = ptx.divide(number, heads)
        block = (blocks.row(ptx.divide(number, parts)[0], slots) + slot).load(Int32)
        document, last = ((array + token).load(Int32) for array in (start, position))
        rows = [number * group + fragments.own_row(half) for half in range(2)]
        present = [fragments.own_row(half) < group for half in range(2)]
        operand = fragments.load_global(
            [query.row(row, self.head_size) for row in rows], 2 * self.head_size, present
        )

        first = document + block * self.block_size
        low = cutlass.max(first, 0)
        length = cutlass.min(first + (self.block_size - 1), last, keys - 1) - low + 1
        lse = Registers(Float32, 2, -ptx.INFINITY)
        with when((block >= 0) & (length > 0)):
            filled = [barriers[Int32(index)] for index in range(len(tiles))]
            column = ptx.divide(head, heads_per_key)[0] * self.head_size
            corner = [ptx.divide(token, queries)[0], low, column]
            with when(ptx.warp() == 0):
                for source, tile, barrier in zip((key, value), tiles, filled, strict=True):
                    barrier.arrive(tile.size)
                    with when(ptx.lane() == 0):
                        source.copy_tile(tile, corner, barrier, eviction_policy(streaming=True))
            out = self._attend(operand, tiles, filled, length, scale, lse)
            for row, words, is_present in zip(rows, out, present, strict=True):
                target = partials.row(row * slots + slot, self.head_size)
                fragments.store_partial(target, words, is_present)
        for row, row_lse, is_present in zip(rows, lse, present, strict=True):
            writes = is_present & ((ptx.lane() & 3) == 0)
            (partial_lse + (row * slots + slot)).store([row_lse], writes)

    def _attend(
        self,
        queries: list[Int32],
        tiles: list[SmemTile],
        filled: list[Barrier],
        length: Int32,
        scale: Float32,
        lse: Registers,
    ) -> list[list[Int32]]:
        """The thread's two output rows over the first `length` keys. Their LSE goes to `lse`."""
        (keys, values), matrix = tiles, self.matrix
        filled[0].wait()
        scores = matrix.start(queries, keys.T)
        matrix.finish(scores)
        with when(length < self.block_size):
            for index, score in enumerate(scores):
                scores[index] = ptx.where(
                    fragments.own_column(index) < length, score, -ptx.INFINITY
                )
        exponentials, shifts = softmax.exponentiate(scores, scale)
        row_sums, weights = softmax.row_sums(exponentials), ptx.pack(self.dtype, exponentials)
        lse.assign(ptx.log2(total) - shift for total, shift in zip(row_sums, shifts, strict=True))

        filled[1].wait()
        with when(length < self.block_size):
            _clear_rows(values, length)
        out = matrix.start(weights, values)
        matrix.finish(out)
        inverses = [ptx.reciprocal(total) for total in row_sums]
        return [
            ptx.pack(self.dtype, [x * inverse for x in fragments.row_values(list(out), half)])
            for half, inverse in enumerate(inverses)
        ]


def _clear_rows(tile: SmemTile, first: Int32) -> None:
    """Zeroes the rows from `first` on, since a weight of zero would not stop a NaN in them."""
    for chunk in run_time_range(8 * first + ptx.thread(), 8 * tile.rows, ptx.WARPGROUP):
        for panel in range(tile.panels):
            store_shared(tile.panel(panel).address + 16 * chunk, [Int32(0)] * 4)
    async_proxy_fence()
    cute.arch.barrier()
