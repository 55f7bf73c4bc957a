"""What the commands need to know of this machine."""

import platform
from importlib import metadata

import jax

import jax_msa
from jax_msa.cuda import support
from jax_msa.cuda.runtime import cache


def versions() -> dict[str, str]:
    """The versions that a bug report or a benchmark's result should carry."""
    return {
        "jax_msa": jax_msa.__version__,
        "python": platform.python_version(),
        "jax": jax.__version__,
        "jaxlib": metadata.version("jaxlib"),
        "CuTeDSL": cache.compiler_version() or "not installed",
    }


def gpu_obstacle() -> str | None:
    """Why the kernels cannot run on this machine, whatever `JAX_MSA_ARCH` says, or None."""
    return "JAX has no NVIDIA GPU" if support.nvidia_gpu() is None else support.machine_obstacle()


def kernel_build() -> str:
    """The kernels' target and matrix instruction, as "sm_90a, wgmma". There must be a target."""
    return str(support.target())
