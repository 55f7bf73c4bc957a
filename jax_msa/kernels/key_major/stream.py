"""The loop that the sparse kernels share: keys stay, and their queries stream past.

A thread block takes a range of its span's sorted edges. The range is cut into *steps*, runs of
edges that read one window of keys and fill at most 64 rows. `producer` gathers each step's rows
into a ring of stages, and loads each window's keys. This is the consumers' side.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cutlass import Boolean, Float32, Int32, Uint32

from jax_msa.kernels.abi import ROWS
from jax_msa.kernels.device import fragments, ptx
from jax_msa.kernels.device.flow import Registers, Variable, repeat_while, run_time_range, when
from jax_msa.kernels.device.memory import (
    Global,
    SharedMemory,
    SmemTile,
    async_proxy_fence,
    load_shared,
    store_shared,
)
from jax_msa.kernels.device.pipeline import BarrierRing, TensorMap

# A stage's notes: a header, then tables by row of slots (32 bits), bounds (16) and scalars (32).
# The header holds the window's ordinal and first key, the step's place in the list, and its edges.
# After the last step comes a header with no edges, for a window past the last that is nowhere.
HEADER, SLOTS, BOUNDS, SCALARS = 0, 16, 16 + 4 * ROWS, 16 + 6 * ROWS
NO_WINDOW = -(2**31)
MASKED = 256
"""Added to the header's edges unless the step is full and every edge sees the whole window."""


@dataclass(frozen=True)
class Schedule:
    """How warps share the steps, and how deeply loads are buffered."""

    consumers: int
    """Warpgroups. They all work on every step if `cooperative`, and otherwise take turns."""
    cooperative: bool
    gatherers: int
    """Producer warps that take turns to fill stages, up to three."""
    stages: int
    key_buffers: int
    registers: int
    """For each thread of a consumer."""

    def __post_init__(self) -> None:
        # A warp that missed one of a barrier's phases could take the next for the one before.
        assert self.stages % self.stride == self.stages % self.gatherers == 0
        assert self.stride <= self.gatherers

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * ptx.WARPGROUP

    @property
    def stride(self) -> int:
        return 1 if self.cooperative else self.consumers


@dataclass(frozen=True)
class Sources:
    """What a kernel streams."""

    keys: Sequence[TensorMap]
    """Arrays of `[B, S, heads * head_size]`, loaded a window at a time."""
    rows: Sequence[TensorMap | Global]
    """Arrays of `[B * T * heads * group, head_size]`, gathered by TMA or by threads."""
    scalars: Sequence[Global] = ()
    """Arrays with a float32 for each such row."""
    teacher: TensorMap | None = None
    """The teacher's probabilities, a row for each edge in sorted order."""
    loads_keys: bool = False
    """Whether the kernel copies keys to registers itself, whatever the matrix instruction."""


class Stream:
    """The shared memory and barriers of the loop."""

    def __init__(
        self,
        shared: SharedMemory,
        sources: Sources,
        schedule: Schedule,
        *,
        head_size: int,
        block_size: int,
        group: int,
        ldmatrix_operands: bool,
    ):
        self.sources, self.schedule = sources, schedule
        self.head_size, self.block_size, self.group = head_size, block_size, group
        tma_rows = isinstance(sources.rows[0], TensorMap)
        self._fence_stages = sources.teacher is not None or (ldmatrix_operands and tma_rows)
        self._fence_keys = sources.loads_keys or ldmatrix_operands
        stages, buffers = schedule.stages, schedule.key_buffers
        self.keys = [shared.tile(block_size, 2 * head_size, buffers) for _ in sources.keys]
        self.rows = [shared.tile(ROWS, 2 * head_size, stages) for _ in sources.rows]
        self.teacher = shared.tile(ROWS, 2 * block_size, stages if sources.teacher else 0)
        self._notes_bytes = SCALARS + 4 * ROWS * len(sources.scalars)
        self._notes = shared.allocate(self._notes_bytes * stages)
        self.filled = BarrierRing(shared, stages, arrivals=ptx.WARP)
        readers = ptx.WARPGROUP * schedule.consumers // schedule.stride
        self.released = BarrierRing(shared, stages, arrivals=readers)
        self.keys_filled = BarrierRing(shared, buffers, arrivals=1)
        self.keys_released = BarrierRing(shared, buffers, arrivals=4 * schedule.consumers)
        if ROWS % group:  # No box ever reaches the rows left over, and they must count as zeros.
            for tile in self.rows:
                for offset in run_time_range(
                    16 * ptx.thread(), tile.size * stages, 16 * schedule.threads
                ):
                    store_shared(tile.address + offset, [Int32(0)] * 4)

    def notes(self, step: Int32) -> Int32:
        return self._notes + ptx.divide(step, self.schedule.stages)[1] * self._notes_bytes

    def release_stage(self, step: Int32) -> None:
        _order_reads_before_tma(self._fence_stages)
        self.released[step].arrive_each()

    def _release_keys(self, ordinal: Int32) -> None:
        _order_reads_before_tma(self._fence_keys)
        self.keys_released[ordinal].arrive()

    def steps(self, consumer: Int32) -> Iterator["Step"]:
        """The steps of a consumer that works alone, each with its keys loaded."""
        position, held = _Position(self, consumer), Variable(-1)

        def catch_up() -> Boolean:
            """Every consumer waits for and releases every window, even one it has no step in."""
            step = position.step
            with repeat_while(lambda: held.value < step.ordinal):
                with when(held.value >= 0):
                    self._release_keys(held.value)
                held.value += 1
                with when((held.value < step.ordinal) | (step.edges > 0)):
                    self.keys_filled[held.value].wait()
            return step.edges > 0

        with repeat_while(catch_up):
            yield position.step
            position.advance()

    def windows(self) -> Iterator[tuple[Int32, Iterator["Step"]]]:
        """For consumers that cooperate: each window's first key, and its steps."""
        position, ordinal = _Position(self, Int32(0)), Variable(0)

        def steps(window: Int32) -> Iterator[Step]:
            with repeat_while(lambda: position.step.window == window):
                yield position.step
                position.advance()
            self._release_keys(ordinal.value)
            ordinal.value += 1

        with repeat_while(lambda: position.step.edges > 0):
            self.keys_filled[ordinal.value].wait()
            yield position.step.window, steps(position.step.window)


