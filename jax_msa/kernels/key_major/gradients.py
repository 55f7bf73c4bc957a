"""What the two backward kernels share: where the gradients of queries and keys go.

Their matrices of scores are transposed, 64 keys by the step's rows, so that the gradients of keys
accumulate in registers over a whole window.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from jax_msa.kernels.abi import PANEL_BYTES, ROWS
from jax_msa.kernels.device import fragments, ptx
from jax_msa.kernels.device.flow import Registers, either, when
from jax_msa.kernels.device.memory import Global, SharedMemory, SmemTile, async_proxy_fence
from jax_msa.kernels.device.pipeline import named_barrier_arrive, named_barrier_sync
from jax_msa.kernels.key_major.query_sums import QuerySums
from jax_msa.kernels.key_major.span import DeviceWorkList, Span
from jax_msa.kernels.key_major.stream import Step
from jax_msa.kernels.key_major.streaming_kernel import StreamingKernel


class Portion(NamedTuple):
    """The part of a window's gradients that one consumer holds: 64 keys by `channels`.

    Consumers that hold different channels of the same keys each compute all of their scores.
    """

    band: Int32
    slice: Int32 | int
    channels: int

    def of(self, tile: SmemTile) -> SmemTile:
        """These channels of a tile of rows or keys."""
        return tile.columns(self.slice, 2 * self.channels)

    def zeros(self) -> Registers:
        return Registers(Float32, self.channels // 2, 0.0)

    def own_keys(self, window: Int32) -> list[Int32]:
        """The thread's two keys. A window that was moved back may begin before key 0."""
        return [window + ROWS * self.band + fragments.own_row(half) for half in range(2)]

    def per_key(self, factors: Global, window: Int32) -> list[Float32]:
        """The entries of `factors` for the thread's two keys."""
        return [(factors + key).load(Float32, key >= 0) for key in self.own_keys(window)]


class KeySums(NamedTuple):
    """The array to which thread blocks add the gradients of keys, and of values if there are any.

    It is `[B, 1 or 2, length, heads, head_size]`, and `scales`, `[B, 1 or 2, length]`, has each
    key's factor. A scalar is that of every key, and leaves the values unscaled. In deterministic
    mode the array holds 64-bit integers, which add up in any order.
    """

    array: Global
    scales: Global | Float32
    length: Int32
    policy: Callable[[], Int64 | None]


