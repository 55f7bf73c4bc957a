"""A running top-k in registers. Each of a quad's lanes keeps the list of one of the quad's rows."""

from cutlass import Boolean, Float32, Int32

from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.flow import Registers, when


class Ranking:
    """A thread's best blocks so far, best first."""

    def __init__(self, count: int):
        self.scores = Registers(Float32, count, -ptx.INFINITY)
        self.blocks = Registers(Int32, count, -1)

    def offer(self, score: Float32, block: Int32) -> None:
        """Blocks come in ascending order, so of equal scores the lower block stays ahead."""
        last = len(self.scores) - 1
        with when(ptx.ballot(score > self.scores[last]) != 0):
            for place in range(last, -1, -1):
                beats = score > self.scores[place]
                shifts = score > self.scores[place - 1] if place else Boolean(False)
                for held, new in ((self.scores, score), (self.blocks, block)):
                    arrival = ptx.where(shifts, held[max(place - 1, 0)], new)
                    held[place] = ptx.where(beats, arrival, held[place])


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
