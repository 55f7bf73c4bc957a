"""Softmax over one window of keys, in base 2."""

from cutlass import Float32, Int32

from jax_msa.kernels import fragments, ptx
from jax_msa.kernels.flow import Registers, when
from jax_msa.kernels.stream import Step


def exponentiate(scores: Registers, scale: Float32) -> tuple[list[Float32], list[Float32]]:
    """For a matrix of rows by keys: `2 ** (scale * scores + shift)`, and each row's shift.

    The shift makes a row's greatest power 1. `scale` is positive.
    """
    values = list(scores)
    peaks = [ptx.reduce(ptx.maximum, fragments.row_values(values, half)) for half in range(2)]
    shifts = [ptx.across_quad(ptx.maximum, peak) * -scale for peak in peaks]
    powers = [
        ptx.exp2(ptx.fma(value, scale, shifts[fragments.half_of(index)]))
        for index, value in enumerate(values)
    ]
    return powers, shifts


def row_sums(values: list[Float32]) -> list[Float32]:
    return [
        ptx.across_quad(ptx.add, ptx.reduce(ptx.add, fragments.row_values(values, half)))
        for half in range(2)
    ]


def probabilities(scores: Registers, scale: Float32, step: Step, band: Int32 | int) -> list[Float32]:
    """For a matrix of 64 of the keys by rows, when the step's first scalar is the rows' LSE."""
    with when(step.masked):
        step.mask_transposed(scores, band, -ptx.INFINITY)
    pairs = zip(scores, step.column_scalars(0), strict=True)
    return [ptx.exp2(ptx.fma(score, scale, -lse)) for score, lse in pairs]
