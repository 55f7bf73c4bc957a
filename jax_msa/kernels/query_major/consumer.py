"""A warpgroup that computes attention for 64 of a tile's rows, under an online softmax."""

from collections.abc import Iterator
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Uint32

from jax_msa.kernels.abi import ROWS
from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device import fragments, ptx
from jax_msa.kernels.device.flow import Registers, Variable, run_time_range, when
from jax_msa.kernels.device.matrix import Left
from jax_msa.kernels.device.memory import async_proxy_fence, load_shared
from jax_msa.kernels.device.pipeline import Turns
from jax_msa.kernels.query_major.online_softmax import OnlineSoftmax
from jax_msa.kernels.query_major.stages import KeyBounds, Pipelines, Stage, TileHeader


class ResultRow(NamedTuple):
    """The thread's part of one row of a tile's output."""

    number: Int32
    """In the tile."""
    place: Int32
    """Among the rows of the whole output."""
    exists: Boolean
    values: list[Float32]
    lse: Float32
    """In base 2."""


class Consumer:
    def __init__(
        self,
        kernel: DeviceKernel,
        pipelines: Pipelines,
        number: Int32,
        scale: Float32,
        *,
        head_size: int,
        window: int,
        group: int,
    ):
        self._kernel, self._number, self._scale = kernel, number, scale
        (self._pipeline, self._query_pipeline), self._overlaps = (
            pipelines,
            pipelines.overlap_windows,
        )
        self._head_size, self._window, self._group = head_size, window, group
        self._uses, self._turns = Variable(0), Turns(number)
        self._query_uses = Variable(0) if self._query_pipeline else self._uses

    def attend_tile(self, token_rows: Int32, *, has_partials: bool) -> Iterator[ResultRow]:
        """The thread's two rows of the next tile. A token has `token_rows` rows of the output."""
        stage = (self._query_pipeline or self._pipeline).receive(self._query_uses)
        header = TileHeader(*load_shared(stage.metadata, Int32, 4))
        queries: Left = stage.buffer.band(self._number, ROWS)
        if not self._query_pipeline:
            queries = fragments.load(stage.buffer.band(self._number, ROWS))
            self._release(stage, read_by_threads=True)

        softmax = OnlineSoftmax(self._head_size, self._scale)
        if has_partials:
            for _ in run_time_range(0, header.slots):
                self._add_partials(softmax)
        if self._overlaps:
            with when(header.windows > 0):
                self._add_windows(softmax, queries, header.windows)
        else:
            for _ in run_time_range(0, header.windows):
                self._add_window(softmax, queries)
        if self._query_pipeline:
            self._release(stage)

        for row, (values, row_lse) in zip(self._rows(), softmax.results(), strict=True):
            token, head = ptx.divide(row, self._group)
            place = header.first_row + token * token_rows + head
            yield ResultRow(row, place, token < header.tokens, values, row_lse)

    def close(self) -> None:
        self._turns.close()

    def _rows(self) -> list[Int32]:
        """The thread's two rows of the tile."""
        return [self._number * ROWS + fragments.own_row(half) for half in range(2)]

    def _add_partials(self, softmax: OnlineSoftmax) -> None:
        """Folds in one slot of the key-major kernel's results."""
        stage = self._pipeline.receive(self._uses)
        partial_lse = [load_shared(stage.metadata + 4 * row, Float32)[0] for row in self._rows()]
        for half, (row, lse) in enumerate(zip(self._rows(), partial_lse, strict=True)):
            with when(lse != -ptx.INFINITY):
                own = stage.buffer.address + row * (2 * self._head_size) + 16 * (ptx.lane() & 3)
                offsets = range(0, 2 * self._head_size, 64)
                words = [word for offset in offsets for word in load_shared(own + offset, Int32, 4)]
                softmax.add_partial(half, ptx.unpack(self._kernel.dtype, words), lse)
        self._release(stage, read_by_threads=True)

    def _add_window(self, softmax: OnlineSoftmax, queries: Left) -> None:
        """Holds one stage at a time. Only the other consumer's products overlap the softmax."""
        matrix, keys = self._kernel.matrix, self._pipeline.receive(self._uses)
        with self._turns.turn():
            scores = matrix.start(queries, keys.buffer.band(0, self._window).T)
        weights = ptx.pack(self._kernel.dtype, self._softmax_step(softmax, scores, keys, pending=0))
        softmax.rescale()
        values = self._pipeline.receive(self._uses)
        matrix.start(weights, values.buffer.band(0, self._window), into=softmax.accumulator)
        matrix.finish(softmax.accumulator)
        self._release(values)

    def _add_windows(self, softmax: OnlineSoftmax, queries: Left, windows: Int32) -> None:
        """Each window's softmax runs while the tensor cores add the values of the one before."""
        matrix, pipeline, dtype = self._kernel.matrix, self._pipeline, self._kernel.dtype
        weights = Registers(Int32, self._window // 4)

        keys = pipeline.receive(self._uses)
        with self._turns.turn():
            scores = matrix.start(queries, keys.buffer.band(0, self._window).T)
        weights.assign(ptx.pack(dtype, self._softmax_step(softmax, scores, keys, pending=0)))
        softmax.rescale()

        for _ in run_time_range(1, windows):
            values, keys = pipeline.receive(self._uses), pipeline.receive(self._uses)
            with self._turns.turn():
                scores = matrix.start(queries, keys.buffer.band(0, self._window).T)
                matrix.start(
                    list(weights), values.buffer.band(0, self._window), into=softmax.accumulator
                )
            next_weights = ptx.scheduling_fence(
                self._softmax_step(softmax, scores, keys, pending=1)
            )
            matrix.finish(softmax.accumulator)
            self._release(values)
            softmax.rescale()
            weights.assign(ptx.pack(dtype, next_weights))

        values = pipeline.receive(self._uses)
        matrix.start(list(weights), values.buffer.band(0, self._window), into=softmax.accumulator)
        matrix.finish(softmax.accumulator)
        self._release(values)

    def _softmax_step(
        self, softmax: OnlineSoftmax, scores: Registers, keys: Stage, *, pending: int
    ) -> list[Float32]:
        """Waits for a window's scores, releases its keys, and returns its weights."""
        words = [load_shared(keys.metadata + 4 * row, Int32)[0] for row in self._rows()]
        bounds = [KeyBounds.unpack(word) for word in words]
        self._kernel.matrix.finish(scores, pending=pending)
        self._release(keys)

        # A row that sees none of the window is hidden whole, which costs far less than a mask.
        needs_mask = Boolean(False)
        for each in bounds:
            needs_mask |= (each.length > 0) & (each.length < self._window)
        with when(ptx.ballot(needs_mask) != 0):
            for index, score in enumerate(scores):
                first, length = bounds[fragments.half_of(index)]
                inside = Uint32(fragments.own_column(index) - first) < Uint32(length)
                scores[index] = ptx.where(inside, score, -ptx.INFINITY)
        return softmax.update(scores, [each.length > 0 for each in bounds])

    def _release(self, stage: Stage, *, read_by_threads: bool = False) -> None:
        if read_by_threads or self._kernel.instruction != "wgmma":
            async_proxy_fence()
        stage.released.arrive_each()
