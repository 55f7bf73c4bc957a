"""Block selection: index scores, their maximum over each block, and a running top-k.

A thread block holds a run of index queries, and streams the blocks of their documents
past them. Where queries are few, several thread blocks divide those blocks between them, and
`merge_lists` joins their results.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute

from jax_msa.kernels.abi import ROWS, block_mask
from jax_msa.kernels.device import fragments, ptx
from jax_msa.kernels.device.flow import Registers, Variable
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.device.pipeline import TensorMap, eviction_policy, specialize
from jax_msa.kernels.selection.ranking import Ranking, Shortlist, own_peak
from jax_msa.kernels.selection.rows import NO_DOCUMENT, Problem, Rows
from jax_msa.kernels.selection.scoring import RegisterScorer, Scorer, ScoringKernel
from jax_msa.kernels.selection.tcgen05_scoring import Tcgen05Scorer

CACHED_KEY_BYTES = 40 << 20
"""About the most that stays in an H100's L2 cache from one decoding step to the next."""


@dataclass(frozen=True)
class ListingKernel(ScoringKernel):
    """Scores blocks, and offers each to its query's list."""

    count: int

    @property
    def _consumer_registers(self) -> int:
        if self.consumers == 1:
            return 216
        return 240 if self.count > 32 else 232 if self.rows == 256 else 224

    def scan(
        self,
        shared: SharedMemory,
        index_query: Global,
        index_key: TensorMap,
        problem: Problem,
        make_list: Callable[[], Ranking | Shortlist],
        write: Callable[[Any, Int32, Boolean], None],
    ) -> None:
        """`write` gets a lane's list, the place of its row, and whether to store it."""
        scorer = (Tcgen05Scorer if self.instruction == "tcgen05" else RegisterScorer)(self, shared)
        rows, keys = Rows(problem, self.rows, self.block_size), problem.keys

        def consume(consumer: Int32) -> None:
            write(*self._consume(scorer, rows, consumer, index_query, keys, make_list))

        specialize(
            lambda: scorer.produce(index_key, lambda: self._corners(rows), self._key_policy(keys)),
            consume,
            self.consumers,
            self._consumer_registers,
            self.ctas_per_sm,
        )

    def _key_policy(self, keys: Int32) -> Int64 | None:
        """In decoding, evict-first if the index keys are too many to stay in the L2 cache.

        There the grid's first axis counts batch rows times key heads, each with `keys` keys.
        """
        if self.rows > ROWS:
            return None
        return eviction_policy(keys * cute.arch.grid_dim()[0] > CACHED_KEY_BYTES // self.row_bytes)

    def _corners(self, rows: Rows) -> Iterator[list[Int32]]:
        key_head = rows.key_head
        for start, candidates in rows.documents():
            for block in candidates:
                yield [rows.batch, start + block * self.block_size, key_head, Int32(0)]

    def _consume(
        self,
        scorer: Scorer,
        rows: Rows,
        consumer: Int32,
        index_query: Global,
        keys: Int32,
        make_list: Callable[[], Ranking | Shortlist],
    ) -> tuple[Ranking | Shortlist, Int32, Boolean]:
        bands = self.bands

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
        scorer.begin(consumer, operands)
        ranking, scored, last = make_list(), Variable(0), Variable(0)
        peaks = Registers(Int32 if self.dtype == "s8" else Float32, 2 * bands, 0)

        def rank() -> None:
            ranking.offer(own_peak(list(peaks)), scored.value, scored.value <= last.value)

        for start, candidates in rows.documents():
            own_start, own_last = rows.candidates(ranked_row())
            last.value, scored.value = ptx.where(own_start == start, own_last, -1), NO_DOCUMENT
            for block in candidates:
                peaks.assign(scorer.peaks(start + block * self.block_size, keys, meanwhile=rank))
                scored.value = block
            rank()
        scorer.end()

        place, present = rows.locate(ranked_row())
        return ranking, place, present & ((ptx.lane() & 3) < 2 * bands)


@dataclass(frozen=True)
class Select(ListingKernel):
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

        def write(ranking: Ranking, place: Int32, only_if: Boolean) -> None:
            own_list = place * cute.arch.grid_dim()[1] + cute.arch.block_idx()[1]
            ranking.store(scores, blocks, own_list, only_if)

        make_list = partial(Ranking, self.count)
        self.scan(shared, index_query, index_key, Problem(**problem), make_list, write)


@dataclass(frozen=True)
class Estimate(ListingKernel):
    """Estimates scores from int8 operands, and keeps each query's shortlist."""

    def trace(
        self,
        shared: SharedMemory,
        *,
        index_query: Global,
        index_key: TensorMap,
        rows: Int32,
        entries: Global,
        **problem: Any,
    ) -> None:
        """`entries` is `[splits, count, rows]`, best first."""

        def write(shortlist: Shortlist, place: Int32, only_if: Boolean) -> None:
            first = cute.arch.block_idx()[1] * self.count
            for index, entry in enumerate(shortlist.finish()):
                (entries.row(first + index, rows) + place).store([entry], only_if)

        make_list = partial(Shortlist, self.count, block_mask(self.block_size))
        self.scan(shared, index_query, index_key, Problem(**problem), make_list, write)
