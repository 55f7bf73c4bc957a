"""Query-major attention over a visit's shared windows, added to the rows' totals.

It is `query_major` with no partials, run only on the tiles that have a window in this visit.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, cute

from jax_msa.kernels import abi
from jax_msa.kernels.accumulation.buckets import BucketList, softmax_weights
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.flow import run_time_range, when
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.device.pipeline import specialize
from jax_msa.kernels.query_major.consumer import Consumer
from jax_msa.kernels.query_major.forward import CONSUMER_REGISTERS, TileKernel, own_items
from jax_msa.kernels.query_major.producer import Producer, TileOperands
from jax_msa.kernels.query_major.stages import CONSUMERS, Pipelines

PLACE_WORDS = len(abi.SharedWindowPlace._fields)
NO_KEY_LIMIT = 2**31 - 1
"""A ring's keys hold no unwritten tail, so no window is moved back."""


@dataclass(frozen=True)
class SharedWindows(TileKernel):
    def trace(
        self,
        shared: SharedMemory,
        *,
        items: Global,
        starts: Global,
        bounds: Global,
        list_size: Int32,
        scale: Float32,
        totals: Global,
        **fields: Any,
    ) -> None:
        """Takes the fields of `abi.Buckets` and of `TileOperands`.

        The grid's second axis counts index heads, and its third batch rows. Each pair has a list.
        """
        pipelines, operands = (
            Pipelines.fit(shared, self.head_size, self.shared_budget),
            TileOperands(**fields),
        )

        def windows() -> BucketList:
            _, index_head, batch = cute.arch.block_idx()
            number = batch * cute.arch.grid_dim()[1] + index_head
            return BucketList(abi.Buckets(items, starts, bounds), number, list_size, self._words)

        specialize(
            lambda: self._produce(pipelines, operands, windows()),
            lambda number: self._consume(
                pipelines, operands, windows().count, number, scale, totals
            ),
            CONSUMERS,
            CONSUMER_REGISTERS,
        )

    @property
    def _words(self) -> int:
        return PLACE_WORDS + abi.shared_window_words(self.group)

    def _produce(self, pipelines: Pipelines, operands: TileOperands, windows: BucketList) -> None:
        _, index_head, batch = cute.arch.block_idx()
        with when(ptx.warp() == 0):
            producer = Producer(pipelines, operands, **self.sizes)
            for item in own_items(windows.count * operands.parts):
                bucket, part = ptx.divide(item, operands.parts)
                begin, end = windows.item_range(bucket)
                place = _place(windows.items.row(begin, self._words))
                tile = abi.TileRecord(
                    batch=batch,
                    token=place.token,
                    tokens=place.tokens,
                    index_head=index_head,
                    key_limit=Int32(NO_KEY_LIMIT),
                    origin=Int32(0),
                    windows=end - begin,
                    slots=Int32(0),
                )
                head, rows = producer.begin_tile(tile, part)
                column = producer.key_column(head)
                for index in run_time_range(begin, end):
                    window = windows.items.row(index, self._words)
                    key = _place(window).key
                    first, wanted = producer.read_shared_window(window + PLACE_WORDS, rows)
                    producer.load_window(tile, column, first, rows, wanted, shift=key - first)

    def _consume(
        self,
        pipelines: Pipelines,
        operands: TileOperands,
        tiles: Int32,
        number: Int32,
        scale: Float32,
        totals: Global,
    ) -> None:
        consumer = Consumer(self, pipelines, number, scale, **self.sizes)
        for _ in own_items(tiles * operands.parts):
            for row in consumer.attend_tile(operands.heads * self.group, has_partials=False):
                total = totals.row(row.place, self.head_size + abi.LSE_CHANNELS)
                has_keys = row.exists & (row.lse != -ptx.INFINITY)
                lse_place, own_total = total + self.head_size, total + 2 * (ptx.lane() & 3)
                (old_lse,) = lse_place.load_vector(Float32, 1, has_keys, coherent=True)
                pairs = [own_total + channel for channel in range(0, self.head_size, 8)]
                old = [pair.load_vector(Float32, 2, has_keys, coherent=True) for pair in pairs]
                old_weight, weight, lse = softmax_weights(old_lse, row.lse)
                for index, (pair, so_far) in enumerate(zip(pairs, old, strict=True)):
                    both = zip(row.values[2 * index : 2 * index + 2], so_far, strict=True)
                    pair.store([ptx.fma(x, weight, y * old_weight) for x, y in both], has_keys)
                ptx.sync_warp()  # The whole quad has read the old LSE.
                lse_place.store([lse], has_keys & ((ptx.lane() & 3) == 0))
        consumer.close()


def _place(item: Global) -> abi.SharedWindowPlace[Int32]:
    return abi.SharedWindowPlace(*((item + word).load(Int32) for word in range(PLACE_WORDS)))
