"""One warp fills one stage of a `Stream`: the step's rows, and the metadata that describes them."""

from collections.abc import Iterator
from dataclasses import dataclass

from cutlass import Boolean, Float32, Int32, cute

from jax_msa.kernels.abi import ROWS, pack_range, range_first, range_length
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.flow import run_time_range, when
from jax_msa.kernels.device.memory import Global, SmemTile, async_proxy_fence, store_shared
from jax_msa.kernels.device.pipeline import (
    Barrier,
    TensorMap,
    copy_by_thread,
    eviction_policy,
    finish_reading_shared,
    finish_thread_copies,
)
from jax_msa.kernels.key_major.span import DeviceWorkList, Span
from jax_msa.kernels.key_major.stream import (
    BOUNDS,
    MASKED,
    PARTIAL_ROWS,
    SCALARS,
    Header,
    Step,
    Stream,
)

_ZEROS = -ROWS
"""A row that is out of bounds, and so reads as zeros."""


@dataclass(frozen=True)
class Run:
    """Consecutive edges of the sorted list that read one window of keys."""

    cursor: Int32
    """The place of the first in the list."""
    edges: Int32
    window: Int32
    window_number: Int32
    """How many windows the thread block has had before."""


class _Row:
    """One of the two rows of a step that a lane gathers."""

    def __init__(self, index: Int32, run: Run, stream: Stream, work: DeviceWorkList, span: Span):
        group = stream.group
        place, self.head = ptx.divide(index, group)
        self.index = index
        self.fits = place < ROWS // group
        """False in the rows left over where `group` does not divide 64."""
        edge, self.keys = (
            span.read(array, run.cursor + place, place < run.edges)
            for array in (work.sorted_edges, work.sorted_ranges)
        )
        self.used = edge >= 0
        self.partial_row = ptx.where(self.used, edge * group + self.head, -1)
        source = span.first_row(edge & (work.span_length - 1), group) + self.head
        self.source = self.scalar_source = ptx.where(self.used, source, _ZEROS)
        if order := stream.sources.order:  # For edge number `index`, not for this row.
            is_listed = order.is_reordered & (index < run.edges)
            listed = span.read(order.places, run.cursor + index, is_listed)
            self.teacher_row = ptx.where(is_listed, listed, run.cursor + index)

    def blank_unless_finite(self, lse: Global, only_if: Boolean) -> None:
        """Reads the row as zeros if its LSE is not finite, as it is if the row holds NaN.

        The gradient of a window's keys is a product with all of a step's rows, and a weight of zero
        would not keep NaN from another document's keys. The LSE still carries it to the row's own.
        """
        own = (lse + self.source).load(Float32, only_if & self.used)
        self.source = ptx.where(ptx.is_finite(own), self.source, _ZEROS)


def gather(stream: Stream, work: DeviceWorkList, span: Span, number: Int32, run: Run) -> None:
    """Fills the stage of step `number` with a run of edges."""
    sources = stream.sources
    rows = [_Row(ptx.fresh_lane() + first, run, stream, work, span) for first in (0, ptx.WARP)]
    whole_window, needs_mask = pack_range(run.window, stream.block_size), Boolean(False)
    for row in rows:
        needs_mask |= row.fits & (row.keys != whole_window)
    flags = run.edges + ptx.where(ptx.ballot(needs_mask) != 0, Int32(MASKED), 0)
    if stream.schedule.cooperative:  # A gradient kernel.
        for row in rows:  # One that sees the whole window meets no other document's keys.
            row.blank_unless_finite(sources.scalars[0], row.keys != whole_window)
    header = Header(run.window_number, run.window, run.cursor, flags)
    step, filled = Step(stream, number, header), stream.filled[number]
    teacher_corner = [span.scratch_offset + run.cursor, Int32(0)]
    if sources.teacher:
        with when(ptx.lane() == 0):
            sources.teacher.prefetch_tile(step.teacher, teacher_corner)
    by_tma = isinstance(sources.rows[0], TensorMap)
    if by_tma and stream.schedule.stages == 1:  # The copy itself cannot start ahead of its use.
        for source, tile, corner in _boxes(stream, step, rows):
            source.prefetch_tile(tile, corner)

    vacate(stream, span, number)
    expected_bytes = step.teacher.size if sources.teacher else 0
    with when(ptx.lane() == 0):
        store_shared(stream.metadata(number), header)
        if sources.teacher:
            sources.teacher.copy_tile(step.teacher, teacher_corner, filled)
    if by_tma:
        expected_bytes += _copy_by_tma(stream, step, rows, filled)
        _store_metadata(stream, step, rows)
    else:
        _store_metadata(stream, step, rows)
        _copy_by_threads(stream, step, rows)
    if not (by_tma or stream.consumers_fence_rows):
        finish_thread_copies()
        async_proxy_fence()
    elif sources.scalars or not by_tma:
        filled.track_thread_copies()
    filled.arrive_each(expected_bytes)


