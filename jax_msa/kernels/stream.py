"""The loop that the attention kernels share: keys stay, and their queries stream past.

A thread block takes an even share of its span's sorted edges. The producer cuts the share into
*steps*, runs of edges that read one window of keys and fill at most 64 rows. It gathers each step's
rows into a ring of stages, and loads keys whenever the window changes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from jax_msa.kernels import fragments, ptx
from jax_msa.kernels.flow import Registers, Variable, either, repeat_while, run_time_range, when
from jax_msa.kernels.fragments import ROWS
from jax_msa.kernels.memory import PANEL_BYTES, Global, SharedMemory, Tile, load_shared, store_shared
from jax_msa.kernels.pipeline import BarrierRing, TensorMap, copy_word, specialize
from jax_msa.kernels.span import Span, WorkList

# A stage's notes: a header, then tables by row of slots (32 bits), bounds (16) and scalars (32).
_HEADER, _SLOTS, _BOUNDS, _SCALARS = 0, 16, 16 + 4 * ROWS, 16 + 6 * ROWS
_NO_WINDOW = -(2**31)
_MASKED = 256


@dataclass(frozen=True)
class Schedule:
    """How consumers share the steps, and how deeply loads are buffered."""

    consumers: int
    stages: int
    key_buffers: int
    cooperative: bool
    """Whether all consumers work on every step, rather than on every `consumers`th."""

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
    rows: Sequence[TensorMap]
    """Arrays of `[B * T * heads * group, head_size]`, gathered."""
    scalars: Sequence[Global] = ()
    """Up to two arrays with a float32 for each such row."""
    teacher: TensorMap | None = None
    """The teacher's probabilities, a row for each edge in sorted order."""


