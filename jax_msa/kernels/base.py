"""What every kernel has in common."""

from collections.abc import Callable
from dataclasses import dataclass

from cutlass import Int32

from jax_msa.kernels.matrix import Matrix, MmaSync, Wgmma
from jax_msa.kernels.memory import SharedMemory
from jax_msa.kernels.pipeline import specialize
from jax_msa.kernels.producer import Producer
from jax_msa.kernels.span import WorkList
from jax_msa.kernels.stream import Schedule, Sources, Stream


@dataclass(frozen=True)
class Kernel:
    """A kernel's fields are its compile-time options, and `trace` takes its parameters by name."""

    instruction: str
    dtype: str
    frugal: bool
    """Set where the usual build spills registers."""

    @property
    def matrix(self) -> Matrix:
        if self.instruction == "wgmma":
            return Wgmma(self.dtype)
        return MmaSync(self.dtype, keep_apart=self.frugal)

    @property
    def threads(self) -> int:
        raise NotImplementedError


@dataclass(frozen=True)
class StreamingKernel(Kernel):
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
        )

    def run(self, stream: Stream, work: WorkList, consume: Callable[[Int32], None]) -> None:
        schedule = self.schedule
        specialize(
            lambda: Producer(stream, work).run(), consume, schedule.consumers, schedule.registers
        )
