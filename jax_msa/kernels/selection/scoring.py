"""Each index query's greatest product with a block of keys.

A producer warp streams blocks through stages. Each consumer holds one or two *bands* of 64 queries,
and takes its products with a block `width` keys at a time.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cutlass import Float32, Int32, Int64, Uint32

from jax_msa.kernels.abi import ESTIMATE_SHIFT, NO_ENTRY, ROWS
from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device import fragments, ptx
from jax_msa.kernels.device.flow import Registers, Variable, when
from jax_msa.kernels.device.memory import SharedMemory, SmemTile, async_proxy_fence
from jax_msa.kernels.device.pipeline import StageBarriers, TensorMap, Turns

_RESERVED_BYTES = 2048
"""Of a thread block's shared memory: the driver's part, and the barriers."""

Corners = Callable[[], Iterator[list[Int32]]]
"""Walks the blocks to be scored, and gives each one's place in the tensor map of keys."""


@dataclass(frozen=True)
class ScoringKernel(DeviceKernel):
    row_bytes: int
    block_size: int
    rows: int
    """The queries of a thread block: 256, 128 or, in decoding, 64."""
    width: int
    """The keys of a product, a block or a part of one. Long lists need the smaller sizes."""

    @property
    def consumers(self) -> int:
        return min(2, self.rows // ROWS)

    @property
    def bands(self) -> int:
        return self.rows // (self.consumers * ROWS)

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * ptx.WARPGROUP

    @property
    def ctas_per_sm(self) -> int:
        """In decoding thread blocks are brief, so one's start should overlap another's loads."""
        fit = self.shared_budget // (2 * self.block_size * self.row_bytes + _RESERVED_BYTES)
        return max(1, min(fit, 2)) if self.consumers == 1 else 1


class Scorer:
    """The stages of keys and the maximum. A subclass supplies the products."""

    def __init__(self, kernel: ScoringKernel, shared: SharedMemory, releases: int):
        """The stages take the shared memory that is left. `releases` arrivals free a stage."""
        self._kernel = kernel
        room = kernel.shared_budget // kernel.ctas_per_sm - _RESERVED_BYTES - shared.size
        most = 4 if kernel.consumers == 2 else 8
        stages = min(most, room // (kernel.block_size * kernel.row_bytes))
        self._blocks = shared.tile(kernel.block_size, kernel.row_bytes, stages)
        self._filled = StageBarriers(shared, stages, arrivals=1)
        self._released = StageBarriers(shared, stages, arrivals=releases)

    def produce(self, index_key: TensorMap, corners: Corners, policy: Int64 | None = None) -> None:
        """The work of the producer's warpgroup."""
        with when(ptx.warp() == 0):
            for use, corner in numbered(corners()):
                stage, filled = self._stage(use), self._filled[use]
                self._released.wait_for_reuse(use)
                filled.arrive(stage.size)
                with when(ptx.lane() == 0):
                    index_key.copy_tile(stage, corner, filled, policy)

    def begin(self, consumer: Int32, queries: list[list[Int32]]) -> None:
        """A consumer hands over its bands of queries, as left operands."""
        self._consumer, self._uses = consumer, Variable(0)

    def peaks(self, first_key: Int32, keys: Int32, meanwhile: Callable[[], None]) -> list[Float32]:
        """The peak of each of the thread's rows over its columns of the next block.

        `meanwhile` runs while the tensor cores work. Keys outside `[0, keys)` do not count.
        """
        peaks: dict[tuple[int, int], Float32] = {}
        for band, offset, products in self._products(self._uses.value, meanwhile):
            self._hide_absent_keys(products, first_key + offset, keys)
            for half in range(2):
                values = fragments.row_values(list(products), half)
                earlier = [peaks[band, half]] if offset else []
                peaks[band, half] = ptx.reduce(ptx.maximum, values + earlier)
        self._uses.value += 1
        return list(peaks.values())

    def end(self) -> None:
        """A consumer has taken its last block."""
        raise NotImplementedError

    def _products(
        self, use: Int32, meanwhile: Callable[[], None]
    ) -> Iterator[tuple[int, int, Registers]]:
        """For each band and each part of a block: the band, the part's first key, the products."""
        raise NotImplementedError

    def _stage(self, use: Int32) -> SmemTile:
        return self._blocks.copy(ptx.divide(use, self._filled.stages)[1])

    def _hide_absent_keys(self, products: Registers, first: Int32, keys: Int32) -> None:
        """A block may reach past either end of a shard's keys."""
        lowest = NO_ENTRY >> ESTIMATE_SHIFT if self._kernel.dtype == "s8" else -ptx.INFINITY
        with when((first < 0) | (first + self._kernel.width > keys)):
            for index, product in enumerate(products):
                present = Uint32(first + fragments.own_column(index)) < Uint32(keys)
                products[index] = ptx.where(present, product, lowest)


class RegisterScorer(Scorer):
    """On wgmma or `mma.sync`: consumers keep their queries in registers, and multiply."""

    def __init__(self, kernel: ScoringKernel, shared: SharedMemory):
        super().__init__(kernel, shared, releases=4 * kernel.consumers)

    def begin(self, consumer: Int32, queries: list[list[Int32]]) -> None:
        super().begin(consumer, queries)
        self._queries = queries
        # `mma.sync` waits for its own loads, so there both consumers multiply at once.
        # So they do in 8 bits, where a product is too brief to hide the other's ranking.
        kernel = self._kernel
        alternate = kernel.consumers == 2 and kernel.instruction == "wgmma" and kernel.dtype != "s8"
        self._turns = Turns(consumer) if alternate else None

    def end(self) -> None:
        if self._turns:
            self._turns.close()

    def _products(
        self, use: Int32, meanwhile: Callable[[], None]
    ) -> Iterator[tuple[int, int, Registers]]:
        kernel, block = self._kernel, self._stage(use)
        self._filled[use].wait()
        # `mma.sync` is bound by reading keys into registers, so the bands share each read.
        together = 1 if kernel.instruction == "wgmma" and kernel.dtype != "s8" else kernel.bands
        for first in range(0, kernel.bands, together):
            queries = self._queries[first : first + together]
            for part in range(kernel.block_size // kernel.width):
                with self._turns.turn() if self._turns else contextlib.nullcontext():
                    results = kernel.matrix.start_each(queries, block.band(part, kernel.width).T)
                if first == part == 0:
                    meanwhile()
                for band, products in enumerate(results, first):
                    kernel.matrix.finish(products, pending=first + together - 1 - band)
                    # Left free to overlap the parts, ptxas would spill.
                    if kernel.width < ROWS or kernel.row_bytes > 256:
                        products.assign(ptx.scheduling_fence(list(products)))
                    yield band, part * kernel.width, products
        if kernel.instruction != "wgmma":
            async_proxy_fence()
        self._released[use].arrive()


def numbered(corners: Iterator[list[Int32]]) -> Iterator[tuple[Int32, list[Int32]]]:
    """`enumerate`, counting at run time."""
    count = Variable(0)
    for corner in corners:
        yield count.value, corner
        count.value += 1
