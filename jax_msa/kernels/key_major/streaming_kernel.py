"""What the kernels that walk a work list have in common."""

from collections.abc import Callable
from dataclasses import dataclass

from cutlass import Int32

from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device.memory import SharedMemory
from jax_msa.kernels.device.pipeline import specialize
from jax_msa.kernels.key_major.producer import Producer
from jax_msa.kernels.key_major.span import DeviceWorkList
from jax_msa.kernels.key_major.stream import Schedule, Sources, Stream


@dataclass(frozen=True)
class StreamingKernel(DeviceKernel):
    """A kernel that walks a work list. An edge brings `group` rows of `head_size` channels."""

    head_size: int
    block_size: int
    group: int

    @property
    def schedule(self) -> Schedule:
        raise NotImplementedError

    @property
    def threads(self) -> int:
        return self.schedule.threads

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
        schedule = self.schedule
        specialize(
            lambda: Producer(stream, work).run(), consume, schedule.consumers, schedule.registers
        )
