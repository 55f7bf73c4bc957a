"""Block selection: index scores, their maximum over each block, and a running top-k.

A thread block keeps a run of one head's index queries in registers and streams the blocks of their
documents past them. Each of a quad's four lanes keeps the sorted list of one of the quad's rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from jax_msa.kernels import fragments, ptx
from jax_msa.kernels.base import Kernel
from jax_msa.kernels.flow import Registers, Variable, repeat_while, run_time_range, when
from jax_msa.kernels.fragments import ROWS, STEP_BYTES
from jax_msa.kernels.memory import Global, SharedMemory
from jax_msa.kernels.pipeline import BarrierRing, TensorMap, Turns, specialize

CONSUMERS = 2
STAGES = 4
NO_DOCUMENT = 2**31 - 1


class Ranking:
    """A thread's best blocks so far, best first."""

    def __init__(self, count: int):
        self.scores = Registers(Float32, count, -ptx.INFINITY)
        self.blocks = Registers(Int32, count, -1)

    def offer(self, score: Float32, block: Int32) -> None:
        """Blocks come in ascending order, so of equal scores the lower block stays ahead."""
        last = len(self.scores) - 1
        with when(ptx.ballot(score > self.scores[last]) != 0):
            beats = [score > held for held in self.scores]
            for place in range(last, -1, -1):
                for held, offered in ((self.scores, score), (self.blocks, block)):
                    new = (
                        ptx.where(beats[place - 1], held[place - 1], offered) if place else offered
                    )
                    held[place] = ptx.where(beats[place], new, held[place])