def _order_reads_before_tma(read_by_ldmatrix: bool) -> None:
    """`ldmatrix` reads through the generic proxy, and TMA writes through the async one.

    An mbarrier alone does not order accesses across proxies. `wgmma` reads through the async proxy.
    """
    if read_by_ldmatrix:
        async_proxy_fence()


class Step:
    """A view of one stage."""

    def __init__(self, stream: Stream, number: Int32, header: Sequence[Int32]):
        self._stream, self.number = stream, number
        self.ordinal, self.window, self.cursor, flags = header
        self.edges, self.masked = flags & (MASKED - 1), flags >= MASKED
        _, self.stage = ptx.divide(number, stream.schedule.stages)
        _, buffer = ptx.divide(self.ordinal, stream.schedule.key_buffers)
        self.keys: list[SmemTile] = [tile.copy(buffer) for tile in stream.keys]
        self.rows: list[SmemTile] = [tile.copy(self.stage) for tile in stream.rows]
        self.teacher = stream.teacher.copy(self.stage)
        self._notes = stream.notes(number)

    def release(self) -> None:
        self._stream.release_stage(self.number)

    def partial_rows(self) -> list[Int32]:
        """The rows of the span's slots that the thread's two rows go to; negative if unused."""
        table = self._notes + SLOTS
        return [load_shared(table + 4 * fragments.own_row(half), Int32)[0] for half in range(2)]

    def column_scalars(self, source: int) -> list[Float32]:
        """For a matrix of keys by rows: the scalar of the row of each of the thread's values."""
        table, values = self._notes + SCALARS + 4 * ROWS * source, []
        for index in range(0, ROWS // 2, 4):
            values += 2 * load_shared(table + 4 * fragments.own_column(index), Float32, 2)
        return values

    def mask(self, values: Registers, fill: float) -> None:
        """Fills what a matrix of rows by keys holds outside its edges."""
        bounds = [self._bounds(fragments.own_row(half)) for half in range(2)]
        for index, value in enumerate(values):
            inside = _inside(fragments.own_column(index), bounds[fragments.half_of(index)])
            values[index] = ptx.where(inside, value, fill)

    def mask_transposed(self, values: Registers, band: Int32 | int, fill: float) -> None:
        """As `mask`, for a matrix of 64 of the keys by rows."""
        keys = [ROWS * band + fragments.own_row(half) for half in range(2)]
        for first in fragments.row_values(range(len(values)), 0):
            bounds = self._bounds(fragments.own_column(first))
            for index, key in zip((first, first + 2), keys, strict=True):
                values[index] = ptx.where(_inside(key, bounds), values[index], fill)

    def _bounds(self, row: Int32) -> Int32:
        return ptx.asm("ld.shared.u16 $0, [$1];", [Int32], [self._notes + BOUNDS + 2 * row])[0]


def _inside(key: Int32, bounds: Int32) -> Boolean:
    """`bounds` holds an edge's first key in its low byte, and its number of keys above."""
    return Uint32(key - (bounds & 255)) < Uint32(bounds >> 8)


class _Position:
    """A consumer's place in the sequence of steps."""

    def __init__(self, stream: Stream, first: Int32):
        self._stream, self._number, self._header = stream, Variable(first), Registers(Int32, 4)
        self._await()

    @property
    def step(self) -> Step:
        return Step(self._stream, self._number.value, list(self._header))

    def advance(self) -> None:
        self._number.value += self._stream.schedule.stride
        self._await()

    def _await(self) -> None:
        stream, number = self._stream, self._number.value
        stream.filled[number].wait()
        self._header.assign(load_shared(stream.notes(number) + HEADER, Int32, 4))
