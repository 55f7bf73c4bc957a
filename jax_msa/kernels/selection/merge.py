"""Merges the sorted lists that `select`'s thread blocks made of one query's blocks."""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from jax_msa.kernels.abi import MERGE_WARPS, MOST_SPLITS
from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.flow import Variable, run_time_range, when
from jax_msa.kernels.device.memory import Global, SharedMemory

_GREATEST = 2**31 - 1


class _List:
    """A cursor on one list, which reads an entry ahead so that advancing waits for no load."""

    def __init__(self, scores: Global, blocks: Global, length: Int32):
        self._scores, self._blocks, self._length = scores, blocks, length
        self._place = Variable(1)
        score, block = self._read(Int32(0))
        self.rank, self.block = Variable(_rank(score)), Variable(block)
        score, block = self._read(Int32(1))
        self._next_score, self._next_block = Variable(score, Float32), Variable(block)

    def advance(self) -> None:
        self.rank.value, self.block.value = _rank(self._next_score.value), self._next_block.value
        self._place.value += 1
        self._next_score.value, self._next_block.value = self._read(self._place.value)

    def _read(self, place: Int32) -> tuple[Float32, Int32]:
        wanted = place < self._length
        score = (self._scores + place).load(Float32, wanted, -ptx.INFINITY)
        return score, (self._blocks + place).load(Int32, wanted, -1)


@dataclass(frozen=True)
class MergeLists(DeviceKernel):
    @property
    def threads(self) -> int:
        return MERGE_WARPS * ptx.WARP

    def trace(
        self,
        shared: SharedMemory,
        *,
        list_scores: Global,
        list_blocks: Global,
        rows: Int32,
        splits: Int32,
        count: Int32,
        scores: Global,
        blocks: Global,
    ) -> None:
        """From `[rows, splits, count]` to `[rows, count]`. A warp serves a row."""
        row = cute.arch.block_idx()[0] * MERGE_WARPS + (ptx.thread() >> 5)
        with when(row < rows):
            lists = []
            for first in range(0, MOST_SPLITS, ptx.WARP):
                split = ptx.lane() + first
                own = (
                    array.row(row * splits + split, count) for array in (list_scores, list_blocks)
                )
                lists.append(_List(*own, length=ptx.where(split < splits, count, 0)))

            for place in run_time_range(0, count):
                ranks = [each.rank.value for each in lists]
                best = ptx.across_warp("max", ptx.reduce(cutlass.max, ranks))
                tied = [ptx.where(e.rank.value == best, e.block.value, _GREATEST) for e in lists]
                block = ptx.across_warp("min", ptx.reduce(cutlass.min, tied))
                (scores.row(row, count) + place).store([_flip_negative(best)], ptx.lane() == 0)
                (blocks.row(row, count) + place).store([block], ptx.lane() == 0)
                for each in lists:
                    with when(each.block.value == block):
                        each.advance()


def _rank(score: Float32) -> Int32:
    """An integer that orders scores as floats are ordered. Adding zero turns -0 into 0."""
    return _flip_negative(ptx.compute("add.f32", Int32, score, Float32(0.0)))


def _flip_negative(bits: Int32) -> Int32:
    """Between a float's bits and its rank, either way."""
    return bits ^ ((bits >> 31) & _GREATEST)
