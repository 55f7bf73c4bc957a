"""The device's view of a work list, whose format `abi` declares."""

from typing import TypeAlias

from cutlass import Boolean, Int32, Int64, cute

from jax_msa.kernels.abi import NO_RANGE, SpanRecord, WorkListArguments
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.memory import Global

DeviceWorkList: TypeAlias = WorkListArguments[Global, Int32]


class Span:
    """The queries that a thread block serves: a run of tokens of one batch row and one head.

    The grid's second axis counts the round's spans, and its third the KV heads of an index head.
    """

    def __init__(self, work: DeviceWorkList):
        _, index, part = cute.arch.block_idx()
        _, spans, parts = cute.arch.grid_dim()
        self.number = _uniform(work.round, 1)[0] * spans + index
        row = work.spans.row(self.number, len(SpanRecord._fields))
        record = SpanRecord(*_uniform(row, 4), *_uniform(row + 4, 4))
        self.first_slot, self.end_slot = record.first_slot, record.end_slot
        self.batch, self.key_limit = record.batch, record.key_limit
        self.first_token, self.tokens = record.first_token, record.tokens
        self._work = work
        self._head = record.index_head * parts + part
        self.key_head, _ = ptx.divide(self._head, work.heads_per_key)
        self.key_heads, _ = ptx.divide(work.heads, work.heads_per_key)
        self._list_offset = Int64(record.list_row) * Int64(work.capacity)
        self.scratch_number = index * parts + part
        self.scratch_offset = self.scratch_number * work.capacity
        """Where the span's edges start in the round's scratch arrays."""

    def cta_range(self) -> tuple[Int32, Int32]:
        """Where the thread block's edges begin and end in the span's sorted list."""
        bounds = (
            self._work.cta_ranges.row(self.number, cute.arch.grid_dim()[0] + 1)
            + cute.arch.block_idx()[0]
        )
        return _uniform(bounds, 1)[0], _uniform(bounds + 1, 1)[0]

    def read(self, array: Global, place: Int32, only_if: Boolean) -> Int32:
        """An entry of the span's part of one of the lists, or -1 where `only_if` is false."""
        return (array + self._list_offset + place).load(Int32, only_if, NO_RANGE)

    def first_row(self, token: Int32, group: int) -> Int32:
        """Where a token of the span starts in an array of `[B * T * heads * group]` rows."""
        return ((self.first_token + token) * self._work.heads + self._head) * group


def _uniform(place: Global, count: int) -> list[Int32]:
    """Words that the compiler knows to be the same across the warp, and so keeps only once."""
    return [ptx.broadcast(word) for word in place.load_vector(Int32, count)]
