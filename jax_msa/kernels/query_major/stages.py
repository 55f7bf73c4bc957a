"""The pipeline of shared-memory stages through which everything reaches the consumers.

For each tile the producer fills these stages, in order:

| stage | its buffer | its metadata |
|---|---|---|
| one | the tile's queries | a `TileHeader` |
| one for each slot | that slot's partial outputs, unswizzled | each row's LSE, or -inf |
| two for each window | its keys, and then its values | with the keys, each row's `KeyBounds` |

Queries of 256 channels do not fit in registers. They stay in a pipeline of their own, of one stage.
"""

from typing import NamedTuple

from cutlass import Int32

from jax_msa.kernels.abi import TILE_ROWS
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.flow import Variable
from jax_msa.kernels.device.memory import SharedMemory, SmemTile
from jax_msa.kernels.device.pipeline import Barrier, StageBarriers

CONSUMERS = 2
MOST_STAGES = 12
_METADATA_BYTES = 4 * TILE_ROWS
_BARRIER_BYTES = 16
_MOST_REGISTER_CHANNELS = 128


class TileHeader(NamedTuple):
    """What the consumers need to know of a tile."""

    slots: Int32
    windows: Int32
    tokens: Int32
    first_row: Int32
    """Of the output."""


class KeyBounds(NamedTuple):
    """The keys of a window that a row sees."""

    first: Int32
    length: Int32

    def pack(self) -> Int32:
        return (self.first << 16) + self.length

    @classmethod
    def unpack(cls, word: Int32) -> "KeyBounds":
        return cls(word >> 16, word & 0xFFFF)


class Stage(NamedTuple):
    buffer: SmemTile
    metadata: Int32
    """The address of a word for each row."""
    filled: Barrier
    released: Barrier


class Pipeline:
    def __init__(self, shared: SharedMemory, head_size: int, stages: int):
        self.stages = stages
        self._buffers = shared.tile(TILE_ROWS, 2 * head_size, self.stages)
        self._metadata = shared.allocate(_METADATA_BYTES * self.stages)
        self._filled = StageBarriers(shared, self.stages, arrivals=ptx.WARP)
        self._released = StageBarriers(shared, self.stages, arrivals=CONSUMERS * ptx.WARPGROUP)

    def __getitem__(self, use: Int32) -> Stage:
        _, index = ptx.divide(use, self.stages)
        metadata = self._metadata + index * _METADATA_BYTES
        return Stage(self._buffers.copy(index), metadata, self._filled[use], self._released[use])

    def acquire(self, uses: Variable) -> Stage:
        """For the producer: the next stage, once the consumers have released it."""
        use = uses.value
        uses.value += 1
        self._released.wait_for_reuse(use)
        return self[use]

    def receive(self, uses: Variable) -> Stage:
        """For a consumer: the next stage, once it is filled."""
        stage = self[uses.value]
        uses.value += 1
        stage.filled.wait()
        return stage


class Pipelines(NamedTuple):
    """All of the kernel's shared memory."""

    main: Pipeline
    resident_queries: Pipeline | None

    @classmethod
    def fit(cls, shared: SharedMemory, head_size: int, budget: int) -> "Pipelines":
        """With as many stages as fit in `budget` bytes."""
        stage_bytes = TILE_ROWS * 2 * head_size + _METADATA_BYTES + _BARRIER_BYTES
        stages = min(MOST_STAGES, budget // stage_bytes)
        if head_size <= _MOST_REGISTER_CHANNELS:
            return cls(Pipeline(shared, head_size, stages), None)
        return cls(Pipeline(shared, head_size, stages - 1), Pipeline(shared, head_size, 1))

    @property
    def overlap_windows(self) -> bool:
        """Whether a consumer can hold two windows at once, and still leave stages to load into."""
        return self.main.stages >= 4