@dataclass(frozen=True)
class GradientKernel(StreamingKernel):
    deterministic: bool

    def portion(self, consumer: Int32) -> Portion:
        slices = self.schedule.channel_slices
        if slices == 1:
            return Portion(consumer, 0, self.head_size)
        return Portion(Int32(0), consumer, self.head_size // slices)

    def flush(
        self,
        work: DeviceWorkList,
        window: Int32,
        portion: Portion,
        sums: KeySums,
        *accumulators: Registers,
    ) -> None:
        """Scales each accumulator and adds it to its part of `sums`."""
        span = Span(work)
        words = 2 if self.deterministic else 1
        width, add = self.head_size * words, _add_integers if self.deterministic else _add_floats
        for index, accumulator in enumerate(accumulators):
            plane = span.batch * len(accumulators) + index
            if isinstance(sums.scales, Global):
                scales = portion.per_key(sums.scales.row(plane, sums.length), window)
            else:
                scales = [Float32(1.0) if index else sums.scales] * 2
            for half, key in enumerate(portion.own_keys(window)):
                row = sums.array.row(plane * sums.length + key, span.key_heads * width)
                row += span.key_head * width + portion.slice * (portion.channels * words)
                values = fragments.row_values(list(accumulator), half)
                add(row, [value * scales[half] for value in values], key >= 0, sums.policy())


def _add_floats(row: Global, values: list[Float32], only_if: Boolean, policy: Int64 | None) -> None:
    """All the shuffles come first, and overlap: ptxas gives a conditional `red` a branch."""
    widened = [
        fragments.widen(values[first : first + 2], values[first + 2 : first + 4])
        for first in range(0, len(values), 4)
    ]
    with when(only_if):
        for index, (four, _) in enumerate(widened):
            (row + widened[0][1] + 16 * index).accumulate(four, policy=policy)


def _add_integers(
    row: Global, values: list[Float32], only_if: Boolean, policy: Int64 | None
) -> None:
    """In each run of eight columns the even ones come first, so that a quad fills a sector."""
    row += 2 * (ptx.fresh_lane() & 3)
    for index, value in enumerate(values):
        (row + 8 * index).accumulate(
            [ptx.compute("cvt.rni.s64.f32", Int64, value)], only_if, policy
        )


class QueryGradient:
    """The product of a step's dS with the window's keys: each edge's partial dQ.

    It sums over all of the window's keys, so dS passes through shared memory. Consumers that hold
    different keys take turns at the product, and the one that is free goes on to the next step.
    Each buffer of dS has a named barrier, whose id is one more than the buffer's index.

    With `sums`, dQ replaces the step's queries in their stage, and the stage's gatherer has TMA add
    it. A second barrier for each stage tells when no product reads those queries any more.
    """

    def __init__(self, kernel: GradientKernel, shared: SharedMemory, sums: QuerySums | None):
        self._kernel, self._schedule, self._sums = kernel, kernel.schedule, sums
        self._buffers = shared.tile(kernel.block_size, PANEL_BYTES, self._schedule.dscore_buffers)

    def store_dscores(self, d_scores: list[Int32], step: Step, portion: Portion) -> None:
        index, bands = self._buffer_index(step, portion), self._schedule.key_bands
        fragments.store(self._buffers.copy(index).band(portion.band, ROWS), d_scores)
        async_proxy_fence()
        with when(portion.band != self._owner(step)):
            named_barrier_arrive(1 + index, bands)

    def end_step(self, step: Step, portion: Portion, partials: Global) -> None:
        """Releases the step, and computes dQ if it is this consumer's turn.

        `partials` is the span's part of the array.
        """

        def leave_to_owner() -> None:
            if self._sums:
                named_barrier_arrive(self._queries_barrier(step), self._schedule.key_bands)
            step.release()

        is_owner = portion.band == self._owner(step)
        either(is_owner, lambda: self._multiply(step, portion, partials), leave_to_owner)

    def _multiply(self, step: Step, portion: Portion, partials: Global) -> None:
        kernel, schedule, index = self._kernel, self._schedule, self._buffer_index(step, portion)
        if schedule.key_bands == 1:  # With no branch here, the product would start early and spill.
            ptx.scheduling_fence([])
        if schedule.releases_early:
            targets = step.partial_rows()
            step.release()
        named_barrier_sync(1 + index, schedule.key_bands)
        sums = kernel.matrix.start(self._buffers.copy(index).T, portion.of(step.keys[0]))
        if not schedule.releases_early:
            targets = step.partial_rows()
        kernel.matrix.finish(sums)

        def write_partial(half: int) -> None:
            words = ptx.pack(kernel.dtype, fragments.row_values(list(sums), half))
            row = partials.row(targets[half], kernel.head_size) + portion.slice * portion.channels
            fragments.store_partial(row, words, targets[half] >= 0)

        if self._sums:
            self._leave_in_stage(self._sums, step, sums, targets, write_partial)
            return
        if schedule.releases_early:  # There is one buffer, which the next step will overwrite.
            named_barrier_sync(1 + index, schedule.key_bands)
        else:
            step.release()
        for half in range(2):
            write_partial(half)

    def _leave_in_stage(
        self,
        sums: QuerySums,
        step: Step,
        d_query: Registers,
        targets: list[Int32],
        write_partial: Callable[[int], None],
    ) -> None:
        assert self._schedule.channel_slices == 1
        assert not self._schedule.releases_early
        rows = [16 * ptx.warp() + (ptx.fresh_lane() >> 2) + 8 * half for half in range(2)]
        factors = [step.factor(row) for row in rows]
        named_barrier_sync(self._queries_barrier(step), self._schedule.key_bands)

        def leave(half: int) -> None:
            values = [each * factors[half] for each in fragments.row_values(list(d_query), half)]
            sums.leave(step.rows[0], rows[half], targets[half], values)

        for half in range(2):
            either(factors[half] != 0.0, partial(leave, half), partial(write_partial, half))
        async_proxy_fence()
        step.release()

    def _queries_barrier(self, step: Step) -> Int32:
        return 1 + self._schedule.stages + step.stage

    def _buffer_index(self, step: Step, portion: Portion) -> Int32 | int:
        if self._schedule.releases_early:
            return portion.slice
        return portion.slice * self._schedule.stages + step.stage

    def _owner(self, step: Step) -> Int32:
        """The band whose consumer computes the step's dQ."""
        return step.number & (self._schedule.key_bands - 1)
