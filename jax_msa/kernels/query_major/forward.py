"""The output of attention, a tile of queries at a time.

A sparse launch attends to the blocks that much of a tile has in common, and folds in the key-major
kernel's partial outputs for the rest. A dense one attends to every visible window. Thread blocks
are persistent, so that a tile's loads overlap the end of the tile before.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, cute

from jax_msa.kernels.abi import TILE_ROWS
from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device import fragments, ptx
from jax_msa.kernels.device.flow import run_time_range, when
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.device.pipeline import TensorMap, specialize
from jax_msa.kernels.query_major.consumer import Consumer
from jax_msa.kernels.query_major.producer import Producer, Selection, TileOperands
from jax_msa.kernels.query_major.stages import CONSUMERS, Pipelines

CONSUMER_REGISTERS = 232


@dataclass(frozen=True)
class TileKernel(DeviceKernel):
    """A kernel made of a `Producer` and two `Consumer`s."""

    head_size: int
    window: int
    """The keys of a step: the block size, in a sparse launch."""
    group: int
    """A token's query heads in a tile."""

    @property
    def threads(self) -> int:
        return (CONSUMERS + 1) * ptx.WARPGROUP

    @property
    def sizes(self) -> dict[str, int]:
        return {"head_size": self.head_size, "window": self.window, "group": self.group}


@dataclass(frozen=True)
class QueryMajor(TileKernel):
    def trace(
        self,
        shared: SharedMemory,
        *,
        query: TensorMap,
        key: TensorMap,
        value: TensorMap,
        start: Global,
        last: Global,
        tiles: Global,
        round: Global,
        round_tiles: Int32,
        queries: Int32,
        heads: Int32,
        heads_per_key: Int32,
        parts: Int32,
        scale: Float32,
        out: Global,
        lse: Global,
        **selection: Any,
    ) -> None:
        """Serves one round's `round_tiles` records of `tiles`, each for `parts` groups of heads.

        A token sees the keys from its `start` to its `last`, and has `heads` groups, of which
        `heads_per_key` share a key head. `lse` is `[round_tiles, parts, TILE_ROWS]`. A sparse
        launch adds the fields of `Selection`.
        """
        pipelines = Pipelines.fit(shared, self.head_size, self.shared_budget)
        operands = TileOperands(
            query, key, value, start, last, queries, heads, heads_per_key, parts
        )
        sparse = Selection(**selection) if selection else None
        items = round_tiles * parts
        specialize(
            lambda: self._produce(
                pipelines, operands, sparse, tiles, round.load(Int32) * round_tiles, items
            ),
            lambda number: self._consume(
                pipelines, number, scale, out, lse, heads, items, sparse=sparse is not None
            ),
            CONSUMERS,
            CONSUMER_REGISTERS,
        )

    def _produce(
        self,
        pipelines: Pipelines,
        operands: TileOperands,
        selection: Selection | None,
        tiles: Global,
        first_tile: Int32,
        items: Int32,
    ) -> None:
        with when(ptx.warp() == 0):
            producer = Producer(pipelines, operands, **self.sizes)
            for item in own_items(items):
                tile, part = ptx.divide(item, operands.parts)
                producer.load_tile(tiles, first_tile + tile, part, selection)

    def _consume(
        self,
        pipelines: Pipelines,
        number: Int32,
        scale: Float32,
        out: Global,
        lse: Global,
        heads: Int32,
        items: Int32,
        *,
        sparse: bool,
    ) -> None:
        consumer = Consumer(self, pipelines, number, scale, **self.sizes)
        for item in own_items(items):
            tile_lse = lse.row(item, TILE_ROWS)
            for row in consumer.attend_tile(heads * self.group, has_partials=sparse):
                target = out.row(row.place, self.head_size)
                fragments.store_row(target, ptx.pack(self.dtype, row.values), row.exists)
                (tile_lse + row.number).store([row.lse * math.log(2)], (ptx.lane() & 3) == 0)
        consumer.close()


def own_items(items: Int32) -> Iterator[Int32]:
    """The thread block's pairs of tile and part. Later queries have more to do, and go first."""
    for index in run_time_range(cute.arch.block_idx()[0], items, cute.arch.grid_dim()[0]):
        yield items - 1 - index
