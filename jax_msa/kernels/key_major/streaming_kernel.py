"""What the kernels that walk a work list have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from cutlass import Int32

from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.memory import SharedMemory
from jax_msa.kernels.device.pipeline import specialize
from jax_msa.kernels.key_major.producer import Producer
from jax_msa.kernels.key_major.span import DeviceWorkList
from jax_msa.kernels.key_major.stream import Sources, Stream
from jax_msa.kernels.key_major.tiles import Needs, Schedule, Tiling


@dataclass(frozen=True)
class StreamingKernel(DeviceKernel):
    """An edge brings `group` rows of `head_size` channels to a window of `block_size` keys."""

    needs: ClassVar[Needs]
    head_size: int
    block_size: int
    group: int

    @property
    def schedule(self) -> Schedule:
        tiling = Tiling(self.needs, self.head_size, self.block_size, self.group)
        if (schedule := tiling.schedule(self.shared_budget)) is None:
            raise ValueError(f"No tiles fit {self}.")
        return schedule

    @property
    def threads(self) -> int:
        return (self.schedule.consumers + 1) * ptx.WARPGROUP

    def stream(self, shared: SharedMemory, sources: Sources) -> Stream:
        return Stream(
            shared,
            sources,
            self.schedule,
            head_size=self.head_size,
            block_size=self.block_size,
            group=self.group,
            ldmatrix_operands=self.instruction != "wgmma",
        )

    def run(self, stream: Stream, work: DeviceWorkList, consume: Callable[[Int32], None]) -> None:
        """Warpgroup 0 feeds the stream. Each of the others runs `consume` on its number."""
        schedule = self.schedule
        specialize(
            lambda: Producer(stream, work).run(), consume, schedule.consumers, schedule.registers
        )
