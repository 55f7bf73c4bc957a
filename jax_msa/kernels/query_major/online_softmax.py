"""Softmax over many windows of keys, in base 2, for the two rows that a thread holds."""

from collections.abc import Iterator, Sequence

from cutlass import Boolean, Float32

from jax_msa.kernels.device import fragments, ptx
from jax_msa.kernels.device.flow import Registers


class OnlineSoftmax:
    """A weighted sum of values, kept relative to each row's greatest logit so far."""

    def __init__(self, head_size: int, scale: Float32):
        self.sums = Registers(Float32, head_size // 2, 0.0)
        self._scale = scale
        self._peaks = Registers(Float32, 2, ptx.LEAST_FINITE)
        self._totals = Registers(Float32, 2, 0.0)  # Over the thread's own columns.
        self._decays = Registers(Float32, 2)

    def weigh(self, scores: Registers, visible: Sequence[Boolean]) -> list[Float32]:
        """A window's weights: zero in a row that is not `visible`. `rescale` must follow."""
        values, shifts = list(scores), []
        for half in range(2):
            own_peak = ptx.reduce(ptx.maximum, fragments.row_values(values, half))
            peak = ptx.across_quad(ptx.maximum, own_peak) * self._scale
            self._raise_peak(half, ptx.where(visible[half], peak, -ptx.INFINITY))
            shifts.append(ptx.where(visible[half], -self._peaks[half], -ptx.INFINITY))
        powers = [
            ptx.exp2(ptx.fma(score, self._scale, shifts[fragments.half_of(index)]))
            for index, score in enumerate(values)
        ]
        for half in range(2):
            added = ptx.reduce(ptx.add, fragments.row_values(powers, half))
            self._totals[half] = ptx.fma(self._totals[half], self._decays[half], added)
        return powers

    def rescale(self) -> None:
        """Brings the sums to the peaks that `weigh` found."""
        self.sums.assign(
            value * self._decays[fragments.half_of(index)] for index, value in enumerate(self.sums)
        )

    def add_mean(self, half: int, mean: Sequence[Float32], log_total: Float32) -> None:
        """Adds to one row the output and the LSE of attention over other keys."""
        self._raise_peak(half, log_total)
        weight, decay = ptx.exp2(log_total - self._peaks[half]), self._decays[half]
        places = fragments.row_values(range(len(self.sums)), half)
        for index, value in zip(places, mean, strict=True):
            self.sums[index] = ptx.fma(value, weight, self.sums[index] * decay)
        # The four lanes that share the row each count a quarter of the weight.
        self._totals[half] = ptx.fma(self._totals[half], decay, weight * 0.25)

    def results(self) -> Iterator[tuple[list[Float32], Float32]]:
        """The mean and the LSE of each row; 0 and -inf for one with no key."""
        for half in range(2):
            total = ptx.across_quad(ptx.add, self._totals[half])
            inverse = ptx.where(total != 0.0, ptx.reciprocal(total), 0.0)
            row = [value * inverse for value in fragments.row_values(list(self.sums), half)]
            yield row, self._peaks[half] + ptx.log2(total)

    def _raise_peak(self, half: int, candidate: Float32) -> None:
        higher = ptx.maximum(self._peaks[half], candidate)
        self._decays[half], self._peaks[half] = ptx.exp2(self._peaks[half] - higher), higher