@dataclass(frozen=True)
class Select(Kernel):
    row_bytes: int
    block_size: int
    count: int
    tokens: int
    """The queries of a thread block: 256, or 128 where long lists need the registers."""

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
        filled = BarrierRing(shared, STAGES, warps=1)
        released = BarrierRing(shared, STAGES, warps=4 * CONSUMERS)
        channels = self.row_bytes // index_key.itemsize
        matrix, bands = self.matrix, self.tokens // (CONSUMERS * ROWS)

        # Later queries have more to do, so they go first.
        runs, _ = ptx.divide(queries + (self.tokens - 1), self.tokens)
        rest, head = ptx.divide(cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0], heads)
        batch, run = ptx.divide(rest, runs)
        own_starts, own_lasts = (array.row(rest, self.tokens) for array in (starts, lasts))

        def documents() -> Iterator[tuple[Int32, Iterator[Int32]]]:
            for start, last in self._documents(own_starts, own_lasts):
                first = cutlass.max(init_blocks, -start >> (self.block_size.bit_length() - 1))
                yield start, run_time_range(first, last + 1)

        def produce() -> None:
            with when(ptx.warp() == 0):
                column, used = ptx.divide(head, heads_per_key)[0] * channels, Variable(0)
                for start, candidates in documents():
                    for block in candidates:
                        released.wait_for_reuse(used.value)
                        filled[used.value].arrive(ring.size)
                        with when(ptx.lane() == 0):
                            corner = [batch, start + block * self.block_size, column]
                            index_key.copy_tile(
                                ring.copy(used.value & (STAGES - 1)), corner, filled[used.value]
                            )
                        used.value += 1

        def consume(consumer: Int32) -> None:
            def place(band: Int32 | int, half: Int32 | int) -> Int32:
                return (consumer * bands + band) * ROWS + fragments.own_row(half)

            def row(place: Int32) -> Int32:
                token = cutlass.min(run * self.tokens + place, queries - 1)
                return (batch * queries + token) * heads + head

            operands = [
                self._load_queries(
                    [index_query.row(row(place(band, half)), channels) for half in range(2)]
                )
                for band in range(bands)
            ]
            own = place((ptx.lane() >> 1) & (bands - 1), ptx.lane() & 1)
            ranking, used = Ranking(self.count), Variable(0)
            turns = Turns(consumer)

            for start, candidates in documents():
                mine = (own_starts + own).load(Int32) == start
                last = (own_lasts + own).load(Int32, mine, -1)
                peaks, scored = Registers(Float32, 2 * bands, 0.0), Variable(NO_DOCUMENT)

                def rank(
                    peaks: Registers = peaks, scored: Variable = scored, last: Int32 = last
                ) -> None:
                    score = ptx.maximum(_own_peak(list(peaks)), ptx.LEAST_FINITE)
                    ranking.offer(
                        ptx.where(scored.value <= last, score, -ptx.INFINITY), scored.value
                    )

                for block in candidates:
                    filled[used.value].wait()
                    for band in range(bands):
                        with turns.turn():
                            products = matrix.start(
                                operands[band], ring.copy(used.value & (STAGES - 1)).T
                            )
                        if band == 0:  # The last block is ranked while the tensor cores work.
                            rank()
                        matrix.finish(products)
                        if band == bands - 1:
                            released[used.value].arrive()
                        self._hide_absent_keys(products, start + block * self.block_size, keys)
                        for half in range(2):
                            peaks[2 * band + half] = ptx.reduce(
                                ptx.maximum, fragments.row_values(list(products), half)
                            )
                    scored.value = block
                    used.value += 1
                rank()

            turns.close()
            writes = (run * self.tokens + own < queries) & ((ptx.lane() & 3) < 2 * bands)
            for array, values in ((scores, ranking.scores), (blocks, ranking.blocks)):
                for index, value in enumerate(values):
                    (array.row(row(own), self.count) + index).store([value], writes)

        specialize(produce, consume, CONSUMERS)

    def _documents(self, starts: Global, lasts: Global) -> Iterator[tuple[Int32, Int32]]:
        """The start of each of the run's documents that has candidates, and its last candidate."""
        start = Variable(-NO_DOCUMENT)

        def read(array: Global) -> list[Int32]:
            return [
                (array + ptx.lane() + first).load(Int32)
                for first in range(0, self.tokens, ptx.WARP)
            ]

        def find_next() -> ptx.Boolean:
            later = [ptx.where(other > start.value, other, NO_DOCUMENT) for other in read(starts)]
            start.value = ptx.across_warp("min", ptx.reduce(cutlass.min, later))
            return start.value != NO_DOCUMENT

        with repeat_while(find_next):
            pairs = zip(read(starts), read(lasts), strict=True)
            own = [ptx.where(other == start.value, last, -1) for other, last in pairs]
            yield start.value, ptx.across_warp("max", ptx.reduce(cutlass.max, own))

    def _load_queries(self, rows: list[Global]) -> list[Int32]:
        """The thread's words of a left operand, given its two rows."""
        return [
            (row + (offset + 4 * (ptx.lane() & 3)) // row.itemsize).load(Int32)
            for offset in range(0, self.row_bytes, STEP_BYTES // 2)
            for row in rows
        ]

    def _hide_absent_keys(self, products: Registers, first: Int32, keys: Int32) -> None:
        """A block may reach past either end of a shard's keys."""
        with when((first < 0) | (first + self.block_size > keys)):
            for index, product in enumerate(products):
                present = cutlass.Uint32(first + fragments.own_column(index)) < cutlass.Uint32(keys)
                products[index] = ptx.where(present, product, -ptx.INFINITY)


def _own_peak(peaks: list[Float32]) -> Float32:
    """Given each lane's peaks in the quad's two or four rows, the whole peak of the lane's row."""
    for distance in (1, 2):
        if len(peaks) == 1:
            return ptx.maximum(peaks[0], ptx.exchange(peaks[0], distance))
        upper = (ptx.lane() & distance) != 0
        peaks = [
            ptx.maximum(ptx.where(upper, b, a), ptx.exchange(ptx.where(upper, a, b), distance))
            for a, b in zip(peaks[::2], peaks[1::2], strict=True)
        ]
    return peaks[0]
