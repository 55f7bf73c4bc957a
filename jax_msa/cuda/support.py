"""Which GPU the kernels are compiled for, and which problems they can serve."""

import os

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

ARCHITECTURES = {"9.0": "sm_90a", "10.0": "sm_100a", "10.3": "sm_103a"}
HEAD_SIZES = (64, 128)
BLOCK_SIZES = (64, 128)
MAX_GROUP = 32
MAX_SELECTED = 64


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
    """The fastest that the target has, unless `JAX_MSA_MATRIX` asks for another."""
    available = ("wgmma", "mma_sync") if architecture == "sm_90a" else ("mma_sync",)
    name = os.environ.get("JAX_MSA_MATRIX") or available[0]
    if name not in available:
        raise ValueError(f"JAX_MSA_MATRIX is {name!r}; {architecture} has {', '.join(available)}.")
    return name


def target() -> tuple[str, str]:
    """The architecture and the matrix instruction to compile for."""
    if (name := architecture()) is None:
        raise ValueError(f"The kernels cannot run: {machine_obstacle()}.")
    return name, matrix_instruction(name)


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
    """Why the kernels cannot serve a problem, or None.

    `head_sizes` maps argument names to their last axis. `group` is the number of query heads for
    each index head (1 for selection alone), and `selected` the blocks for each (0 for warm-up).
    """
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"the operands are {jnp.dtype(dtype).name}, and the kernels need bfloat16 or float16"
    for name, size in head_sizes.items():
        if size not in HEAD_SIZES:
            return f"{name} has head size {size}, and the kernels need 64 or 128"
    if block_size not in BLOCK_SIZES:
        return f"block_size is {block_size}, and the kernels need 64 or 128"
    if group > MAX_GROUP:
        return f"{group} query heads share an index head, and the kernels allow {MAX_GROUP}"
    if selected > MAX_SELECTED:
        return f"{selected} blocks are selected, and the kernels allow {MAX_SELECTED}"
    return None
