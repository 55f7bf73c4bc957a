"""The loop that the key-major kernels share: keys stay, and their queries stream past.

A thread block takes a range of its span's sorted edges. The range is cut into *steps*, runs of
edges that read one window of keys and fill at most 64 rows. `producer` gathers each step's rows
into a pipeline of stages, and loads each window's keys. This is the consumers' side.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint32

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
from jax_msa.kernels.device.pipeline import StageBarriers, TensorMap, eviction_policy
from jax_msa.kernels.key_major.query_sums import QuerySums
from jax_msa.kernels.key_major.tiles import METADATA_BYTES, Schedule

# A stage's metadata is a `Header`, and then tables with an entry for each row. These are their byte
# offsets: the row of the partial results that it writes (int32, or -1), the keys of the window that
# it sees (the first in the low byte, their number in the high), and each of its scalars (float32).
# With a `ListOrder`, a last table has each edge's row in the teacher.
PARTIAL_ROWS, BOUNDS, SCALARS = 16, 16 + 4 * ROWS, METADATA_BYTES
NO_WINDOW = -(2**31)
MASKED = 256
"""A flag, set unless the step is full and every edge sees the whole window."""


class Header(NamedTuple):
    """What a stage holds. The end-of-stream sentinel has no edges, and `NO_WINDOW`."""

    window_number: Int32
    """How many windows the thread block has had before."""
    window: Int32
    """Its first key."""
    cursor: Int32
    """The place of the step's first edge in the span's sorted list."""
    flags: Int32
    """The number of edges, plus `MASKED`."""


class ListOrder(NamedTuple):
    """How `backward`'s list of edges was fitted to the L2 cache."""

    streams_rows: Boolean
    """Whether the sums of dQ fill that cache, so that the rows should be first to leave it."""
    is_reordered: Boolean
    """Whether the index branch, which reads the teacher, has the edges in another order."""
    places: Global
    """If so, a list of each edge's place in that order."""


@dataclass(frozen=True)
class Sources:
    """What a kernel streams."""

    keys: Sequence[TensorMap]
    """Arrays of `[B, S, heads * head_size]`, loaded a window at a time."""
    rows: Sequence[TensorMap | Global]
    """Arrays of `[B * T * heads * group, head_size]`, gathered by TMA or by threads."""
    scalars: Sequence[Global] = ()
    """Arrays with a float32 for each such row. The first is its LSE."""
    teacher: TensorMap | None = None
    """The teacher's probabilities, a row for each edge in sorted order."""
    loads_keys: bool = False
    """Whether the kernel copies keys to registers itself, whatever the matrix instruction."""
    query_sums: QuerySums | None = None
    """Where the dQ goes that a gradient kernel leaves in a stage. Its factors end `scalars`."""
    order: ListOrder | None = None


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
        # A gradient kernel's fence for dS also follows its reads of the teacher.
        self._fence_stages = bool(sources.teacher) and not schedule.cooperative
        self._fence_stages |= ldmatrix_operands and (tma_rows or bool(sources.teacher))
        self.consumers_fence_rows = not (tma_rows or schedule.cooperative)
        """Threads' copies need a proxy fence. A gatherer with several stages does not wait."""
        self._fence_keys = sources.loads_keys or ldmatrix_operands
        stages, buffers = schedule.stages, schedule.key_buffers
        self.keys = [shared.tile(block_size, 2 * head_size, buffers) for _ in sources.keys]
        self.rows = [shared.tile(ROWS, 2 * head_size, stages) for _ in sources.rows]
        self.teacher = shared.tile(ROWS, 2 * block_size, stages if sources.teacher else 0)
        self.teacher_table = SCALARS + 4 * ROWS * len(sources.scalars)
        self._metadata_bytes = self.teacher_table + 4 * ROWS * bool(sources.order)
        self._metadata = shared.allocate(self._metadata_bytes * stages)
        self.filled = StageBarriers(shared, stages, arrivals=ptx.WARP)
        readers = ptx.WARPGROUP * schedule.consumers // schedule.stride
        self.released = StageBarriers(shared, stages, arrivals=readers)
        self.keys_filled = StageBarriers(shared, buffers, arrivals=1)
        self.keys_released = StageBarriers(shared, buffers, arrivals=4 * schedule.consumers)
        if ROWS % group:  # No copy ever reaches the rows left over, and they must be zeros.
            stride = 16 * (schedule.consumers + 1) * ptx.WARPGROUP
            for tile in self.rows:
                for offset in run_time_range(16 * ptx.thread(), tile.size * stages, stride):
                    store_shared(tile.address + offset, [Int32(0)] * 4)

    def metadata(self, step: Int32) -> Int32:
        return self._metadata + ptx.divide(step, self.schedule.stages)[1] * self._metadata_bytes

    def key_eviction_policy(self) -> Int64 | None:
        """For keys and their gradients, which should not push dQ's sums out of the L2 cache."""
        return eviction_policy(streaming=True) if self.sources.query_sums else None

    def release_stage(self, step: Int32) -> None:
        _order_reads_before_tma(self._fence_stages)
        self.released[step].arrive_each()

    def _release_keys(self, window_number: Int32) -> None:
        _order_reads_before_tma(self._fence_keys)
        self.keys_released[window_number].arrive()

    def steps(self, consumer: Int32) -> Iterator["Step"]:
        """The steps of a consumer that works alone, each with its keys loaded."""
        position, held = _Position(self, consumer), Variable(-1)

        def catch_up() -> Boolean:
            """Moves `held` on to the step's window, and returns whether the stream goes on.

            Every consumer waits for and releases every window, even one that it has no step in, so
            that it skips no phase of their barriers.
            """
            step = position.step
            with repeat_while(lambda: held.value < step.window_number):
                with when(held.value >= 0):
                    self._release_keys(held.value)
                held.value += 1
                with when((held.value < step.window_number) | (step.edges > 0)):
                    self.keys_filled[held.value].wait()
            return step.edges > 0

        with repeat_while(catch_up):
            yield position.step
            position.advance()

    def windows(self) -> Iterator[tuple[Int32, Iterator["Step"]]]:
        """For consumers that cooperate: each window's first key, and its steps."""
        position, window_number = _Position(self, Int32(0)), Variable(0)

        def steps(window: Int32) -> Iterator[Step]:
            with repeat_while(lambda: position.step.window == window):
                yield position.step
                position.advance()
            self._release_keys(window_number.value)
            window_number.value += 1

        with repeat_while(lambda: position.step.edges > 0):
            self.keys_filled[window_number.value].wait()
            yield position.step.window, steps(position.step.window)


