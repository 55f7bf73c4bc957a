"""Block selection: index scores, their maximum over each block, and a running top-k.

A thread block keeps a run of one head's index queries in registers, and streams the blocks of their
documents past them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, cute

from jax_msa.kernels.abi import NO_DOCUMENT, ROWS
from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device import fragments, ptx
from jax_msa.kernels.device.flow import Registers, Variable, repeat_while, run_time_range, when
from jax_msa.kernels.device.fragments import STEP_BYTES
from jax_msa.kernels.device.memory import Global, SharedMemory, SmemTile
from jax_msa.kernels.device.pipeline import BarrierRing, TensorMap, Turns, specialize
from jax_msa.kernels.selection.ranking import Ranking, own_peak

CONSUMERS = 2
STAGES = 4


@dataclass(frozen=True)
class Select(DeviceKernel):
    row_bytes: int
    block_size: int
    count: int
    tokens: int
    """The queries of a thread block, 256 or 128."""
    width: int
    """The keys of a product, a block or a part of one. Long lists need the smaller sizes."""

    @property
    def threads(self) -> int:
        return (CONSUMERS + 1) * ptx.WARPGROUP

    def trace(
        self,
        shared: SharedMemory,
        *,
        index_query: Global,
        index_key: TensorMap,
        starts: Global,
        lasts: Global,
        queries: Int32,
        keys: Int32,
        heads: Int32,
        heads_per_key: Int32,
        init_blocks: Int32,
        scores: Global,
        blocks: Global,
    ) -> None:
        """`starts` and `lasts` give each query's document and last candidate, in whole runs."""
        ring = shared.tile(self.block_size, self.row_bytes, STAGES)
        filled = BarrierRing(shared, STAGES, arrivals=1)
        released = BarrierRing(shared, STAGES, arrivals=4 * CONSUMERS)
        channels, bands = self.row_bytes // index_key.itemsize, self.tokens // (CONSUMERS * ROWS)

        # Later queries have more to do, so they go first.
        rest, head = ptx.divide(cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0], heads)
        batch, run = ptx.divide(rest, ptx.divide(queries + (self.tokens - 1), self.tokens)[0])

        def read(array: Global, place: Int32, only_if: Boolean | bool = True) -> Int32:
            return (array.row(rest, self.tokens) + place).load(Int32, only_if, -1)

        def read_all(array: Global) -> list[Int32]:
            lane = ptx.fresh_lane()
            return [read(array, lane + first) for first in range(0, self.tokens, ptx.WARP)]

        def documents() -> Iterator[tuple[Int32, Iterator[Int32]]]:
            for start, last in _documents(lambda: read_all(starts), lambda: read_all(lasts)):
                first = cutlass.max(init_blocks, -start >> (self.block_size.bit_length() - 1))
                yield start, run_time_range(first, last + 1)

        def row(place: Int32) -> Int32:
            token = cutlass.min(run * self.tokens + place, queries - 1)
            return (batch * queries + token) * heads + head

        def produce() -> None:
            with when(ptx.warp() == 0):
                column, used = ptx.divide(head, heads_per_key)[0] * channels, Variable(0)
                for start, candidates in documents():
                    for block in candidates:
                        stage, landed = ring.copy(used.value & (STAGES - 1)), filled[used.value]
                        released.wait_for_reuse(used.value)
                        landed.arrive(stage.size)
                        with when(ptx.lane() == 0):
                            corner = [batch, start + block * self.block_size, column]
                            index_key.copy_tile(stage, corner, landed)
                        used.value += 1

        def consume(consumer: Int32) -> None:
            def place(band: Int32 | int, half: Int32 | int) -> Int32:
                return (consumer * bands + band) * ROWS + fragments.own_row(half)

            def own_place() -> Int32:
                lane = ptx.fresh_lane()
                return place((lane >> 1) & (bands - 1), lane & 1)

            operands = [
                self._load_queries([index_query.row(row(place(band, h)), channels) for h in (0, 1)])
                for band in range(bands)
            ]
            ranking, turns, used = Ranking(self.count), Turns(consumer), Variable(0)
            peaks, scored, last = Registers(Float32, 2 * bands, 0.0), Variable(0), Variable(0)

            def rank() -> None:
                score = ptx.maximum(own_peak(list(peaks)), ptx.LEAST_FINITE)
                wanted = scored.value <= last.value
                ranking.offer(ptx.where(wanted, score, -ptx.INFINITY), scored.value)

            for start, candidates in documents():
                mine = read(starts, own_place()) == start
                last.value = read(lasts, own_place(), mine)
                scored.value = NO_DOCUMENT
                for block in candidates:
                    filled[used.value].wait()
                    stage, first = (
                        ring.copy(used.value & (STAGES - 1)),
                        start + block * self.block_size,
                    )
                    peaks.assign(self._score(operands, stage, first, keys, turns, meanwhile=rank))
                    released[used.value].arrive()
                    scored.value = block
                    used.value += 1
                rank()
            turns.close()

            own = own_place()
            writes = (run * self.tokens + own < queries) & ((ptx.lane() & 3) < 2 * bands)
            for array, values in ((scores, ranking.scores), (blocks, ranking.blocks)):
                for index, value in enumerate(values):
                    (array.row(row(own), self.count) + index).store([value], writes)

        registers = 240 if self.count > 32 else 232 if bands == 2 else 224
        specialize(produce, consume, CONSUMERS, registers)

    def _score(
        self,
        operands: list[list[Int32]],
        block: SmemTile,
        first_key: Int32,
        keys: Int32,
        turns: Turns,
        meanwhile: Callable[[], None],
    ) -> list[Float32]:
        """The peak of each of the thread's rows over its columns of a block."""
        peaks: dict[tuple[int, int], Float32] = {}
        for band, operand in enumerate(operands):
            for part in range(self.block_size // self.width):
                with turns.turn():
                    products = self.matrix.start(operand, block.band(part, self.width).T)
                if not peaks:
                    meanwhile()
                self.matrix.finish(products)
                if self.width < ROWS:  # Left free to overlap the parts, ptxas would spill.
                    products.assign(ptx.scheduling_fence(list(products)))
                self._hide_absent_keys(products, first_key + part * self.width, keys)
                for half in range(2):
                    values = fragments.row_values(list(products), half)
                    earlier = [peaks[band, half]] if part else []
                    peaks[band, half] = ptx.reduce(ptx.maximum, values + earlier)
        return list(peaks.values())

    def _load_queries(self, rows: list[Global]) -> list[Int32]:
        """The thread's words of a left operand, given its two rows."""
        return [
            (row + (offset + 4 * (ptx.lane() & 3)) // row.itemsize).load(Int32)
            for offset in range(0, self.row_bytes, STEP_BYTES // 2)
            for row in rows
        ]

    def _hide_absent_keys(self, products: Registers, first: Int32, keys: Int32) -> None:
        """A block may reach past either end of a shard's keys."""
        with when((first < 0) | (first + self.width > keys)):
            for index, product in enumerate(products):
                present = Uint32(first + fragments.own_column(index)) < Uint32(keys)
                products[index] = ptx.where(present, product, -ptx.INFINITY)


def _documents(
    starts: Callable[[], list[Int32]], lasts: Callable[[], list[Int32]]
) -> Iterator[tuple[Int32, Int32]]:
    """The start of each of a run's documents that has candidates, and its last candidate."""
    start = Variable(-NO_DOCUMENT)

    def find_next() -> Boolean:
        later = [ptx.where(other > start.value, other, NO_DOCUMENT) for other in starts()]
        start.value = ptx.across_warp("min", ptx.reduce(cutlass.min, later))
        return start.value != NO_DOCUMENT

    with repeat_while(find_next):
        pairs = zip(starts(), lasts(), strict=True)
        own = [ptx.where(other == start.value, last, -1) for other, last in pairs]
        yield start.value, ptx.across_warp("max", ptx.reduce(cutlass.max, own))
