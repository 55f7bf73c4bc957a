"""The producer's side of a `Stream`.

Each of its warps walks all of the thread block's edges, so they find the same steps without
communicating. The last warp loads the windows of keys. The others take turns to gather a step's
rows, because one warp alone would need longer for that than the consumers need for the step.
"""

from collections.abc import Iterator
from dataclasses import replace

import cutlass
from cutlass import Int32

from jax_msa.kernels.abi import ROWS, range_first, range_length
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.flow import Registers, Variable, repeat_while, when
from jax_msa.kernels.device.memory import store_shared
from jax_msa.kernels.key_major.gather import Run, gather, vacate
from jax_msa.kernels.key_major.span import DeviceWorkList, Span
from jax_msa.kernels.key_major.stream import NO_WINDOW, Header, Stream


class Producer:
    def __init__(self, stream: Stream, work: DeviceWorkList):
        self._stream, self._work, self._span = stream, work, Span(work)
        self._step_edges = ROWS // stream.group
        self._window_number, self._window = Variable(-1), Variable(NO_WINDOW)

    def run(self) -> None:
        warp = ptx.broadcast(ptx.warp())
        with when(warp < self._stream.schedule.gatherers):
            self._gather_steps(warp)
        with when(warp == 3):
            self._load_windows()

    def _load_windows(self) -> None:
        stream, span, loaded = self._stream, self._span, Variable(-1)
        for run in self._runs():
            with when(run.window_number != loaded.value):
                loaded.value = run.window_number
                stream.keys_released.wait_for_reuse(run.window_number)
                filled = stream.keys_filled[run.window_number]
                filled.arrive(sum(tile.size for tile in stream.keys))
                _, buffer = ptx.divide(run.window_number, stream.schedule.key_buffers)
                corner = [span.batch, run.window, span.key_head * stream.head_size]
                with when(ptx.lane() == 0):
                    for source, tile in zip(stream.sources.keys, stream.keys, strict=True):
                        source.copy_tile(
                            tile.copy(buffer), corner, filled, stream.key_eviction_policy()
                        )

    def _gather_steps(self, warp: Int32) -> None:
        stream, size = self._stream, self._step_edges
        walked = Variable(0)  # The number of steps before this run.
        own = Variable(warp)  # The number of this warp's next step.
        for run in self._runs():
            skipped = (own.value - walked.value) * size
            with when(skipped < run.edges):
                edges = cutlass.min(run.edges - skipped, size)
                step = replace(run, cursor=run.cursor + skipped, edges=edges)
                gather(stream, self._work, self._span, own.value, step)
                own.value += stream.schedule.gatherers
            walked.value += ptx.divide(run.edges + (size - 1), size)[0]
        vacate(stream, self._span, own.value)
        # An end-of-stream sentinel for each consumer that takes turns, or one for all.
        with when(own.value < walked.value + stream.schedule.stride):
            with when(ptx.lane() == 0):
                header = Header(self._window_number.value + 1, Int32(NO_WINDOW), Int32(0), Int32(0))
                store_shared(stream.metadata(own.value), header)
            stream.filled[own.value].arrive_each()

    def _runs(self) -> Iterator[Run]:
        """The thread block's edges, in runs that hold at most one step for each gatherer."""
        reach = min(self._stream.schedule.gatherers, ROWS // self._step_edges) * self._step_edges
        begin, end = self._span.cta_range()
        cursor, ahead = Variable(begin), Registers(Int32, -(-reach // ptx.WARP))

        def look_ahead() -> None:
            """Starts loading the next ranges, so that they arrive during this run's work."""
            for index in range(len(ahead)):
                place = cursor.value + ptx.lane() + ptx.WARP * index
                ahead[index] = self._span.read(self._work.sorted_ranges, place, place < end)

        look_ahead()
        with repeat_while(lambda: cursor.value < end):
            windows = [self._window_of(keys) for keys in ahead]
            first, window, edges = cursor.value, ptx.broadcast(windows[0]), Int32(0)
            for index, others in enumerate(windows):
                more = ptx.leading_lanes(others == window)
                edges = ptx.where(edges == ptx.WARP * index, edges + more, edges)
            used = window != NO_WINDOW
            edges = ptx.where(used, cutlass.min(edges, reach), edges)
            cursor.value += edges
            look_ahead()
            with when(used):
                self._window_number.value += Int32(window != self._window.value)
                self._window.value = window
                yield Run(first, edges, window, self._window_number.value)

    def _window_of(self, keys: Int32) -> Int32:
        """The first key of the window that serves a range.

        That is the aligned window if it holds the whole range, and otherwise the range's own start.
        It is moved back so as to end by the last key that a query sees, after which NaN may lie.
        """
        size, first = self._stream.block_size, range_first(keys)
        fits = (first & (size - 1)) + range_length(keys) <= size
        window = cutlass.min(ptx.where(fits, first & -size, first), self._span.key_limit - size)
        return ptx.where(keys >= 0, window, NO_WINDOW)
