"""Softmax over many windows of keys, in base 2, for the two rows that a thread holds."""

from collections.abc import Iterator, Sequence

from cutlass import Boolean, Float32

from jax_msa.kernels.device import fragments, ptx
from jax_msa.kernels.device.flow import Registers, when


class OnlineSoftmax:
    """A weighted sum of values, kept relative to each row's greatest logit so far."""

    def __init__(self, head_size: int, scale: Float32):
        self.accumulator = Registers(Float32, head_size // 2, 0.0)
        self._scale = scale
        self._maxima = Registers(Float32, 2, ptx.LEAST_FINITE)
        self._row_sums = Registers(Float32, 2, 0.0)  # Over the thread's own columns.
        self._corrections = Registers(Float32, 2)

    def update(self, scores: Registers, visible: Sequence[Boolean]) -> list[Float32]:
        """A window's weights: zero in a row that is not `visible`. `rescale` must follow."""
        values, shifts = list(scores), []
        for half in range(2):
            own_maximum = ptx.reduce(ptx.maximum, fragments.row_values(values, half))
            maximum = ptx.across_quad(ptx.maximum, own_maximum) * self._scale
            self._raise_maximum(half, ptx.where(visible[half], maximum, -ptx.INFINITY))
            shifts.append(ptx.where(visible[half], -self._maxima[half], -ptx.INFINITY))
        scores.assign(
            ptx.exp2(ptx.fma(score, self._scale, shifts[fragments.half_of(index)]))
            for index, score in enumerate(values)
        )
        escaped = Boolean(False)
        for half in range(2):
            added = ptx.reduce(ptx.add, fragments.row_values(list(scores), half))
            escaped |= (visible[half] | ptx.is_finite(added)) ^ True
            added = ptx.where(visible[half], added, 0.0)
            self._row_sums[half] = ptx.fma(self._row_sums[half], self._corrections[half], added)
        # A shift of -inf does not hide a score of NaN or +inf, as another document's key may give.
        with when(ptx.ballot(escaped) != 0):
            scores.assign(
                ptx.where(visible[fragments.half_of(index)], weight, 0.0)
                for index, weight in enumerate(scores)
            )
        return list(scores)

    def rescale(self) -> None:
        """Brings the accumulator to the maxima that `update` found."""
        self.accumulator.assign(
            value * self._corrections[fragments.half_of(index)]
            for index, value in enumerate(self.accumulator)
        )

    def add_partial(self, half: int, partial: Sequence[Float32], lse: Float32) -> None:
        """Adds to one row the output and the LSE of attention over other keys."""
        self._raise_maximum(half, lse)
        weight, correction = ptx.exp2(lse - self._maxima[half]), self._corrections[half]
        places = fragments.row_values(range(len(self.accumulator)), half)
        for index, value in zip(places, partial, strict=True):
            self.accumulator[index] = ptx.fma(value, weight, self.accumulator[index] * correction)
        # The four lanes that share the row each count a quarter of the weight.
        self._row_sums[half] = ptx.fma(self._row_sums[half], correction, weight * 0.25)

    def results(self) -> Iterator[tuple[list[Float32], Float32]]:
        """The output and the LSE of each row; 0 and -inf for one with no key."""
        for half in range(2):
            total = ptx.across_quad(ptx.add, self._row_sums[half])
            inverse = ptx.where(total != 0.0, ptx.reciprocal(total), 0.0)
            row = [value * inverse for value in fragments.row_values(list(self.accumulator), half)]
            yield row, self._maxima[half] + ptx.log2(total)

    def _raise_maximum(self, half: int, candidate: Float32) -> None:
        higher = ptx.maximum(self._maxima[half], candidate)
        self._corrections[half], self._maxima[half] = ptx.exp2(self._maxima[half] - higher), higher