def vacate(stream: Stream, span: Span, number: Int32) -> None:
    """Waits for the stage of step `number`, and adds to the sums any dQ that was left in it."""
    stream.released.wait_for_reuse(number)
    if not (sums := stream.sources.query_sums):
        return
    stage, edges = Step(stream, number, Header(*[Int32(0)] * 4)), ROWS // stream.group
    for first in range(0, edges, ptx.WARP):
        edge = ptx.fresh_lane() + first
        with when((number >= stream.schedule.stages) & (edge < edges)):
            row = edge * stream.group
            with when(stage.factor(row) != 0.0):
                sums.add(span, stage.rows[0], row, stage.partial_row(row))
    finish_reading_shared()
    if (used := edges * stream.group) < ROWS and isinstance(stream.sources.rows[0], TensorMap):
        # dQ ran over the first panel's leftover rows, which must be zeros and no copy will reach.
        for chunk in run_time_range(8 * used + ptx.fresh_lane(), 8 * ROWS, ptx.WARP):
            store_shared(stage.rows[0].address + 16 * chunk, [Int32(0)] * 4)
        async_proxy_fence()


def _store_metadata(stream: Stream, step: Step, rows: list[_Row]) -> None:
    metadata = stream.metadata(step.number)
    for row in rows:
        store_shared(metadata + PARTIAL_ROWS + 4 * row.index, [row.partial_row])
        bounds = range_first(row.keys) - step.window + (range_length(row.keys) << 8)
        place = metadata + BOUNDS + 2 * row.index
        ptx.asm("st.shared.u16 [$0], $1;", inputs=[place, ptx.where(row.used, bounds, 0)])
        for table, scalars in enumerate(stream.sources.scalars):
            target = metadata + SCALARS + 4 * (ROWS * table + row.index)
            copy_by_thread(target, scalars, row.scalar_source, 4)
        if stream.sources.order:
            store_shared(metadata + stream.teacher_table + 4 * row.index, [row.teacher_row])


def _boxes(
    stream: Stream, step: Step, rows: list[_Row]
) -> Iterator[tuple[TensorMap, SmemTile, list[Int32]]]:
    """Each edge's source, target and corner, in the lane that has its first row."""
    for row in rows:
        with when((row.head == 0) & row.fits):
            for source, tile in zip(stream.sources.rows, step.rows, strict=True):
                assert isinstance(source, TensorMap)
                yield source, tile.band(row.index, 1), [row.source, Int32(0)]


def _copy_by_tma(stream: Stream, step: Step, rows: list[_Row], filled: Barrier) -> int:
    """Starts the copy of a box for each edge. Returns the bytes that `filled` will count."""
    order = stream.sources.order
    policy = eviction_policy(order.streams_rows) if order else None
    for source, tile, corner in _boxes(stream, step, rows):
        source.copy_tile(tile, corner, filled, policy)
    return (ROWS - ROWS % stream.group) * sum(tile.row_bytes for tile in step.rows)


def _copy_by_threads(stream: Stream, step: Step, rows: list[_Row]) -> None:
    """Starts `cp.async` of 16 bytes a lane: four rows at a time, and of those a panel at a time."""
    offset, chunk = ptx.divide(ptx.fresh_lane(), 8)
    for first in range(0, ROWS, 4):
        half, lane = divmod(first, ptx.WARP)
        index = Int32(cute.arch.shuffle_sync(rows[half].source, lane + offset))
        for source, tile in zip(stream.sources.rows, step.rows, strict=True):
            assert isinstance(source, Global)
            for panel in range(tile.panels):
                target = tile.panel(panel).band(first // 8, 8).chunk(first % 8 + offset, chunk)
                own = source + 8 * chunk + 64 * panel
                copy_by_thread(target, own, index, 16, stride=stream.head_size)
