"""What the two backward kernels share: where gradients of queries and keys go.

Each consumer holds 64 of the window's keys, and works on matrices of those keys by the step's rows.
"""

from dataclasses import dataclass

from cutlass import Float32, Int32, Int64

from jax_msa.kernels import fragments, ptx
from jax_msa.kernels.base import StreamingKernel
from jax_msa.kernels.flow import Registers, Variable
from jax_msa.kernels.fragments import ROWS
from jax_msa.kernels.memory import PANEL_BYTES, Global, SharedMemory, Tile, publish_shared
from jax_msa.kernels.pipeline import meet
from jax_msa.kernels.span import Span, WorkList
from jax_msa.kernels.stream import Schedule


@dataclass(frozen=True)
class GradientKernel(StreamingKernel):
    deterministic: bool

    @property
    def schedule(self) -> Schedule:
        # One key buffer is enough: the next window loads while the last one's gradients go out.
        return Schedule(self.block_size // ROWS, cooperative=True, gatherers=3, stages=3, key_buffers=1)

    def accumulator(self) -> Registers:
        return Registers(Float32, self.head_size // 2, 0.0)

    def flush(
        self, work: WorkList, first_key: Int32, length: Int32, gains: Global, *pairs: tuple[Registers, Global]
    ) -> None:
        """Adds each accumulator of 64 keys, times its gain, to a `[B, S, heads, head_size]` array.

        In deterministic mode the arrays hold 64-bit integers, whose sum does not depend on order.
        """
        span = Span(work)
        for index, (sums, array) in enumerate(pairs):
            gain = (gains + (span.batch * len(pairs) + index)).load(Float32)
            for half in range(2):
                key = first_key + fragments.own_row(half)
                row = (span.batch * length + key) * span.key_heads + span.key_head
                values = [value * gain for value in fragments.row_values(list(sums), half)]
                if self.deterministic:
                    _add_integers(array.row(row, 2 * self.head_size), values, key >= 0)
                else:
                    _add_floats(array.row(row, self.head_size), values, key >= 0)


def _add_floats(row: Global, values: list[Float32], only_if: ptx.Boolean) -> None:
    for first in range(0, len(values), 4):
        four, column = fragments.widen(values[first : first + 2], values[first + 2 : first + 4])
        (row + column + 4 * first).accumulate(four, only_if)


def _add_integers(row: Global, values: list[Float32], only_if: ptx.Boolean) -> None:
    """In each run of eight columns the even ones come first, so that a quad fills a sector."""
    row += 2 * (ptx.lane() & 3)
    for index, value in enumerate(values):
        (row + 8 * index).accumulate([ptx.compute("cvt.rni.s64.f32", Int64, value)], only_if)


class QueryGradient:
    """The product of a step's score gradients with the keys, written to the edges' slots.

    It sums over all the window's keys, so consumers pool their score gradients in shared memory,
    and each then takes a panel of the channels.
    """

    def __init__(self, kernel: GradientKernel, shared: SharedMemory):
        self._kernel = kernel
        self._pools = shared.tile(kernel.block_size, PANEL_BYTES, copies=2)
        self._turn = Variable(0)

    def share(self, d_scores: list[Int32], consumer: Int32) -> None:
        fragments.store(self._pools.copy(self._turn.value).band(consumer, ROWS), d_scores)
        publish_shared()

    def start(self, keys: Tile, consumer: Int32) -> list[tuple[Int32, Registers]]:
        """Begins the products for this consumer's panels. With one panel, all compute it."""
        consumers = self._kernel.schedule.consumers
        meet(1, consumers)
        pool = self._pools.copy(self._turn.value)
        self._turn.value ^= 1
        panels = [consumer + first for first in range(0, keys.panels, consumers)]
        return [
            (panel, self._kernel.matrix.start(pool.T, keys.panel(panel & (keys.panels - 1))))
            for panel in panels
        ]

    def store(self, products: list[tuple[Int32, Registers]], slots: Global, targets: list[Int32]) -> None:
        """Writes finished products. `slots` is the span's part of the array."""
        kernel = self._kernel
        for panel, sums in products:
            column = panel * (PANEL_BYTES // 2)
            for half, target in enumerate(targets):
                words = ptx.pack(kernel.dtype, fragments.row_values(list(sums), half))
                used = (target >= 0) & (column < kernel.head_size)
                fragments.store_slot(slots.row(target, kernel.head_size) + column, words, used)
