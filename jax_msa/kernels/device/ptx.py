"""Single instructions: arithmetic, conversions, and exchanges within a warp."""

from collections.abc import Callable, Sequence
from typing import Literal

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Numeric, Uint32, cute
from cutlass._mlir.dialects import llvm

WARP = 32
WARPGROUP = 128
INFINITY = float("inf")
LEAST_FINITE = -3.4028234663852886e38

_CONSTRAINTS = {Boolean: "b", Int32: "r", Int64: "l", Float32: "f"}


def asm(
    text: str,
    results: Sequence[type[Numeric]] = (),
    inputs: Sequence[Numeric] = (),
    *,
    updated: Sequence[Numeric] = (),
    pure: bool = False,
) -> list[Numeric]:
    """Inline PTX. Operands are numbered `$0` on: `updated`, then `results`, then `inputs`."""
    outputs: list[type[Numeric]] = [*map(type, updated), *results]
    constraints = [
        *(f"={_CONSTRAINTS[dtype]}" for dtype in outputs),
        *(_CONSTRAINTS[type(value)] for value in inputs),
        *map(str, range(len(updated))),
        *(() if pure else ("~{memory}",)),
    ]
    types = [dtype.mlir_type for dtype in outputs]
    packed = len(types) > 1
    result = llvm.inline_asm(
        llvm.StructType.get_literal(types) if packed else next(iter(types), None),
        [value.ir_value() for value in (*inputs, *updated)],
        text,
        ",".join(constraints),
        has_side_effects=not pure,
    )
    return [
        dtype(llvm.extractvalue(dtype.mlir_type, result, [index]) if packed else result)
        for index, dtype in enumerate(outputs)
    ]


def vector(first: int, count: int) -> str:
    """The operand list `{$first, ...}`."""
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def compute(instruction: str, dtype: type[Numeric], *inputs: Numeric) -> Numeric:
    """An instruction with one result and no other effect."""
    operands = ", ".join(f"${index}" for index in range(len(inputs) + 1))
    return asm(f"{instruction} {operands};", [dtype], inputs, pure=True)[0]


def where(condition: Boolean, then: Numeric, otherwise: Numeric | float) -> Numeric:
    dtype = type(then)
    return dtype(cutlass.select_(condition, then, dtype(otherwise)))


def divide(value: Int32, divisor: Int32 | int) -> tuple[Int32, Int32]:
    """Quotient and remainder of non-negative numbers."""
    quotient = Int32(Uint32(value) // Uint32(divisor))
    return quotient, value - quotient * divisor


def maximum(a: Numeric, b: Numeric | float) -> Numeric:
    """The greater operand; if one is NaN, the other."""
    dtype = type(a)
    return compute("max.s32" if dtype is Int32 else "max.f32", dtype, a, dtype(b))


def is_finite(value: Float32) -> Boolean:
    return compute("testp.finite.f32", Boolean, value)


def add(a: Float32, b: Float32) -> Float32:
    return a + b


def fma(a: Float32, b: Float32, c: Float32) -> Float32:
    return cute.math.fma(a, b, c)


def exp2(value: Float32) -> Float32:
    return compute("ex2.approx.ftz.f32", Float32, value)


def log2(value: Float32) -> Float32:
    return compute("lg2.approx.ftz.f32", Float32, value)


def reciprocal(value: Float32) -> Float32:
    return compute("rcp.approx.ftz.f32", Float32, value)


def pack(dtype: str, values: Sequence[Float32]) -> list[Int32]:
    """Rounds each pair of values into one register of two 16-bit floats."""
    pairs = zip(values[::2], values[1::2], strict=True)
    return [compute(f"cvt.rn.{dtype}x2.f32", Int32, high, low) for low, high in pairs]


def unpack(dtype: str, words: Sequence[Int32]) -> list[Float32]:
    """The inverse of `pack`."""
    if dtype == "bf16":
        text = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    else:
        text = "{.reg .f16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b;}"
    return [value for word in words for value in asm(text, [Float32] * 2, [word], pure=True)]


def reduce(operation: Callable[[Numeric, Numeric], Numeric], values: Sequence[Numeric]) -> Numeric:
    """Reduces along four independent chains, which hides the instructions' latency."""
    chains = list(values[:4])
    for index, value in enumerate(values[4:]):
        chains[index % 4] = operation(chains[index % 4], value)
    while len(chains) > 1:
        chains = [*chains[2:], operation(chains[0], chains[1])]
    return chains[0]


def scheduling_fence(values: Sequence[Numeric]) -> list[Numeric]:
    """Stops ptxas from moving instructions across this point. `values` are computed before it.

    ptxas schedules freely across branches but not across loops, so the fence is a loop that never
    repeats, on a condition that ptxas cannot know.
    """
    values = asm("", updated=values)
    asm(
        "{.reg .pred again; .reg .b32 depth; mov.u32 depth, %nctaid.z;"
        " setp.eq.u32 again, depth, 65535; AGAIN: @again nanosleep.u32 1; @again bra.uni AGAIN;}"
    )
    return values


def thread() -> Int32:
    return cute.arch.thread_idx()[0]


def lane() -> Int32:
    return thread() & (WARP - 1)


def fresh_lane() -> Int32:
    """`lane()`, read anew, so that addresses derived from it are not hoisted out of a loop."""
    return asm("mov.u32 $0, %laneid;", [Int32])[0]


def warp() -> Int32:
    """The warp's place in its warpgroup."""
    return (thread() >> 5) & 3


def warpgroup() -> Int32:
    """The warpgroup's place in its thread block, as a value known to be uniform."""
    return broadcast(thread() >> 7)


def sync_warp() -> None:
    """Waits for the whole warp, and orders its lanes' accesses to memory."""
    cute.arch.sync_warp()


def broadcast(value: Int32) -> Int32:
    """Lane 0's value."""
    return Int32(cute.arch.shuffle_sync(value, 0))


def exchange(value: Numeric, distance: int) -> Numeric:
    """The value of lane `lane ^ distance`."""
    return type(value)(cute.arch.shuffle_sync_bfly(value, distance))


def ballot(condition: Boolean) -> Int32:
    return Int32(cute.arch.vote_ballot_sync(condition))


def leading_lanes(condition: Boolean) -> Int32:
    """How many lanes, from lane 0 on, meet the condition before one fails it."""
    return trailing_zeros(ballot(condition) ^ -1)


def trailing_zeros(bits: Int32) -> Int32:
    """32 if no bit is set."""
    return Int32(cute.arch.clz(cute.arch.brev(bits)))


def count_bits(bits: Int32) -> Int32:
    return cute.arch.popc(bits)


def across_warp(operation: Literal["min", "max"], value: Int32) -> Int32:
    """Reduces over the warp."""
    return asm(f"redux.sync.{operation}.s32 $0, $1, 0xffffffff;", [Int32], [value])[0]


def across_quad(operation: Callable[[Float32, Float32], Float32], value: Float32) -> Float32:
    """Reduces over the four lanes that share a row of an accumulator."""
    for distance in (1, 2):
        value = operation(value, exchange(value, distance))
    return value


def transpose_pair(
    first: Numeric, second: Numeric, distance: int, fresh: bool = False
) -> tuple[Numeric, Numeric]:
    """Transposes 2 x 2 values: the lower lane gets both `first`s and the upper both `second`s.

    With `fresh` it uses `fresh_lane`, which saves a register across a loop.
    """
    upper = ((fresh_lane() if fresh else lane()) & distance) != 0
    received = exchange(where(upper, first, second), distance)
    return where(upper, received, first), where(upper, second, received)
