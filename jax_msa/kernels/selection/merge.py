"""Merges the sorted lists that `select`'s thread blocks made of one query's blocks."""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from jax_msa.kernels.abi import MOST_SPLITS
from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.flow import Variable, run_time_range, when
from jax_msa.kernels.device.memory import Global, SharedMemory, load_shared
from jax_msa.kernels.device.pipeline import copy_by_thread, finish_thread_copies

_GREATEST = 2**31 - 1
_ENTRY_BYTES = 8
"""In shared memory, a score and then its block."""


class _Cursor:
    """The best entry that is left in one list."""

    def __init__(self, address: Int32, length: Int32):
        self._address, self._end = Variable(address), address + length * _ENTRY_BYTES
        self.rank, self.block = Variable(0), Variable(0)
        self.advance(0)

    def advance(self, entries: Int32 | int) -> None:
        self._address.value += entries * _ENTRY_BYTES
        score, block = load_shared(self._address.value, Int32, 2)
        exists = self._address.value < self._end
        self.rank.value = ptx.where(exists, _rank(score), _rank(Float32(-ptx.INFINITY)))
        self.block.value = ptx.where(exists, block, -1)


@dataclass(frozen=True)
class MergeLists(DeviceKernel):
    count: int

    @property
    def threads(self) -> int:
        return 2 * ptx.WARPGROUP

    @property
    def _list_bytes(self) -> int:
        """Room for an odd number of entries, so that the lists begin in different banks."""
        return (self.count | 1) * _ENTRY_BYTES

    def trace(
        self,
        shared: SharedMemory,
        *,
        list_scores: Global,
        list_blocks: Global,
        splits: Int32,
        scores: Global,
        blocks: Global,
    ) -> None:
        """From `[rows, splits, count]` to `[rows, count]`. A thread block serves a row.

        All its threads load the lists, so that one warp can merge them with no wait for memory.
        """
        row, count = cute.arch.block_idx()[0], self.count
        entries = shared.allocate((MOST_SPLITS + 1) * self._list_bytes)
        for entry in run_time_range(ptx.thread(), splits * count, self.threads):
            split, place = ptx.divide(entry, count)
            for word, source in enumerate((list_scores, list_blocks)):
                target = entries + split * self._list_bytes + place * _ENTRY_BYTES + 4 * word
                copy_by_thread(target, source.row(row, splits * count), entry, 4)
        finish_thread_copies()
        cute.arch.barrier()
        with when(ptx.thread() < ptx.WARP):
            self._merge(entries, splits, scores.row(row, count), blocks.row(row, count))

    def _merge(self, entries: Int32, splits: Int32, scores: Global, blocks: Global) -> None:
        """Takes the best head of any list, `count` times. Of equal scores the lower block wins."""
        cursors = []
        for first in range(0, MOST_SPLITS, ptx.WARP):
            split = ptx.lane() + first
            length = ptx.where(split < splits, Int32(self.count), 0)
            cursors.append(_Cursor(entries + split * self._list_bytes, length))

        for place in run_time_range(0, self.count):
            ranks = [each.rank.value for each in cursors]
            best = ptx.across_warp("max", ptx.reduce(cutlass.max, ranks))
            tied = [ptx.where(e.rank.value == best, e.block.value, _GREATEST) for e in cursors]
            block = ptx.across_warp("min", ptx.reduce(cutlass.min, tied))
            (scores + place).store([_flip_negative(best)], ptx.lane() == 0)
            (blocks + place).store([block], ptx.lane() == 0)
            for each in cursors:
                each.advance(Int32(each.block.value == block))


def _rank(score: Float32 | Int32) -> Int32:
    """An integer that orders scores, or their bits, as floats. Adding zero turns -0 into 0."""
    return _flip_negative(ptx.compute("add.f32", Int32, score, Float32(0.0)))


def _flip_negative(bits: Int32) -> Int32:
    """Between a float's bits and its rank, either way."""
    return bits ^ ((bits >> 31) & _GREATEST)
