"""What every kernel has in common."""

from dataclasses import dataclass

from jax_msa.kernels.device.matrix import Matrix, MmaSync, Wgmma


@dataclass(frozen=True)
class DeviceKernel:
    """A kernel's fields are its compile-time options, and `trace` takes its parameters by name."""

    instruction: str
    dtype: str
    shared_budget: int
    """The bytes of shared memory that a thread block may have, from which its tiles follow."""
    low_register: bool
    """Limits ptxas's reordering. Set in a second attempt, if the first spills registers."""

    @property
    def matrix(self) -> Matrix:
        if self.instruction == "wgmma":
            return Wgmma(self.dtype)
        return MmaSync(self.dtype, fenced=self.low_register)

    @property
    def limits_reordering(self) -> bool:
        """Whether ptxas is asked for its lowest use of registers."""
        return self.low_register

    @property
    def recomputes(self) -> bool:
        """Whether to compute indices again after a loop, since keeping them over it would spill."""
        return self.low_register and self.instruction == "mma_sync"

    @property
    def threads(self) -> int:
        raise NotImplementedError

    @property
    def ctas_per_sm(self) -> int:
        """How many thread blocks must find registers on one multiprocessor."""
        return 1
