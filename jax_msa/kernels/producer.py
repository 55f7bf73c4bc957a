"""The producer's side of a `Stream`.

Its warps all walk the thread block's edges, and so agree on the steps without a word. The last warp
loads the windows of keys. The others take turns to gather a step's rows, because one warp alone
would need longer for that than the consumers need for the step.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute

from jax_msa.kernels import ptx
from jax_msa.kernels.flow import Registers, Variable, repeat_while, run_time_range, when
from jax_msa.kernels.fragments import ROWS
from jax_msa.kernels.memory import Global, Tile, publish_shared, store_shared
from jax_msa.kernels.pipeline import Barrier, TensorMap, copy_by_thread, finish_thread_copies
from jax_msa.kernels.span import Span, WorkList
from jax_msa.kernels.stream import BOUNDS, HEADER, MASKED, SCALARS, SLOTS, Step, Stream

_NO_WINDOW = -(2**31)


@dataclass(frozen=True)
class _Run:
    """Consecutive edges with one window: enough for a step of each gatherer at most."""

    cursor: Int32
    edges: Int32
    window: Int32


class Producer:
    def __init__(self, stream: Stream, work: WorkList):
        self._stream, self._work, self._span = stream, work, Span(work)
        self._step_edges = ROWS // stream.group
        self._ordinal, self._window = Variable(-1), Variable(_NO_WINDOW)

    def run(self) -> None:
        warp = ptx.broadcast(ptx.warp())
        with when(warp < self._stream.schedule.gatherers):
            self._gather(warp)
        with when(warp == 3):
            self._load_windows()

    def _load_windows(self) -> None:
        stream, span = self._stream, self._span
        buffers, loaded = stream.schedule.key_buffers, Variable(-1)
        for run in self._runs():
            ordinal = self._ordinal.value
            with when(ordinal != loaded.value):
                loaded.value = ordinal
                stream.keys_released.wait_for_reuse(ordinal)
                landed = stream.keys_filled[ordinal]
                landed.arrive(sum(tile.size for tile in stream.keys))
                corner = [span.batch, run.window, span.key_head * stream.head_size]
                with when(ptx.lane() == 0):
                    for source, tile in zip(stream.sources.keys, stream.keys, strict=True):
                        source.copy_tile(tile.copy(ptx.divide(ordinal, buffers)[1]), corner, landed)

    def _gather(self, warp: Int32) -> None:
        stream, size = self._stream, self._step_edges
        walked, own = Variable(0), Variable(warp)  # Steps before this run; this warp's next.
        for run in self._runs():
            skipped = (own.value - walked.value) * size
            with when(skipped < run.edges):
                edges = cutlass.min(run.edges - skipped, size)
                self._post(own.value, _Run(run.cursor + skipped, edges, run.window))
                own.value += stream.schedule.gatherers
            walked.value += ptx.divide(run.edges + (size - 1), size)[0]
        for last in run_time_range(
            own.value, walked.value + stream.schedule.stride, stream.schedule.gatherers
        ):
            stream.released.wait_for_reuse(last)
            with when(ptx.lane() == 0):
                store_shared(
                    stream.notes(last) + HEADER, [self._ordinal.value + 1, *[Int32(0)] * 3]
                )
            stream.filled[last].arrive()

    def _runs(self) -> Iterator[_Run]:
        """Walks the thread block's share of the edges, and keeps count of the windows."""
        reach = min(self._stream.schedule.gatherers, ROWS // self._step_edges) * self._step_edges
        begin, end = self._span.share()
        cursor, ahead = Variable(begin), Registers(Int32, -(-reach // ptx.WARP))

        def look_ahead() -> None:
            places = [cursor.value + ptx.lane() + ptx.WARP * index for index in range(len(ahead))]
            ahead.assign(
                self._read(self._work.sorted_ranges, place, place < end) for place in places
            )

        look_ahead()
        with repeat_while(lambda: cursor.value < end):
            windows = [self._window_of(keys) for keys in ahead]
            window, edges = ptx.broadcast(windows[0]), Int32(0)
            for index, others in enumerate(windows):
                more = ptx.leading_lanes(others == window)
                edges = ptx.where(edges == ptx.WARP * index, edges + more, edges)
            used = window != _NO_WINDOW
            run = _Run(cursor.value, ptx.where(used, cutlass.min(edges, reach), edges), window)
            cursor.value += run.edges
            look_ahead()
            with when(used):
                self._ordinal.value += Int32(window != self._window.value)
                self._window.value = window
                yield run

    def _read(self, array: Global, place: Int32, only_if: cutlass.Boolean) -> Int32:
        return (array + self._span.list_offset + place).load(Int32, only_if, -1)

    def _window_of(self, keys: Int32) -> Int32:
        """The first key of the window that serves a range.

        That is the aligned window if it holds the whole range, and otherwise the range's own start.
        It is moved back so as to end by the last key that a query sees, after which NaN may lie.
        """
        size, first = self._stream.block_size, keys >> 7
        fits = (first & (size - 1)) + (keys & 127) < size
        window = cutlass.min(ptx.where(fits, first & -size, first), self._span.limit - size)
        return ptx.where(keys >= 0, window, _NO_WINDOW)

    def _post(self, number: Int32, run: _Run) -> None:
        """Fills a stage, a lane looking after two rows. Unused rows are zero."""
        stream, group = self._stream, self._stream.group
        rows = [ptx.lane(), ptx.lane() + ptx.WARP]
        places = [ptx.divide(row, group) for row in rows]
        edges, ranges = (
            [self._read(array, run.cursor + place, place < run.edges) for place, _ in places]
            for array in (self._work.sorted_edges, self._work.sorted_ranges)
        )
        origins = [
            ptx.where(
                edge >= 0,
                self._span.first_row(edge & (self._work.span_length - 1), group) + head,
                -ROWS,
            )
            for edge, (_, head) in zip(edges, places, strict=True)
        ]
        whole, partial = (run.window << 7) + (stream.block_size - 1), cutlass.Boolean(False)
        for keys, (place, _) in zip(ranges, places, strict=True):
            partial |= (keys != whole) & (place < self._step_edges)
        flags = run.edges + ptx.where(ptx.ballot(partial) != 0, Int32(MASKED), 0)
        header = [self._ordinal.value, run.window, run.cursor, flags]
        step, landed, notes = (
            Step(stream, number, header),
            stream.filled[number],
            stream.notes(number),
        )
        lesson = [self._span.scratch_offset + run.cursor, Int32(0)]
        if (
            stream.sources.teacher
        ):  # It comes from device memory, and there are few stages to hide that.
            with when(ptx.lane() == 0):
                stream.sources.teacher.prefetch_tile(step.teacher, lesson)

        stream.released.wait_for_reuse(number)
        with when(ptx.lane() == 0):
            store_shared(notes + HEADER, header)
            if stream.sources.teacher:
                stream.sources.teacher.copy_tile(step.teacher, lesson, landed)
        expected = sum(
            self._copy_rows(source, tile, origins, landed)
            for source, tile in zip(stream.sources.rows, step.rows, strict=True)
        )
        for row, (_, head), edge, keys, origin in zip(
            rows, places, edges, ranges, origins, strict=True
        ):
            store_shared(notes + SLOTS + 4 * row, [ptx.where(edge >= 0, edge * group + head, -1)])
            bounds = ptx.where(edge >= 0, (keys >> 7) - run.window + (((keys & 127) + 1) << 8), 0)
            ptx.asm("st.shared.u16 [$0], $1;", inputs=[notes + BOUNDS + 2 * row, bounds])
            for index, scalars in enumerate(stream.sources.scalars):
                copy_by_thread(notes + SCALARS + 4 * (ROWS * index + row), scalars, origin, 4)

        if isinstance(stream.sources.rows[0], Global):
            finish_thread_copies()
            publish_shared()
        elif stream.sources.scalars:
            landed.track_thread_copies()
        landed.arrive(expected + (step.teacher.size if stream.sources.teacher else 0))

    def _copy_rows(
        self, source: TensorMap | Global, tile: Tile, origins: Sequence[Int32], landed: Barrier
    ) -> int:
        """Starts to copy each row from its origin. Returns the bytes that `landed` will count."""
        group = self._stream.group
        if isinstance(source, Global):
            chunks = tile.row_bytes // 16
            offset, chunk = ptx.divide(ptx.lane(), chunks)
            for first in range(0, ROWS, ptx.WARP // chunks):
                origin = Int32(
                    cute.arch.shuffle_sync(origins[first // ptx.WARP], first % ptx.WARP + offset)
                )
                target = tile.panel(chunk >> 3).chunk(first + offset, chunk & 7)
                copy_by_thread(target, source + 8 * chunk, origin, 16, stride=tile.row_bytes // 2)
            return 0
        for half, origin in enumerate(origins):
            row = ptx.lane() + ptx.WARP * half
            place, head = ptx.divide(row, group)
            with when((head == 0) & (place < self._step_edges)):
                source.copy_tile(tile.band(row, 1), [origin, Int32(0)], landed)
        return self._step_edges * group * tile.row_bytes
