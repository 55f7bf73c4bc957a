"""Which GPU the kernels are compiled for, and which problems they can serve."""

import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_msa.cuda import tuning

ARCHITECTURES = {
    "9.0": "sm_90a",
    "10.0": "sm_100a",
    "10.3": "sm_103a",
    "12.0": "sm_120a",
    "12.1": "sm_121a",
}
MATRIX_INSTRUCTIONS = {
    "sm_90a": ("wgmma", "mma_sync"),
    "sm_100a": ("mma_sync", "tcgen05"),
    "sm_103a": ("mma_sync", "tcgen05"),
    "sm_120a": ("mma_sync",),
    "sm_121a": ("mma_sync",),
}
"""The default comes first."""
LARGE_SHARED_KIB, SMALL_SHARED_KIB = 227, 99
"""A thread block's shared memory on the datacentre GPUs, and on compute capability 12."""
HEAD_SIZES = {LARGE_SHARED_KIB: (64, 128, 256), SMALL_SHARED_KIB: (64, 128)}
BLOCK_SIZES = (64, 128)
MAX_GROUP = 32
MAX_SELECTED = 64


class Target(NamedTuple):
    """A build of the kernels."""

    architecture: str
    instruction: str
    shared_bytes: int
    """The budget from which each kernel's tiles follow."""
    tcgen05: bool = False
    """Whether selection scores many queries on tcgen05. All else stays on `instruction`."""

    def __str__(self) -> str:
        kib = self.shared_bytes // 1024
        budget = "" if kib == LARGE_SHARED_KIB else f", {kib} KiB"
        selection = " and tcgen05" if self.tcgen05 else ""
        return f"{self.architecture}, {self.instruction}{selection}{budget}"


def nvidia_gpu() -> jax.Device | None:
    """This process's first NVIDIA GPU, if JAX has one."""
    try:
        device: jax.Device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    return device


def architecture() -> str | None:
    """The target of the kernels: this machine's GPU, or `JAX_MSA_ARCH` where there is none."""
    if (device := nvidia_gpu()) is not None:
        return ARCHITECTURES.get(device.compute_capability)
    name = os.environ.get("JAX_MSA_ARCH") or None
    if name is not None and name not in ARCHITECTURES.values():
        raise ValueError(
            f"JAX_MSA_ARCH is {name!r}; use one of {', '.join(ARCHITECTURES.values())}."
        )
    return name


def matrix_instruction(architecture: str) -> str:
    """The target's default, unless `JAX_MSA_MATRIX` asks for another."""
    available = MATRIX_INSTRUCTIONS[architecture]
    name = os.environ.get("JAX_MSA_MATRIX") or available[0]
    if name not in available:
        raise ValueError(f"JAX_MSA_MATRIX is {name!r}; {architecture} has {', '.join(available)}.")
    return name


def shared_kib(architecture: str) -> int:
    """All that the target has, unless `JAX_MSA_SHARED_KIB` asks for a smaller GPU's tiles."""
    available = [SMALL_SHARED_KIB] if architecture.startswith("sm_12") else list(HEAD_SIZES)
    names = [str(size) for size in available]
    name = os.environ.get("JAX_MSA_SHARED_KIB") or names[0]
    if name not in names:
        raise ValueError(
            f"JAX_MSA_SHARED_KIB is {name!r}; {architecture} takes {' or '.join(names)}."
        )
    return int(name)


def target() -> Target:
    """The build for this machine."""
    if (name := architecture()) is None:
        raise ValueError(f"The kernels cannot run: {machine_obstacle()}.")
    instruction, kib = matrix_instruction(name), shared_kib(name)
    if instruction != "tcgen05":
        return Target(name, instruction, 1024 * kib)
    if kib != LARGE_SHARED_KIB:
        raise ValueError(f"JAX_MSA_MATRIX is 'tcgen05', which does not fit in {kib} KiB.")
    return Target(name, "mma_sync", 1024 * kib, tcgen05=True)


def scratch_bytes(most: int) -> int:
    """What a round's partial results may take: `most`, or less on a GPU with little memory.

    The lesser size is a power of two, so that processes with nearly equal limits trace one program.
    """
    device = nvidia_gpu()
    limit = device and (device.memory_stats() or {}).get("bytes_limit")
    if not limit:  # No GPU, or an allocator that sets no limit.
        return most
    return min(most, 1 << (int(limit // tuning.SCRATCH_FRACTION).bit_length() - 1))


def multiprocessors() -> int:
    """How many this machine's GPU has, or an H100's where there is none. It affects speed only."""
    device = nvidia_gpu()
    return 132 if device is None else int(device.core_count)


def machine_obstacle() -> str | None:
    """Why no kernel can run here, or None."""
    if architecture() is not None:
        return None
    if (device := nvidia_gpu()) is None:
        return "JAX has no NVIDIA GPU, and JAX_MSA_ARCH names no target"
    return (
        f"{device.device_kind} has compute capability {device.compute_capability}, "
        f"and the kernels need one of {', '.join(ARCHITECTURES)}"
    )


def problem_obstacle(
    *, dtype: DTypeLike, head_sizes: dict[str, int], block_size: int, group: int, selected: int
) -> str | None:
    """Why this machine's build of the kernels cannot serve a problem, or None.

    `head_sizes` maps argument names to their last axis. `group` is the number of query heads for
    each index head (1 for selection alone), and `selected` the blocks for each (0 for warm-up).
    """
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"the operands are {jnp.dtype(dtype).name}, and the kernels need bfloat16 or float16"
    kib = target().shared_bytes // 1024
    for name, size in head_sizes.items():
        if size not in HEAD_SIZES[LARGE_SHARED_KIB]:
            return f"{name} has head size {size}, and the kernels need 64, 128 or 256"
        if size not in HEAD_SIZES[kib]:
            return f"{name} has head size {size}, which does not fit in {kib} KiB of shared memory"
    if block_size not in BLOCK_SIZES:
        return f"block_size is {block_size}, and the kernels need 64 or 128"
    if group > MAX_GROUP:
        return f"{group} query heads share an index head, and the kernels allow {MAX_GROUP}"
    if selected > MAX_SELECTED:
        return f"{selected} blocks are selected, and the kernels allow {MAX_SELECTED}"
    return None
