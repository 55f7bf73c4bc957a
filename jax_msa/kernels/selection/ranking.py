"""A running top-k in registers. Each of a quad's lanes keeps the list of one of the quad's rows."""

import cutlass
from cutlass import Boolean, Float32, Int32

from jax_msa.kernels.abi import ESTIMATE_SHIFT, NO_ENTRY
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.flow import Registers, Variable, when
from jax_msa.kernels.device.memory import Global


class Ranking:
    """A thread's best blocks so far, best first. Of equal scores the lower block wins."""

    def __init__(self, count: int, ascending: bool = True):
        """If blocks come in `ascending` order, a tie needs no second comparison."""
        self._scores = Registers(Float32, count, -ptx.INFINITY)
        self._blocks, self._ascending = Registers(Int32, count, -1), ascending

    def offer(self, score: Float32, block: Int32, only_if: Boolean) -> None:
        score = ptx.where(only_if, ptx.maximum(score, ptx.LEAST_FINITE), -ptx.INFINITY)

        def ranks_before(place: int) -> Boolean:
            held = self._scores[place]
            if self._ascending:
                return score > held
            return (score > held) | (only_if & (score == held) & (block < self._blocks[place]))

        last = len(self._scores) - 1
        with when(ptx.ballot(ranks_before(last)) != 0):
            for place in range(last, -1, -1):
                beats = ranks_before(place)
                shifts = ranks_before(place - 1) if place else Boolean(False)
                for held, new in ((self._scores, score), (self._blocks, block)):
                    arrival = ptx.where(shifts, held[max(place - 1, 0)], new)
                    held[place] = ptx.where(beats, arrival, held[place])

    def store(self, scores: Global, blocks: Global, row: Int32, only_if: Boolean) -> None:
        for array, values in ((scores, self._scores), (blocks, self._blocks)):
            for index, value in enumerate(values):
                (array.row(row, len(values)) + index).store([value], only_if)


class Shortlist:
    """A thread's best estimated scores so far, each in one word with its block.

    An insertion costs the whole warp two instructions a place. So each lane holds one entry back,
    until some lane has a second.
    """

    def __init__(self, count: int, block_mask: int):
        self._entries, self._block_mask = Registers(Int32, count, NO_ENTRY), block_mask
        self._waiting = Variable(NO_ENTRY)

    def offer(self, score: Int32, block: Int32, only_if: Boolean) -> None:
        entry = ((score << ESTIMATE_SHIFT) & ~self._block_mask) | block
        enters = only_if & (entry > self._entries[len(self._entries) - 1])
        with when(ptx.ballot(enters & (self._waiting.value != NO_ENTRY)) != 0):
            self._insert()
        self._waiting.value = ptx.where(enters, entry, self._waiting.value)

    def finish(self) -> Registers:
        """The entries, best first."""
        self._insert()
        return self._entries

    def _insert(self) -> None:
        entries, new = self._entries, self._waiting.value
        for place in range(len(entries) - 1, -1, -1):
            arrival = cutlass.min(entries[place - 1], new) if place else new
            entries[place] = cutlass.max(entries[place], arrival)
        self._waiting.value = NO_ENTRY


def own_peak(peaks: list[Float32]) -> Float32:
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
