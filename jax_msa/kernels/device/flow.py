"""Control flow on the device.

Kernels are traced as plain Python, without CuTeDSL's source rewriting: `for` over a `range` unrolls
and `if` is decided at compile time. What happens at run time is spelt `when`, `repeat_while` and
`run_time_range`, and a value that one of them changes lives in a `Variable` or in `Registers`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import cutlass
from cutlass import Boolean, Int32, Numeric, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import scf


class Registers:
    """A thread's private array, indexed by constants."""

    def __init__(self, dtype: type[Numeric], size: int, fill: Numeric | float | None = None):
        self._dtype, self._size = dtype, size
        self._cells = cute.make_rmem_tensor(size, dtype)
        if fill is not None:
            self.assign([fill] * size)

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Numeric]:
        return (self[index] for index in range(self._size))

    def __getitem__(self, index: int) -> Numeric:
        return self._cells[index]

    def __setitem__(self, index: int, value: Numeric | float) -> None:
        self._cells[index] = self._dtype(value)

    def assign(self, values: Iterable[Numeric | float]) -> None:
        for index, value in zip(range(self._size), list(values), strict=True):
            self[index] = value


class Variable:
    """One mutable register."""

    def __init__(self, initial: Numeric | float, dtype: type[Numeric] = Int32):
        self._cell = Registers(dtype, 1, initial)

    @property
    def value(self) -> Numeric:
        return self._cell[0]

    @value.setter
    def value(self, value: Numeric | float) -> None:
        self._cell[0] = value


@contextmanager
def when(condition: Boolean | bool) -> Iterator[None]:
    """Runs the body in the threads where `condition` holds."""
    branch = scf.IfOp(Boolean(condition).ir_value())
    with ir.InsertionPoint(branch.then_block):
        yield
        scf.YieldOp([])


def either(condition: Boolean, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    """Runs one of two bodies."""
    cutlass.if_generate(condition, then, otherwise)


@contextmanager
def repeat_while(condition: Callable[[], Boolean]) -> Iterator[None]:
    """Runs the body for as long as `condition()` holds."""
    with cutlass.while_generate([], lambda: Boolean(condition())):
        yield
        cutlass.yield_out([])


def run_time_range(start: Int32 | int, stop: Int32 | int, step: Int32 | int = 1) -> Iterator[Int32]:
    """A `range` whose body is traced once."""
    index = Variable(start)
    with repeat_while(lambda: index.value < stop):
        yield index.value
        index.value += step
