"""Softmax a window of keys at a time, in base 2."""

from collections.abc import Iterator

from cutlass import Float32

from jax_msa.kernels.device import fragments, ptx
from jax_msa.kernels.device.flow import Registers


def exponentiate(scores: Registers, scale: Float32) -> tuple[list[Float32], list[Float32]]:
    """For a matrix of rows by keys: `2 ** (scale * scores + shift)`, and each row's shift.

    The shift makes a row's greatest power 1. `scale` is positive.
    """
    shifts = [peak * -scale for peak in _row_peaks(scores)]
    return _powers(scores, scale, shifts), shifts


def _row_peaks(scores: Registers) -> list[Float32]:
    values = list(scores)
    return [
        ptx.across_quad(ptx.maximum, ptx.reduce(ptx.maximum, fragments.row_values(values, half)))
        for half in range(2)
    ]


def _powers(scores: Registers, scale: Float32, shifts: list[Float32]) -> list[Float32]:
    return [
        ptx.exp2(ptx.fma(score, scale, shifts[fragments.half_of(index)]))
        for index, score in enumerate(scores)
    ]


def row_sums(values: list[Float32]) -> list[Float32]:
    return [
        ptx.across_quad(ptx.add, ptx.reduce(ptx.add, fragments.row_values(values, half)))
        for half in range(2)
    ]


def probabilities(scores: Registers, scale: Float32, lse: list[Float32]) -> list[Float32]:
    """Given the LSE that goes with each score."""
    return [
        ptx.exp2(ptx.fma(score, scale, -total)) for score, total in zip(scores, lse, strict=True)
    ]


class Online:
    """A weighted sum of values over many windows, kept relative to each row's peak so far."""

    def __init__(self, head_size: int, scale: Float32):
        self.sums = Registers(Float32, head_size // 2, 0.0)
        self._scale = scale
        self._peaks = Registers(Float32, 2, ptx.LEAST_FINITE)
        self._totals = Registers(Float32, 2, 0.0)  # Over the thread's own columns.
        self._decays = Registers(Float32, 2)

    def weigh(self, scores: Registers) -> list[Float32]:
        """A window's weights. `rescale` must follow before they are used."""
        for half, peak in enumerate(_row_peaks(scores)):
            higher = ptx.maximum(self._peaks[half], peak * self._scale)
            self._decays[half], self._peaks[half] = ptx.exp2(self._peaks[half] - higher), higher
        powers = _powers(scores, self._scale, [-peak for peak in self._peaks])
        for half in range(2):
            added = ptx.reduce(ptx.add, fragments.row_values(powers, half))
            self._totals[half] = ptx.fma(self._totals[half], self._decays[half], added)
        return powers

    def rescale(self) -> None:
        self.sums.assign(
            value * self._decays[fragments.half_of(index)] for index, value in enumerate(self.sums)
        )

    def results(self) -> Iterator[tuple[list[Float32], Float32]]:
        """The mean and the LSE of each of the thread's rows; 0 and -inf for one with no key."""
        for half in range(2):
            total = ptx.across_quad(ptx.add, self._totals[half])
            inverse = ptx.where(total != 0.0, ptx.reciprocal(total), 0.0)
            row = [value * inverse for value in fragments.row_values(list(self.sums), half)]
            yield row, self._peaks[half] + ptx.log2(total)
