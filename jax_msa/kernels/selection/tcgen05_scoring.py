"""Scoring on tcgen05. One thread starts all products, and consumers read them from tensor memory.

Each of the two consumers has 128 queries in shared memory, and two accumulators that it uses in
turn, so that one fills while it reads the other.
"""

from collections.abc import Callable, Iterator

from cutlass import Int32, Int64, cute

from jax_msa.kernels.device import ptx, tcgen05
from jax_msa.kernels.device.flow import Registers, when
from jax_msa.kernels.device.memory import SharedMemory, async_proxy_fence, load_shared, store_shared
from jax_msa.kernels.device.pipeline import StageBarriers, TensorMap, named_barrier_sync
from jax_msa.kernels.selection.scoring import Corners, Scorer, ScoringKernel, numbered

CONSUMERS = 2
ACCUMULATORS = 2 * CONSUMERS
"""Block `n` of consumer `c` is use `2 n + c` of their barriers."""


class Tcgen05Scorer(Scorer):
    def __init__(self, kernel: ScoringKernel, shared: SharedMemory):
        assert kernel.rows == CONSUMERS * tcgen05.LANES
        self._queries = shared.tile(tcgen05.LANES, kernel.row_bytes, CONSUMERS)
        super().__init__(kernel, shared, releases=1)
        self._queries_stored = StageBarriers(shared, 1, arrivals=CONSUMERS * ptx.WARPGROUP)[
            Int32(0)
        ]
        self._computed = StageBarriers(shared, ACCUMULATORS, arrivals=1)
        self._drained = StageBarriers(shared, ACCUMULATORS, arrivals=ptx.WARPGROUP)
        self._allocation, self._columns = shared.allocate(4), ACCUMULATORS * kernel.block_size
        with when(_owns_tensor_memory()):
            tcgen05.allocate(self._allocation, self._columns)
        tcgen05.fence_before_sync()

    def produce(self, index_key: TensorMap, corners: Corners, policy: Int64 | None = None) -> None:
        super().produce(index_key, corners, policy)
        with when(ptx.warp() == 1):
            for use, _ in numbered(corners()):
                with when(ptx.lane() == 0):
                    self._start_products(use)
                cute.arch.sync_warp()

    def _start_products(self, use: Int32) -> None:
        with when(use == 0):
            self._queries_stored.wait()
        self._filled[use].wait()
        for consumer in range(CONSUMERS):
            turn = CONSUMERS * use + consumer
            self._drained.wait_for_reuse(turn)
            tcgen05.fence_after_sync()
            queries = self._queries.copy(consumer)
            tcgen05.multiply(self._kernel.dtype, self._accumulator(turn), queries, self._stage(use))
            if consumer == CONSUMERS - 1:
                tcgen05.arrive_when_done(self._released[use])
            tcgen05.arrive_when_done(self._computed[turn])

    def begin(self, consumer: Int32, queries: list[list[Int32]]) -> None:
        """Stores each query in the row whose lane of tensor memory its thread will read."""
        super().begin(consumer, queries)
        tile = self._queries.copy(consumer)
        for band, words in enumerate(queries):
            for index, word in enumerate(words):
                chunk, half = divmod(index, 2)
                row = _first_lane(band) + 8 * half + (ptx.lane() >> 2)
                place = tile.panel(chunk // 8).chunk(row, chunk % 8) + 4 * (ptx.lane() & 3)
                store_shared(place, [word])
        async_proxy_fence()
        self._queries_stored.arrive_each()

    def end(self) -> None:
        tcgen05.fence_before_sync()
        named_barrier_sync(1, CONSUMERS)
        with when(_owns_tensor_memory()):
            tcgen05.fence_after_sync()
            tcgen05.free(load_shared(self._allocation, Int32)[0], self._columns)

    def _products(
        self, use: Int32, meanwhile: Callable[[], None]
    ) -> Iterator[tuple[int, int, Registers]]:
        kernel, turn = self._kernel, CONSUMERS * use + self._consumer
        meanwhile()
        self._computed[turn].wait()
        tcgen05.fence_after_sync()
        accumulator = self._accumulator(turn)
        for band in range(kernel.bands):
            for offset in range(0, kernel.block_size, kernel.width):
                address = accumulator + (_first_lane(band) << 16) + offset
                yield band, offset, tcgen05.load(address, kernel.width)
        tcgen05.fence_before_sync()
        self._drained[turn].arrive_each()

    def _accumulator(self, turn: Int32) -> Int32:
        base = load_shared(self._allocation, Int32)[0]
        return base + (turn & (ACCUMULATORS - 1)) * self._kernel.block_size


def _first_lane(band: int) -> Int32:
    """A warp's 16 rows of each band lie in the 32 lanes that it may read."""
    return 32 * ptx.warp() + 16 * band


def _owns_tensor_memory() -> ptx.Boolean:
    """The first consumer's first warp."""
    return ptx.broadcast(ptx.thread() >> 5) == 4
