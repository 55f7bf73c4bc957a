"""Block selection: index scores, their maximum over each block, and a running top-k.

A thread block keeps a run of index queries in registers, and streams the blocks of their documents
past them. Where queries are few, several thread blocks divide those blocks between them, and
`merge_lists` joins their results.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Uint32, cute

from jax_msa.kernels.abi import ROWS
from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device import fragments, ptx
from jax_msa.kernels.device.flow import Registers, Variable, when
from jax_msa.kernels.device.memory import Global, SharedMemory, SmemTile, async_proxy_fence
from jax_msa.kernels.device.pipeline import BarrierRing, TensorMap, Turns, specialize
from jax_msa.kernels.selection.ranking import Ranking, own_peak
from jax_msa.kernels.selection.rows import NO_DOCUMENT, Problem, Rows

_RESERVED_BYTES = 2048
"""Of a thread block's shared memory: the driver's part, and the barriers."""


class _KeyRing(NamedTuple):
    blocks: SmemTile
    filled: BarrierRing
    released: BarrierRing

    def stage(self, use: Int32) -> SmemTile:
        return self.blocks.copy(ptx.divide(use, self.filled.stages)[1])


@dataclass(frozen=True)
class Select(DeviceKernel):
    row_bytes: int
    block_size: int
    count: int
    rows: int
    """The queries of a thread block: 256, 128 or, in decoding, 64."""
    width: int
    """The keys of a product, a block or a part of one. Long lists need the smaller sizes."""

    @property
    def consumers(self) -> int:
        return min(2, self.rows // ROWS)

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * ptx.WARPGROUP

    @property
    def ctas_per_sm(self) -> int:
        """In decoding thread blocks are brief, so one's start should overlap another's loads."""
        fit = self.shared_budget // (2 * self.block_size * self.row_bytes + _RESERVED_BYTES)
        return min(fit, 2) if self.consumers == 1 else 1

    @property
    def _consumer_registers(self) -> int:
        if self.consumers == 1:
            return 216
        return 240 if self.count > 32 else 232 if self.rows == 256 else 224

    def trace(
        self,
        shared: SharedMemory,
        *,
        index_query: Global,
        index_key: TensorMap,
        scores: Global,
        blocks: Global,
        **problem: Any,
    ) -> None:
        """Takes the fields of `Problem` too. The results are `[B, T, heads, splits, count]`."""
        room = self.shared_budget // self.ctas_per_sm - _RESERVED_BYTES
        stages = min(4 if self.consumers == 2 else 8, room // (self.block_size * self.row_bytes))
        ring = _KeyRing(
            shared.tile(self.block_size, self.row_bytes, stages),
            BarrierRing(shared, stages, arrivals=1),
            BarrierRing(shared, stages, arrivals=4 * self.consumers),
        )
        rows = Rows(Problem(**problem), self.rows, self.block_size)
        specialize(
            lambda: self._produce(ring, rows, index_key),
            lambda consumer: self._consume(
                ring, rows, consumer, index_query, problem["keys"], scores, blocks
            ),
            self.consumers,
            self._consumer_registers,
            self.ctas_per_sm,
        )

    def _produce(self, ring: _KeyRing, rows: Rows, index_key: TensorMap) -> None:
        with when(ptx.warp() == 0):
            key_head, uses = rows.key_head, Variable(0)
            for start, candidates in rows.documents():
                for block in candidates:
                    stage, filled = ring.stage(uses.value), ring.filled[uses.value]
                    ring.released.wait_for_reuse(uses.value)
                    filled.arrive(stage.size)
                    with when(ptx.lane() == 0):
                        corner = [rows.batch, start + block * self.block_size, key_head, Int32(0)]
                        index_key.copy_tile(stage, corner, filled)
                    uses.value += 1

    def _consume(
        self,
        ring: _KeyRing,
        rows: Rows,
        consumer: Int32,
        index_query: Global,
        keys: Int32,
        scores: Global,
        blocks: Global,
    ) -> None:
        bands = self.rows // (self.consumers * ROWS)

        def row(band: Int32 | int, half: Int32 | int) -> Int32:
            return (consumer * bands + band) * ROWS + fragments.own_row(half)

        def ranked_row() -> Int32:
            """The one of its quad's rows whose list this lane keeps."""
            lane = ptx.fresh_lane()
            return row((lane >> 1) & (bands - 1), lane & 1)

        operands = []
        for band in range(bands):
            places, present = zip(*(rows.locate(row(band, half)) for half in (0, 1)), strict=True)
            sources = [index_query.row(i, self.row_bytes // index_query.itemsize) for i in places]
            operands.append(fragments.load_global(sources, self.row_bytes, present))
        ranking, uses = Ranking(self.count), Variable(0)
        turns = Turns(consumer) if self.consumers == 2 else None
        peaks, scored, last = Registers(Float32, 2 * bands, 0.0), Variable(0), Variable(0)

        def rank() -> None:
            score = ptx.maximum(own_peak(list(peaks)), ptx.LEAST_FINITE)
            ranking.offer(ptx.where(scored.value <= last.value, score, -ptx.INFINITY), scored.value)

        for start, candidates in rows.documents():
            own_start, own_last = rows.candidates(ranked_row())
            last.value, scored.value = ptx.where(own_start == start, own_last, -1), NO_DOCUMENT
            for block in candidates:
                ring.filled[uses.value].wait()
                stage, first = ring.stage(uses.value), start + block * self.block_size
                peaks.assign(self._score(operands, stage, first, keys, turns, meanwhile=rank))
                if self.instruction != "wgmma":
                    async_proxy_fence()
                ring.released[uses.value].arrive()
                scored.value = block
                uses.value += 1
            rank()
        if turns:
            turns.close()

        place, present = rows.locate(ranked_row())
        writes = present & ((ptx.lane() & 3) < 2 * bands)
        own_list = place * cute.arch.grid_dim()[1] + cute.arch.block_idx()[1]
        for array, values in ((scores, ranking.scores), (blocks, ranking.blocks)):
            for index, value in enumerate(values):
                (array.row(own_list, self.count) + index).store([value], writes)

    def _score(
        self,
        operands: list[list[Int32]],
        block: SmemTile,
        first_key: Int32,
        keys: Int32,
        turns: Turns | None,
        meanwhile: Callable[[], None],
    ) -> list[Float32]:
        """The peak of each of the thread's rows over its columns of a block."""
        peaks: dict[tuple[int, int], Float32] = {}
        for band, operand in enumerate(operands):
            for part in range(self.block_size // self.width):
                with turns.turn() if turns else contextlib.nullcontext():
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

    def _hide_absent_keys(self, products: Registers, first: Int32, keys: Int32) -> None:
        """A block may reach past either end of a shard's keys."""
        with when((first < 0) | (first + self.width > keys)):
            for index, product in enumerate(products):
                present = Uint32(first + fragments.own_column(index)) < Uint32(keys)
                products[index] = ptx.where(present, product, -ptx.INFINITY)
