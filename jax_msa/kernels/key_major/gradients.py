"""What the two backward kernels share: where gradients of queries and keys go.

Each consumer holds 64 of the window's keys, and works on matrices of those keys by the step's rows.
"""

from dataclasses import dataclass

from cutlass import Float32, Int32, Int64

from jax_msa.kernels.abi import PANEL_BYTES, ROWS
from jax_msa.kernels.device import fragments, ptx
from jax_msa.kernels.device.flow import Registers, either, when
from jax_msa.kernels.device.memory import Global, SharedMemory, async_proxy_fence
from jax_msa.kernels.device.pipeline import named_barrier_arrive, named_barrier_sync
from jax_msa.kernels.key_major.span import DeviceWorkList, Span
from jax_msa.kernels.key_major.stream import Schedule, Step
from jax_msa.kernels.key_major.streaming_kernel import StreamingKernel


@dataclass(frozen=True)
class GradientKernel(StreamingKernel):
    deterministic: bool

    @property
    def schedule(self) -> Schedule:
        # One key buffer is enough: the next window loads while the last one's gradients go out.
        return Schedule(
            self.block_size // ROWS,
            cooperative=True,
            gatherers=3,
            stages=3,
            key_buffers=1,
            registers=232,
        )

    def accumulator(self) -> Registers:
        return Registers(Float32, self.head_size // 2, 0.0)

    def flush(
        self,
        work: DeviceWorkList,
        first_key: Int32,
        length: Int32,
        accumulator_scales: Global,
        key_sums: Global,
        *accumulators: Registers,
    ) -> None:
        """Adds each accumulator of 64 keys, times its accumulator_scale, to its part of `key_sums`.

        That is `[B, len(accumulators), S, heads, head_size]`.
        In deterministic mode it holds 64-bit integers, whose sum does not depend on order.
        """
        span = Span(work)
        width = self.head_size * (2 if self.deterministic else 1)
        for index, sums in enumerate(accumulators):
            plane = span.batch * len(accumulators) + index
            accumulator_scale = (accumulator_scales + plane).load(Float32)
            for half in range(2):
                key = first_key + fragments.own_row(half)
                row = key_sums.row(plane * length + key, span.key_heads * width)
                row += span.key_head * width
                values = [
                    value * accumulator_scale for value in fragments.row_values(list(sums), half)
                ]
                if self.deterministic:
                    _add_integers(row, values, key >= 0)
                else:
                    _add_floats(row, values, key >= 0)


def _add_floats(row: Global, values: list[Float32], only_if: ptx.Boolean) -> None:
    for first in range(0, len(values), 4):
        four, column = fragments.widen(values[first : first + 2], values[first + 2 : first + 4])
        (row + column + 4 * first).accumulate(four, only_if)


def _add_integers(row: Global, values: list[Float32], only_if: ptx.Boolean) -> None:
    """In each run of eight columns the even ones come first, so that a quad fills a sector."""
    row += 2 * (ptx.fresh_lane() & 3)
    for index, value in enumerate(values):
        (row + 8 * index).accumulate([ptx.compute("cvt.rni.s64.f32", Int64, value)], only_if)


class QueryGradient:
    """The product of a step's score gradients with the keys, written to the edges' slots.

    It sums over all the window's keys, so consumers pool their score gradients in shared memory.
    They take turns at the product, and the one that is free goes ahead to the next step.
    """

    def __init__(self, kernel: GradientKernel, shared: SharedMemory):
        self._kernel, self._consumers = kernel, kernel.schedule.consumers
        self._pools = shared.tile(kernel.block_size, PANEL_BYTES, copies=kernel.schedule.stages)

    def share(self, d_scores: list[Int32], step: Step, consumer: Int32) -> None:
        fragments.store(self._pools.copy(step.stage).band(consumer, ROWS), d_scores)
        async_proxy_fence()
        with when(consumer != self._owner(step)):
            named_barrier_arrive(1 + step.stage, self._consumers)

    def end_step(self, step: Step, consumer: Int32, partials: Global) -> None:
        """Releases the step, after the product if that is this consumer's turn.

        `slots` is the span's part of the array.
        """
        kernel = self._kernel

        def multiply() -> None:
            # A lone consumer has no branch here, so the product would start early and spill.
            if self._consumers == 1:
                ptx.scheduling_fence([])
            named_barrier_sync(1 + step.stage, self._consumers)
            sums = kernel.matrix.start(self._pools.copy(step.stage).T, step.keys[0])
            targets = step.partial_rows()
            kernel.matrix.finish(sums)
            step.release()
            for half, target in enumerate(targets):
                words = ptx.pack(kernel.dtype, fragments.row_values(list(sums), half))
                fragments.store_partial(partials.row(target, kernel.head_size), words, target >= 0)

        either(consumer == self._owner(step), multiply, step.release)

    def _owner(self, step: Step) -> Int32:
        return step.number & (self._consumers - 1)
