"""Attention over all visible keys.

With nothing to gather, queries stay and keys stream past under an online softmax, which needs no
slots. A thread block holds 128 tokens of one head.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Uint32, cute

from jax_msa.kernels.abi import DENSE_TOKENS as TOKENS
from jax_msa.kernels.abi import DENSE_WINDOW as WINDOW
from jax_msa.kernels.abi import ROWS
from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device import fragments, ptx, softmax
from jax_msa.kernels.device.flow import Registers, Variable, run_time_range, when
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.device.pipeline import BarrierRing, TensorMap, Turns, specialize

CONSUMERS = TOKENS // ROWS
STAGES = 3


@dataclass(frozen=True)
class DenseForward(DeviceKernel):
    head_size: int

    @property
    def threads(self) -> int:
        return (CONSUMERS + 1) * ptx.WARPGROUP

    def trace(
        self,
        shared: SharedMemory,
        *,
        query: TensorMap,
        key: TensorMap,
        value: TensorMap,
        firsts: Global,
        lasts: Global,
        extents: Global,
        queries: Int32,
        heads: Int32,
        heads_per_key: Int32,
        scale: Float32,
        out: Global,
        lse: Global,
    ) -> None:
        """A query sees the keys from its `firsts` to its `lasts`, which are padded to whole runs.

        A run's `extents` are its first and last key, and the end of what its batch row sees.
        """
        size, matrix = self.head_size, self.matrix
        query_tile = shared.tile(TOKENS, 2 * size)
        key_ring, value_ring = (shared.tile(WINDOW, 2 * size, STAGES) for _ in range(2))
        query_filled = BarrierRing(shared, 1, arrivals=1)[Int32(0)]
        filled = BarrierRing(shared, STAGES, arrivals=1)
        released = BarrierRing(shared, STAGES, arrivals=4 * CONSUMERS)

        # Later queries have more to do, so they go first.
        rest, head = ptx.divide(cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0], heads)
        batch, run = ptx.divide(rest, ptx.divide(queries + (TOKENS - 1), TOKENS)[0])
        first_key, last_key, limit, _ = extents.row(rest, 4).load_vector(Int32, 4)
        count = cutlass.max((last_key - first_key + WINDOW) // WINDOW, 0)

        def windows() -> Iterator[tuple[Int32, Int32, Int32]]:
            """Each window's ordinal, its first new key, and its start, moved back from any NaN."""
            for index in run_time_range(0, count):
                first = first_key + WINDOW * index
                yield index, first, cutlass.min(first, limit - WINDOW)

        def produce() -> None:
            with when(ptx.warp() == 0):
                query_filled.arrive(query_tile.size)
                with when(ptx.lane() == 0):
                    query.copy_tile(query_tile, [batch, run * TOKENS, head * size], query_filled)
                column = ptx.divide(head, heads_per_key)[0] * size
                for index, _, window in windows():
                    released.wait_for_reuse(index)
                    filled[index].arrive(key_ring.size + value_ring.size)
                    with when(ptx.lane() == 0):
                        for source, ring in ((key, key_ring), (value, value_ring)):
                            stage = ring.copy(ptx.divide(index, STAGES)[1])
                            source.copy_tile(stage, [batch, window, column], filled[index])

        def consume(consumer: Int32) -> None:
            places = [consumer * ROWS + fragments.own_row(half) for half in range(2)]
            lows, highs = (
                [(array.row(rest, TOKENS) + place).load(Int32) for place in places]
                for array in (firsts, lasts)
            )
            online, turns = softmax.Online(size, scale), Turns(consumer)
            weights, weighed = Registers(Int32, WINDOW // 4, 0), Variable(0)

            def add_values() -> None:
                values = value_ring.copy(ptx.divide(weighed.value, STAGES)[1])
                matrix.start(list(weights), values, into=online.sums)

            query_filled.wait()
            for index, first, window in windows():
                filled[index].wait()
                with turns.turn():
                    keys = key_ring.copy(ptx.divide(index, STAGES)[1])
                    scores = matrix.start(query_tile.band(consumer, ROWS), keys.T)
                    add_values()  # Those of the window before; at first, with weights of zero.
                matrix.finish(scores, pending=1)
                _mask(
                    scores,
                    [cutlass.max(low, first) - window for low in lows],
                    [high - window for high in highs],
                )
                powers = online.weigh(scores)
                powers = ptx.scheduling_fence(powers)
                matrix.finish(online.sums)
                with when(index > 0):
                    released[weighed.value].arrive()
                online.rescale()
                weights.assign(ptx.pack(self.dtype, powers))
                weighed.value = index
            turns.close()
            with when(count > 0):
                add_values()
                matrix.finish(online.sums)

            for half, (row, log_total) in enumerate(online.results()):
                token = run * TOKENS + places[half]
                target, present = (batch * queries + token) * heads + head, token < queries
                fragments.store_row(out.row(target, size), ptx.pack(self.dtype, row), present)
                (lse + target).store([log_total * math.log(2)], present & ((ptx.lane() & 3) == 0))

        specialize(produce, consume, CONSUMERS, consumer_registers=240)


def _mask(scores: Registers, lows: list[Int32], highs: list[Int32]) -> None:
    """Hides the columns outside each row's bounds."""
    partial = (cutlass.max(*lows) > 0) | (cutlass.min(*highs) < WINDOW - 1)
    with when(ptx.ballot(partial) != 0):
        counts = [
            Uint32(cutlass.max(high - low + 1, 0)) for low, high in zip(lows, highs, strict=True)
        ]
        for index, score in enumerate(scores):
            half = fragments.half_of(index)
            inside = Uint32(fragments.own_column(index) - lows[half]) < counts[half]
            scores[index] = ptx.where(inside, score, -ptx.INFINITY)
