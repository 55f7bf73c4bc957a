"""Softmax a window of keys at a time, in base 2."""

from cutlass import Float32

from jax_msa.kernels.device import fragments, ptx
from jax_msa.kernels.device.flow import Registers


def exponentiate(scores: Registers, scale: Float32) -> tuple[list[Float32], list[Float32]]:
    """For a matrix of rows by keys: `2 ** (scale * scores + shift)`, and each row's shift.

    The shift makes a row's greatest result 1. `scale` is positive.
    """
    shifts = [maximum * -scale for maximum in row_maxima(scores)]
    return _exponentials(scores, scale, shifts), shifts


def row_maxima(scores: Registers) -> list[Float32]:
    values = list(scores)
    return [
        ptx.across_quad(ptx.maximum, ptx.reduce(ptx.maximum, fragments.row_values(values, half)))
        for half in range(2)
    ]


def _exponentials(scores: Registers, scale: Float32, shifts: list[Float32]) -> list[Float32]:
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
