"""One warp fills one stage of a `Stream`: the step's rows, and the notes that describe them."""

from dataclasses import dataclass

from cutlass import Boolean, Int32, cute

from jax_msa.kernels.abi import ROWS, pack_range, range_first, range_length
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.flow import when
from jax_msa.kernels.device.memory import Global, async_proxy_fence, store_shared
from jax_msa.kernels.device.pipeline import Barrier, TensorMap, copy_by_thread, finish_thread_copies
from jax_msa.kernels.key_major.span import DeviceWorkList, Span
from jax_msa.kernels.key_major.stream import BOUNDS, HEADER, MASKED, SCALARS, SLOTS, Step, Stream


@dataclass(frozen=True)
class Run:
    """Consecutive edges of the sorted list that read one window of keys."""

    cursor: Int32
    edges: Int32
    window: Int32
    ordinal: Int32
    """How many windows the thread block has had before."""


class _Row:
    """One of the two rows of a step that a lane looks after."""

    def __init__(self, index: Int32, run: Run, group: int, work: DeviceWorkList, span: Span):
        place, self.head = ptx.divide(index, group)
        self.index, self.fits = index, place < ROWS // group
        edge, self.keys = (
            span.read(array, run.cursor + place, place < run.edges)
            for array in (work.sorted_edges, work.sorted_ranges)
        )
        self.used = edge >= 0
        self.slot = ptx.where(self.used, edge * group + self.head, -1)
        origin = span.first_row(edge & (work.span_length - 1), group) + self.head
        self.origin = ptx.where(self.used, origin, -ROWS)  # Out of bounds, which reads as zeros.


def gather(stream: Stream, work: DeviceWorkList, span: Span, number: Int32, run: Run) -> None:
    """Posts a run of edges as step `number`."""
    sources = stream.sources
    rows = [
        _Row(ptx.fresh_lane() + first, run, stream.group, work, span) for first in (0, ptx.WARP)
    ]
    whole, partial = pack_range(run.window, stream.block_size), Boolean(False)
    for row in rows:
        partial |= row.fits & (row.keys != whole)
    flags = run.edges + ptx.where(ptx.ballot(partial) != 0, Int32(MASKED), 0)
    header = [run.ordinal, run.window, run.cursor, flags]
    step, landed = Step(stream, number, header), stream.filled[number]
    lesson = [span.scratch_offset + run.cursor, Int32(0)]
    if sources.teacher:
        with when(ptx.lane() == 0):
            sources.teacher.prefetch_tile(step.teacher, lesson)

    stream.released.wait_for_reuse(number)
    expected = step.teacher.size if sources.teacher else 0
    with when(ptx.lane() == 0):
        store_shared(stream.notes(number) + HEADER, header)
        if sources.teacher:
            sources.teacher.copy_tile(step.teacher, lesson, landed)
    if isinstance(sources.rows[0], TensorMap):
        expected += _copy_by_engine(stream, step, rows, landed)
        _note(stream, step, rows)
        if sources.scalars:
            landed.track_thread_copies()
    else:
        _note(stream, step, rows)
        _copy_by_threads(stream, step, rows)
        finish_thread_copies()
        async_proxy_fence()
    landed.arrive_each(expected)


def _note(stream: Stream, step: Step, rows: list[_Row]) -> None:
    notes = stream.notes(step.number)
    for row in rows:
        store_shared(notes + SLOTS + 4 * row.index, [row.slot])
        bounds = range_first(row.keys) - step.window + (range_length(row.keys) << 8)
        place = notes + BOUNDS + 2 * row.index
        ptx.asm("st.shared.u16 [$0], $1;", inputs=[place, ptx.where(row.used, bounds, 0)])
        for table, scalars in enumerate(stream.sources.scalars):
            copy_by_thread(notes + SCALARS + 4 * (ROWS * table + row.index), scalars, row.origin, 4)


def _copy_by_engine(stream: Stream, step: Step, rows: list[_Row], landed: Barrier) -> int:
    """Starts a box for each edge. Returns the bytes that `landed` will count."""
    for row in rows:
        with when((row.head == 0) & row.fits):
            for source, tile in zip(stream.sources.rows, step.rows, strict=True):
                assert isinstance(source, TensorMap)
                source.copy_tile(tile.band(row.index, 1), [row.origin, Int32(0)], landed)
    return (ROWS - ROWS % stream.group) * sum(tile.row_bytes for tile in step.rows)


def _copy_by_threads(stream: Stream, step: Step, rows: list[_Row]) -> None:
    """Starts 16 bytes a lane, a few whole rows at a time."""
    chunks = stream.head_size // 8
    offset, chunk = ptx.divide(ptx.fresh_lane(), chunks)
    for first in range(0, ROWS, ptx.WARP // chunks):
        half, keeper = divmod(first, ptx.WARP)
        origin = Int32(cute.arch.shuffle_sync(rows[half].origin, keeper + offset))
        for source, tile in zip(stream.sources.rows, step.rows, strict=True):
            assert isinstance(source, Global)
            target = tile.panel(chunk >> 3).chunk(first + offset, chunk & 7)
            copy_by_thread(target, source + 8 * chunk, origin, 16, stride=stream.head_size)
