"""Merges the best blocks of one visit into those so far. A thread serves a query's index head."""

from dataclasses import dataclass

from cutlass import Boolean, Float32, Int32, cute

from jax_msa.kernels.abi import ACCUMULATE_THREADS
from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.flow import Registers, Variable, repeat_while, when
from jax_msa.kernels.device.memory import Global, SharedMemory


@dataclass(frozen=True)
class MergeCandidates(DeviceKernel):
    count: int

    @property
    def threads(self) -> int:
        return ACCUMULATE_THREADS

    def trace(
        self,
        shared: SharedMemory,
        *,
        old_scores: Global,
        old_blocks: Global,
        new_scores: Global,
        new_blocks: Global,
        rows: Int32,
        scores: Global,
        blocks: Global,
    ) -> None:
        """All arrays are `[rows, count]`, best first."""
        row, count = cute.arch.block_idx()[0] * self.threads + ptx.thread(), self.count
        with when(row < rows):
            best = _BestBlocks(old_scores.row(row, count), old_blocks.row(row, count), count)
            place, score, block = Variable(0), Variable(0.0, Float32), Variable(0)

            def find_next() -> Boolean:
                """Once a new entry is no better than the last one held, no later one can be."""
                index, exists = place.value, place.value < count
                score.value = (new_scores.row(row, count) + index).load(Float32, exists)
                block.value = (new_blocks.row(row, count) + index).load(Int32, exists)
                return exists & best.ranks_before(score.value, block.value, count - 1)

            with repeat_while(find_next):
                best.insert(score.value, block.value)
                place.value += 1
            for array, values in ((scores, best.scores), (blocks, best.blocks)):
                for index, value in enumerate(values):
                    (array.row(row, count) + index).store([value])


class _BestBlocks:
    """A sorted list in registers, to which blocks come in any order."""

    def __init__(self, scores: Global, blocks: Global, count: int):
        self.scores, self.blocks = Registers(Float32, count), Registers(Int32, count)
        self.scores.assign((scores + index).load(Float32) for index in range(count))
        self.blocks.assign((blocks + index).load(Int32) for index in range(count))

    def ranks_before(self, score: Float32, block: Int32, place: int) -> Boolean:
        """Of equal scores the lower block wins."""
        held = self.scores[place]
        return (score > held) | ((score == held) & (block < self.blocks[place]))

    def insert(self, score: Float32, block: Int32) -> None:
        """A block that straddles two visits is in both lists, and keeps its better score."""
        moving, is_absent = (score, block), Boolean(True)  # From the places before this one.
        for place in range(len(self.scores)):
            held = self.scores[place], self.blocks[place]
            swaps = is_absent & self.ranks_before(score, block, place)
            is_absent &= held[1] != block
            pairs = list(zip(moving, held, strict=True))
            self.scores[place], self.blocks[place] = (ptx.where(swaps, a, b) for a, b in pairs)
            moving = tuple(ptx.where(swaps, b, a) for a, b in pairs)
