"""H100s that are not there, which XLA can compile for. Needs jax[cuda13], but no GPU."""

import os
from typing import Any

import jax
from jax.experimental import topologies

# What XLA must know of a GPU that is not there.
H100 = """
    platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
    runtime_version { major: 13 }  dnn_version_info { major: 9 }
    gpu_device_info {
      cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128
      clock_rate_ghz: 1.98  device_memory_size: 85000000000  memory_bandwidth: 3350000000000
      l2_cache_size: 52428800  shared_memory_per_core: 233472  shared_memory_per_block: 49152
      shared_memory_per_block_optin: 232448  registers_per_core_limit: 65536
      registers_per_block_limit: 65536  threads_per_warp: 32  threads_per_block_limit: 1024
      threads_per_core_limit: 2048  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535
      block_dim_limit_z: 65535
    }
"""


def h100s(nodes: int, gpus: int) -> list[Any]:
    """The devices, node by node. Call it before JAX starts; the kernels are then built for them."""
    os.environ["JAX_MSA_ARCH"] = "sm_90a"
    jax.config.update("jax_platforms", "cpu")  # Leaves this machine's own GPU out of it.
    jax.devices()  # Loads the CUDA plugin.
    layout = f"{nodes}x1x{gpus}"
    return topologies.get_topology_desc("", "cuda", target_config=H100, topology=layout).devices
