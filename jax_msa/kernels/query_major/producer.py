"""The warp that loads each tile's queries, partial outputs, keys and values into the pipeline."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32

from jax_msa.kernels.abi import TILE_ROWS, TileRecord, shared_window_words
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.flow import Variable, run_time_range, when
from jax_msa.kernels.device.memory import Global, store_shared
from jax_msa.kernels.device.pipeline import TensorMap, copy_by_thread, copy_contiguous
from jax_msa.kernels.query_major.stages import KeyBounds, Pipelines, TileHeader


@dataclass(frozen=True)
class TileOperands:
    """The parameters that every launch has; `QueryMajor.trace` describes them."""

    query: TensorMap
    key: TensorMap
    value: TensorMap
    start: Global
    last: Global
    queries: Int32
    heads: Int32
    heads_per_key: Int32
    parts: Int32


@dataclass(frozen=True)
class Selection:
    """What `split` and the key-major kernel left for a sparse launch."""

    shared_windows: Global
    partial_counts: Global
    partials: Global
    partial_lse: Global
    most_windows: Int32
    span_length: Int32
    capacity: Int32


class _Row(NamedTuple):
    """One of the four rows of a tile whose metadata a lane writes."""

    number: Int32
    token: Int32
    start: Int32
    last: Int32
    """-1 for a row past the tile's tokens."""