def _order_reads_before_tma(read_by_ldmatrix: bool) -> None:
    """`ldmatrix` reads through the generic proxy, and TMA writes through the async one.

    An mbarrier alone does not order accesses across proxies. `wgmma` reads through the async proxy.
    """
    if read_by_ldmatrix:
        async_proxy_fence()


class Step:
    """Up to 64 rows that read one window: a view of a stage, and of that window's buffer."""

    def __init__(self, stream: Stream, number: Int32, header: Header):
        self._stream, self.number = stream, number
        self.window_number, self.window, self.cursor, flags = header
        self.edges, self.masked = flags & (MASKED - 1), flags >= MASKED
        _, self.stage = ptx.divide(number, stream.schedule.stages)
        _, buffer = ptx.divide(self.window_number, stream.schedule.key_buffers)
        self.keys: list[SmemTile] = [tile.copy(buffer) for tile in stream.keys]
        self.rows: list[SmemTile] = [tile.copy(self.stage) for tile in stream.rows]
        self.teacher = stream.teacher.copy(self.stage)
        self._metadata = stream.metadata(number)
        self.adds_dq = stream.sources.query_sums is not None

    def release(self) -> None:
        self._stream.release_stage(self.number)

    def partial_row(self, row: Int32) -> Int32:
        """Where a row goes in the span's partial results; negative if it is unused."""
        return load_shared(self._metadata + PARTIAL_ROWS + 4 * row, Int32)[0]

    def partial_rows(self) -> list[Int32]:
        """That of each of the thread's two rows."""
        return [self.partial_row(fragments.own_row(half)) for half in range(2)]

    def teacher_row(self, edge: Int32) -> Int32:
        """Where one of the step's edges goes in the span's teacher."""
        if not self._stream.sources.order:
            return self.cursor + edge
        return load_shared(self._metadata + self._stream.teacher_table + 4 * edge, Int32)[0]

    def factor(self, row: Int32) -> Float32:
        """What scales a row's dQ for the sums; zero if the row is unused or writes a partial."""
        table = self._metadata + SCALARS + 4 * ROWS * (len(self._stream.sources.scalars) - 1)
        return load_shared(table + 4 * row, Float32)[0]

    def column_scalars(self, source: int) -> list[Float32]:
        """For a matrix of keys by rows: the scalar of the row of each of the thread's values."""
        table, values = self._metadata + SCALARS + 4 * ROWS * source, []
        for index in range(0, ROWS // 2, 4):
            values += 2 * load_shared(table + 4 * fragments.own_column(index), Float32, 2)
        return values

    def mask(self, values: Registers, fill: float) -> None:
        """In a matrix of rows by keys, sets to `fill` the keys that a row does not see."""
        bounds = [self._bounds(fragments.own_row(half)) for half in range(2)]
        for index, value in enumerate(values):
            inside = _inside(fragments.own_column(index), bounds[fragments.half_of(index)])
            values[index] = ptx.where(inside, value, fill)

    def mask_transposed(self, band: Int32 | int, *matrices: Registers) -> None:
        """In matrices of 64 of the keys by rows, sets to zero the keys that a row does not see."""
        keys = [ROWS * band + fragments.own_row(half) for half in range(2)]
        for first in fragments.row_values(range(ROWS // 2), 0):
            bounds = self._bounds(fragments.own_column(first))
            for index, key in zip((first, first + 2), keys, strict=True):
                for values in matrices:
                    values[index] = ptx.where(_inside(key, bounds), values[index], 0.0)

    def _bounds(self, row: Int32) -> Int32:
        return ptx.asm("ld.shared.u16 $0, [$1];", [Int32], [self._metadata + BOUNDS + 2 * row])[0]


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
        return Step(self._stream, self._number.value, Header(*self._header))

    def advance(self) -> None:
        self._number.value += self._stream.schedule.stride
        self._await()

    def _await(self) -> None:
        stream, number = self._stream, self._number.value
        stream.filled[number].wait()
        if stream.consumers_fence_rows:
            async_proxy_fence()
        self._header.assign(load_shared(stream.metadata(number), Int32, 4))
