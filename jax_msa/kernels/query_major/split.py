"""Divides a selection between the query-major and the key-major kernel.

A warp merges the lists of a tile's tokens, in order of first key. A block that enough of them
selected becomes one of the tile's shared windows. Every other edge moves to its token's first free
slot. Lists that do not ascend share less, and still lose no edge.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, cute

from jax_msa.kernels import abi
from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.flow import Variable, repeat_while, run_time_range, when
from jax_msa.kernels.device.memory import Global, SharedMemory

EXHAUSTED = 2**31 - 1
"""Sentinel for `first_key`: the list has no more blocks."""


class _TokenList:
    """A cursor on one token's blocks, which skips those of which it sees nothing."""

    def __init__(self, blocks: Global, count: Int32, start: Int32, last: Int32, block_size: int):
        self._blocks, self._count, self._start, self._last = blocks, count, start, last
        self._block_size, self._place = block_size, Variable(0)
        self.first_key = Variable(EXHAUSTED)
        self.kept = Variable(0)
        """How many of its edges are left to the key-major kernel."""
        self.advance(Boolean(True))

    def advance(self, only_if: Boolean) -> None:
        self.first_key.value = ptx.where(only_if, Int32(EXHAUSTED), self.first_key.value)
        with repeat_while(
            lambda: (self.first_key.value == EXHAUSTED) & (self._place.value < self._count)
        ):
            block = (self._blocks + self._place.value).load(Int32)
            first = self._start + block * self._block_size
            seen = (block >= 0) & (self.visible(first)[1] > 0)
            self.first_key.value = ptx.where(seen, first, EXHAUSTED)
            self._place.value += 1

    def visible(self, first: Int32) -> tuple[Int32, Int32]:
        """The first key and the number of keys that the token sees of a block."""
        low = cutlass.max(first, 0)
        return low, cutlass.min(first + (self._block_size - 1), self._last) - low + 1


@dataclass(frozen=True)
class Split(DeviceKernel):
    block_size: int
    group: int

    @property
    def threads(self) -> int:
        return abi.SPLIT_WARPS * ptx.WARP

    def trace(
        self,
        shared: SharedMemory,
        *,
        blocks: Global,
        start: Global,
        last: Global,
        spans: Global,
        tile_count: Int32,
        queries: Int32,
        index_heads: Int32,
        blocks_per_query: Int32,
        span_length: Int32,
        round_spans: Int32,
        parts: Int32,
        least_tokens: Int32,
        most_windows: Int32,
        tiles: Global,
        shared_windows: Global,
        partial_counts: Global,
        ranges: Global,
    ) -> None:
        """A block is shared if `least_tokens` select it. `abi.TileRecord` describes the results."""
        tile_tokens = abi.tile_tokens(self.group)
        number = cute.arch.block_idx()[0] * abi.SPLIT_WARPS + (ptx.thread() >> 5)
        with when(number < tile_count):
            span_tiles, _ = ptx.divide(span_length + (tile_tokens - 1), tile_tokens)
            span_number, place = ptx.divide(number, span_tiles)
            record = spans.row(span_number, len(abi.SpanRecord._fields))
            span = abi.SpanRecord(
                *record.load_vector(Int32, 4), *(record + 4).load_vector(Int32, 4)
            )
            offset, capacity = place * tile_tokens, blocks_per_query * span_length
            tokens = cutlass.max(cutlass.min(span.tokens - offset, tile_tokens), 0)

            owned = [ptx.lane() + first for first in range(0, tile_tokens, ptx.WARP)]
            lists = []
            for own in owned:
                token, present = span.first_token + offset + own, own < tokens
                lists.append(
                    _TokenList(
                        blocks.row(token * index_heads + span.index_head, blocks_per_query),
                        ptx.where(present, blocks_per_query, 0),
                        (start + token).load(Int32, present),
                        (last + token).load(Int32, present),
                        self.block_size,
                    )
                )
            own_ranges = [ranges.row(span_number, capacity) + (offset + own) for own in owned]
            entries = shared_windows.row(number, most_windows * abi.shared_window_words(self.group))
            windows = self._merge(lists, own_ranges, span_length, entries, least_tokens)

            for own, each, target in zip(owned, lists, own_ranges, strict=True):
                with when((own < tile_tokens) & (offset + own < span_length)):
                    (partial_counts.row(number, tile_tokens) + own).store([each.kept.value])
                    for slot in run_time_range(each.kept.value, blocks_per_query):
                        (target + slot * span_length).store([Int32(abi.NO_RANGE)])
            most_kept = ptx.reduce(cutlass.max, [each.kept.value for each in lists])
            tile = abi.TileRecord(
                batch=span.batch,
                token=span.first_token - span.batch * queries + offset,
                tokens=tokens,
                index_head=span.index_head,
                key_limit=span.key_limit,
                origin=ptx.divide(span_number, round_spans)[1] * parts * capacity + offset,
                windows=windows,
                slots=ptx.across_warp("max", most_kept),
            )
            for first in (0, 4):
                (tiles.row(number, len(tile)) + first).store(tile[first:][:4], ptx.lane() == 0)

    def _merge(
        self,
        lists: list[_TokenList],
        ranges: list[Global],
        span_length: Int32,
        entries: Global,
        least_tokens: Int32,
    ) -> Int32:
        """Writes each edge to `entries` or to its token's `ranges`. Returns the entries' number."""
        windows, first = Variable(0), Variable(0)

        def find_next() -> Boolean:
            heads = [each.first_key.value for each in lists]
            first.value = ptx.across_warp("min", ptx.reduce(cutlass.min, heads))
            return first.value != EXHAUSTED

        with repeat_while(find_next):
            selected = [each.first_key.value == first.value for each in lists]
            masks = [ptx.ballot(each) for each in selected]
            votes = sum(ptx.count_bits(mask) for mask in masks)
            is_shared = votes >= least_tokens
            entry = entries + windows.value * abi.shared_window_words(self.group)
            for index, word in enumerate([first.value, *masks]):
                (entry + index).store([word], is_shared & (ptx.lane() == 0))
            windows.value += Int32(is_shared)
            for each, target, own in zip(lists, ranges, selected, strict=True):
                keeps = own & (votes < least_tokens)
                packed = abi.pack_range(*each.visible(first.value))
                (target + each.kept.value * span_length).store([packed], keeps)
                each.kept.value += Int32(keeps)
                each.advance(own)
        return windows.value