class Producer:
    def __init__(
        self,
        pipelines: Pipelines,
        operands: TileOperands,
        *,
        head_size: int,
        window: int,
        group: int,
    ):
        self._pipeline, self._query_pipeline = pipelines
        self._operands = operands
        self._head_size, self._window, self._group = head_size, window, group
        self._uses = Variable(0)
        self._query_uses = Variable(0) if self._query_pipeline else self._uses

    def load_tile(
        self, tiles: Global, number: Int32, part: Int32, selection: Selection | None
    ) -> None:
        """Fills every stage of one tile, for one of the KV heads of its index head."""
        record = tiles.row(number, len(TileRecord._fields))
        tile = TileRecord(*record.load_vector(Int32, 4), *(record + 4).load_vector(Int32, 4))
        head, rows = self.begin_tile(tile, part)
        if selection is not None:
            self._load_partials(selection, tile, number, part, rows)

        column = self.key_column(head)
        for index in run_time_range(0, tile.windows):
            if selection is None:
                first, wanted = tile.origin + index * self._window, [Boolean(True)] * len(rows)
            else:
                words = shared_window_words(self._group)
                entries = selection.shared_windows.row(number, selection.most_windows * words)
                first, wanted = self.read_shared_window(entries + index * words, rows)
            self.load_window(tile, column, first, rows, wanted)

    def begin_tile(self, tile: TileRecord[Int32], part: Int32) -> tuple[Int32, list[_Row]]:
        """Fills the queries' stage. Returns the number of their group, and the lane's rows."""
        operands = self._operands
        head = tile.index_head * operands.parts + part
        first_token = tile.batch * operands.queries + tile.token
        rows = [
            self._describe_row(ptx.lane() + first, first_token, tile.tokens)
            for first in range(0, TILE_ROWS, ptx.WARP)
        ]
        first_row = (first_token * operands.heads + head) * self._group
        self._load_queries(tile, head, TileHeader(tile.slots, tile.windows, tile.tokens, first_row))
        return head, rows

    def key_column(self, head: Int32) -> Int32:
        """The first channel of the key head that a group of query heads reads."""
        return ptx.divide(head, self._operands.heads_per_key)[0] * self._head_size

    def _describe_row(self, number: Int32, first_token: Int32, tokens: Int32) -> _Row:
        token, _ = ptx.divide(number, self._group)
        start, last = (
            (array + (first_token + token)).load(Int32, token < tokens, otherwise)
            for array, otherwise in ((self._operands.start, 0), (self._operands.last, -1))
        )
        return _Row(number, token, start, last)

    def _load_queries(self, tile: TileRecord[Int32], head: Int32, header: TileHeader) -> None:
        stage = (self._query_pipeline or self._pipeline).acquire(self._query_uses)
        with when(ptx.lane() == 0):
            corner = [tile.batch, tile.token, head * self._group, Int32(0)]
            self._operands.query.copy_tile(stage.buffer, corner, stage.filled)
            store_shared(stage.metadata, header)
        stage.filled.arrive_each((TILE_ROWS - TILE_ROWS % self._group) * 2 * self._head_size)

    def _load_partials(
        self,
        selection: Selection,
        tile: TileRecord[Int32],
        number: Int32,
        part: Int32,
        rows: list[_Row],
    ) -> None:
        """A stage for each slot. Consecutive rows that have a partial output come in one copy."""
        counts = selection.partial_counts.row(number, TILE_ROWS // self._group)
        own_counts = [(counts + row.token).load(Int32, row.token < tile.tokens) for row in rows]
        first_edge = tile.origin + part * selection.capacity
        row_bytes = 2 * self._head_size
        for slot in run_time_range(0, tile.slots):
            stage, expected = self._pipeline.acquire(self._uses), Int32(0)
            for row, count in zip(rows, own_counts, strict=True):
                source = (first_edge + slot * selection.span_length) * self._group + row.number
                used, lse = slot < count, stage.metadata + 4 * row.number
                size = _run_length(used) * row_bytes
                with when(size > 0):
                    target = stage.buffer.address + row.number * row_bytes
                    partial = selection.partials.row(source, self._head_size)
                    copy_contiguous(target, partial, size, stage.filled)
                expected += size
                with when(used):
                    copy_by_thread(lse, selection.partial_lse, source, 4)
                with when(slot >= count):
                    store_shared(lse, [Float32(-ptx.INFINITY)])
            stage.filled.track_thread_copies()
            stage.filled.arrive_expecting(expected)

    def read_shared_window(self, entry: Global, rows: list[_Row]) -> tuple[Int32, list[Boolean]]:
        """The window's first key, and which of the lane's rows selected it."""
        masks = [(entry + (1 + (row.token >> 5))).load(Int32, row.last >= 0) for row in rows]
        bits = [(mask >> (row.token & 31)) & 1 for mask, row in zip(masks, rows, strict=True)]
        return entry.load(Int32), [bit != 0 for bit in bits]

    def load_window(
        self,
        tile: TileRecord[Int32],
        column: Int32,
        first: Int32,
        rows: list[_Row],
        wanted: list[Boolean],
        shift: Int32 | int = 0,
    ) -> None:
        """Fills the stages of keys and values. A key's number plus `shift` is its place in them."""
        # The window is moved back so as to end by the last key that a query sees: NaN may follow.
        window = cutlass.min(first, tile.key_limit - self._window)
        for source in (self._operands.key, self._operands.value):
            stage = self._pipeline.acquire(self._uses)
            buffer = stage.buffer.band(0, self._window)
            with when(ptx.lane() == 0):
                source.copy_tile(buffer, [tile.batch, window + shift, column], stage.filled)
            if source is self._operands.key:
                for row, selected in zip(rows, wanted, strict=True):
                    low = cutlass.max(first, row.start, 0)
                    length = cutlass.min(first + self._window - 1, row.last) - low + 1
                    bounds = KeyBounds(low - window, length).pack()
                    word = ptx.where(selected & (length > 0), bounds, 0)
                    store_shared(stage.metadata + 4 * row.number, [word])
            stage.filled.arrive_each(buffer.size)


def _run_length(condition: Boolean) -> Int32:
    """In the first lane of each run of lanes that meet the condition, its length; elsewhere 0."""
    lanes, lane = ptx.ballot(condition), ptx.lane()
    continues = (((lanes << 1) >> lane) & 1) != 0
    gaps = Int32(cutlass.Uint32(lanes) >> cutlass.Uint32(lane)) ^ -1
    return ptx.where(continues, Int32(0), ptx.trailing_zeros(gaps))