class Stream:
    """The shared memory and barriers of the loop."""

    def __init__(
        self,
        shared: SharedMemory,
        work: WorkList,
        sources: Sources,
        schedule: Schedule,
        *,
        head_size: int,
        block_size: int,
        group: int,
    ):
        assert schedule.stages % schedule.stride == 0, "a stage must keep to one consumer"
        self.work, self.sources, self.schedule = work, sources, schedule
        self.head_size, self.block_size, self.group = head_size, block_size, group
        stages = schedule.stages
        self.keys = [shared.tile(block_size, 2 * head_size, schedule.key_buffers) for _ in sources.keys]
        self.rows = [shared.tile(ROWS, 2 * head_size, stages) for _ in sources.rows]
        self.teacher = shared.tile(ROWS, 2 * block_size, stages if sources.teacher else 0)
        self._notes_bytes = _SCALARS + 4 * ROWS * len(sources.scalars)
        self._notes = shared.allocate(self._notes_bytes * stages)
        self.filled = BarrierRing(shared, stages, warps=4)
        self.released = BarrierRing(shared, stages, warps=4 * schedule.consumers // schedule.stride)
        self.keys_filled = BarrierRing(shared, schedule.key_buffers, warps=1)
        if ROWS % group:  # No copy ever reaches the rows left over, and they must count as zeros.
            for tile in self.rows:
                for offset in run_time_range(16 * ptx.thread(), tile.size * stages, 16 * schedule.threads):
                    store_shared(tile.address + offset, [Int32(0)] * 4)

    def notes(self, step: Int32) -> Int32:
        return self._notes + ptx.divide(step, self.schedule.stages)[1] * self._notes_bytes

    def run(self, consume: Callable[[Int32], None]) -> None:
        specialize(lambda: _Producer(self).run(), consume, self.schedule.consumers)

    def steps(self, consumer: Int32) -> Iterator["Step"]:
        """The steps of a consumer that works alone, each with its keys loaded."""
        position = _Position(self, consumer)
        with repeat_while(lambda: position.step.generation >= 0):
            self.keys_filled[position.step.generation].wait()
            yield position.step
            position.advance()

    def windows(self) -> Iterator[tuple[Int32, Iterator["Step"]]]:
        """For consumers that cooperate: each window's first key, and its steps."""
        position = _Position(self, Int32(0))

        def steps(generation: Int32) -> Iterator[Step]:
            with repeat_while(lambda: position.step.generation == generation):
                yield position.step
                position.advance()

        with repeat_while(lambda: position.step.generation >= 0):
            first = position.step
            self.keys_filled[first.generation].wait()
            yield first.window, steps(first.generation)


class Step:
    """A consumer's view of a filled stage."""

    def __init__(self, stream: Stream, number: Int32, header: Sequence[Int32]):
        self._stream, self._number = stream, number
        self.generation, self.window, self.cursor, flags = header
        self.edges, self.masked = flags & (_MASKED - 1), flags >= _MASKED
        _, stage = ptx.divide(number, stream.schedule.stages)
        _, buffer = ptx.divide(self.generation, stream.schedule.key_buffers)
        self.keys: list[Tile] = [tile.copy(buffer) for tile in stream.keys]
        self.rows: list[Tile] = [tile.copy(stage) for tile in stream.rows]
        self.teacher = stream.teacher.copy(stage)
        self._notes = stream.notes(number)

    def release(self) -> None:
        """Gives back the stage, and with it this step's claim on the keys."""
        self._stream.released[self._number].arrive()

    def slots(self) -> list[Int32]:
        """The rows of the span's slots that the thread's two rows go to; negative if unused."""
        table = self._notes + _SLOTS
        return [load_shared(table + 4 * fragments.own_row(half), Int32)[0] for half in range(2)]

    def column_scalars(self, source: int) -> list[Float32]:
        """For a matrix of keys by rows: the scalar of the row of each of the thread's values."""
        table, values = self._notes + _SCALARS + 4 * ROWS * source, []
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
        return ptx.asm("ld.shared.u16 $0, [$1];", [Int32], [self._notes + _BOUNDS + 2 * row])[0]


def _inside(key: Int32, bounds: Int32) -> Boolean:
    """`bounds` holds an edge's first key in its low byte, and its number of keys above."""
    return cutlass.Uint32(key - (bounds & 255)) < cutlass.Uint32(bounds >> 8)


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
        self._header.assign(load_shared(stream.notes(number) + _HEADER, Int32, 4))


class _Producer:
    """Four warps walk the same edges in step, and each gathers 16 of the 64 rows."""

    def __init__(self, stream: Stream):
        self.stream, self.span = stream, Span(stream.work)
        self.edges_per_step = ROWS // stream.group
        self.row = 16 * ptx.warp() + (ptx.lane() & 15)
        self.own_edge, self.own_head = ptx.divide(self.row, stream.group)
        begin, self.end = self._share()
        self.cursor = Variable(begin)
        self.posted, self.retired = Variable(0), Variable(0)
        self.generation, self.window, self.window_began = Variable(-1), Variable(_NO_WINDOW), Variable(0)
        self.ahead = Registers(Int32, -(-self.edges_per_step // ptx.WARP))
        self.own = Registers(Int32, 2)

    def run(self) -> None:
        self._advance(0)
        with repeat_while(lambda: self.cursor.value < self.end):
            unused = ptx.leading_lanes(self.ahead[0] < 0)
            either(unused > 0, lambda: self._advance(unused), self._step)
        for _ in range(self.stream.schedule.stride):
            notes = self._acquire()
            with when(ptx.thread() == 0):
                store_shared(notes + _HEADER, [Int32(-1)] * 4)
            self.stream.filled[self.posted.value].arrive()
            self.posted.value += 1

    def _share(self) -> tuple[Int32, Int32]:
        span, part, parts = self.span, cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        each, _ = ptx.divide(span.end - span.begin + parts * self.edges_per_step - 1, parts * self.edges_per_step)
        each *= self.edges_per_step
        return span.begin + part * each, cutlass.min(span.begin + (part + 1) * each, span.end)

    def _advance(self, edges: Int32 | int) -> None:
        """Moves the cursor and starts to read what follows it, a step before it is needed."""
        self.cursor.value += edges
        work, offset = self.stream.work, self.span.list_offset

        def read(array: Global, distance: Int32) -> Int32:
            index = self.cursor.value + distance
            return (array + offset + index).load(Int32, index < self.end, -1)

        self.ahead.assign(read(work.sorted_ranges, ptx.lane() + ptx.WARP * i) for i in range(len(self.ahead)))
        self.own.assign(read(array, self.own_edge) for array in (work.sorted_edges, work.sorted_ranges))

    def _window_of(self, keys: Int32) -> Int32:
        """The first key of the window that serves a range.

        That is the aligned window if it holds the whole range, and otherwise the range's own start.
        It is moved back so as to end by the last key that a query sees, after which NaN may lie.
        """
        size, first = self.stream.block_size, keys >> 7
        fits = (first & (size - 1)) + (keys & 127) < size
        window = cutlass.min(ptx.where(fits, first & -size, first), self.span.limit - size)
        return ptx.where(keys >= 0, window, _NO_WINDOW)

    def _step(self) -> None:
        window = ptx.broadcast(self._window_of(self.ahead[0]))
        edges, partial = Int32(0), Boolean(False)
        for index, keys in enumerate(self.ahead):
            run = ptx.leading_lanes(self._window_of(keys) == window)
            edges = ptx.where(edges == ptx.WARP * index, edges + run, edges)
            counted = ptx.lane() + ptx.WARP * index < self.edges_per_step
            partial |= counted & (keys != (window << 7) + (self.stream.block_size - 1))
        edges = cutlass.min(edges, self.edges_per_step)
        flags = edges + ptx.where((ptx.ballot(partial) != 0) | (edges < self.edges_per_step), Int32(_MASKED), 0)
        fresh = window != self.window.value
        self.generation.value += Int32(fresh)
        self.window.value = window
        header = [self.generation.value, window, self.cursor.value, flags]
        edge, keys = self.own
        self._advance(edges)

        # Consumers that cooperate see every window, so they may learn of a new one at once and
        # write out the last while it loads. One that skips windows could mistake the barrier's phase.
        cooperative = self.stream.schedule.cooperative
        if cooperative:
            self._post(header, self.own_edge < edges, edge, keys)
        with when(fresh):
            self._load_keys()
        if not cooperative:
            self._post(header, self.own_edge < edges, edge, keys)
        self.posted.value += 1

    def _retire(self, steps: Int32) -> None:
        """Waits until the first `steps` steps have been released."""
        with repeat_while(lambda: self.retired.value < steps):
            self.stream.released[self.retired.value].wait()
            self.retired.value += 1

    def _acquire(self) -> Int32:
        """Waits for the next stage, and returns the address of its notes."""
        self._retire(self.posted.value + 1 - self.stream.schedule.stages)
        return self.stream.notes(self.posted.value)

    def _load_keys(self) -> None:
        stream, generation = self.stream, self.generation.value
        buffers = stream.schedule.key_buffers
        self._retire(self.posted.value if buffers == 1 else self.window_began.value)
        self.window_began.value = self.posted.value
        landed = stream.keys_filled[generation]
        corner = [self.span.batch, self.window.value, self.span.key_head * stream.head_size]
        with when(ptx.warp() == 0):
            landed.arrive(sum(tile.size for tile in stream.keys))
            with when(ptx.lane() == 0):
                for source, tile in zip(stream.sources.keys, stream.keys, strict=True):
                    source.copy_tile(tile.copy(ptx.divide(generation, buffers)[1]), corner, landed)

    def _post(self, header: Sequence[Int32], used: Boolean, edge: Int32, keys: Int32) -> None:
        """Fills a stage. Unused rows are read from out of bounds, which makes them zero."""
        stream, group = self.stream, self.stream.group
        notes = self._acquire()
        step = Step(stream, self.posted.value, header)
        landed = stream.filled[self.posted.value]
        first_row = self.span.first_row(edge & (stream.work.span_length - 1), group)

        panel = ptx.lane() >> 4
        leads = (self.own_head == 0) & (self.own_edge < self.edges_per_step)
        with when(leads & (panel < stream.rows[0].panels)):
            corner = [ptx.where(used, first_row, -ROWS), panel * (PANEL_BYTES // 2)]
            for source, tile in zip(stream.sources.rows, step.rows, strict=True):
                source.copy_box(tile.panel(panel).address + self.row * PANEL_BYTES, corner, landed)
        size = len(stream.rows) * self.edges_per_step * group * stream.rows[0].row_bytes

        with when(panel == 0):
            place = notes + 4 * self.row
            bounds = (keys >> 7) - step.window + (((keys & 127) + 1) << 8)
            store_shared(place + _SLOTS, [ptx.where(used, edge * group + self.own_head, -1)])
            bounds = ptx.where(used, bounds, 0)
            ptx.asm("st.shared.u16 [$0], $1;", inputs=[notes + _BOUNDS + 2 * self.row, bounds])
            for index, scalars in enumerate(stream.sources.scalars):
                source = scalars + ptx.where(used, first_row + self.own_head, 0)
                copy_word(place + _SCALARS + 4 * ROWS * index, source, used)
            if stream.sources.scalars:
                landed.track_word_copies()

        with when(ptx.thread() == 0):
            store_shared(notes + _HEADER, header)
            if stream.sources.teacher:
                corner = [self.span.scratch_offset + step.cursor, Int32(0)]
                stream.sources.teacher.copy_tile(step.teacher, corner, landed)
                size += step.teacher.size
        landed.arrive(ptx.where(ptx.warp() == 0, Int32(size), 0))
