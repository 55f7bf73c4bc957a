"""Devices, markers and options for all tests.

    pytest                              what this machine can run, but the slow and long tests
    pytest --slow                       those and the slow tests, as .ci/run does
    pytest -m gpu -n 12                 the kernels
    pytest -m long --long               long sequences, random cases and the soak, in one process
    pytest -m gpu --compile-kernels     with no GPU, cache the cubins that these tests will need

A test that takes an `implementation` argument runs once with "xla" and once with "cuda". Where it
is marked `kernel_variant`, it reaches no new jnp code, and "xla" runs only with --long.
"""

import atexit
import gc
import importlib.util
import os
import shutil
import tempfile

# On a CPU these small programs take far longer to compile than to run. Without LLVM's optimiser and
# XLA's MLIR emitters they compile five times as fast. Set XLA_FLAGS to "" for XLA's defaults.
if os.environ.get("JAX_PLATFORMS") == "cpu" or not importlib.util.find_spec("jax_plugins"):
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
        "--xla_cpu_parallel_codegen_split_count=1 "
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true",
    )
    # The workers, and the processes that tests start, inherit a cache that lasts for this run.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="jax_msa_tests")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# Before NumPy loads: its thread pools would fight over the cores when tests run in parallel.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# On a shared GPU, autotuning the jnp implementation's products takes minutes.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")

import jax
import pytest

from tests.support.configurations import Configuration

jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(100_000)  # Tracing makes many objects, and few of them are garbage.
pytest_plugins = ["tests.cuda.late_loads"]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="include the tests marked `slow`")
    parser.addoption("--long", action="store_true", help="include the tests marked `long`")
    parser.addoption(
        "--compile-kernels",
        action="store_true",
        help="with no GPU, run each `gpu` test up to its first launch, to fill the kernel cache",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs kernels, and skips where no GPU can run them")
    config.addinivalue_line("markers", "slow: takes much CPU time, and runs only with --slow")
    config.addinivalue_line("markers", "long: too long for CI, and runs only with --long")
    config.addinivalue_line("markers", "kernel_variant: its jnp case runs only with --long")
    if config.getoption("--compile-kernels"):
        os.environ.setdefault("JAX_MSA_ARCH", "sm_90a")

    # Workers share the GPU, but the longest sequences need nearly all of it in one piece.
    alone = config.getoption("--long") and not config.getoption("numprocesses", None)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", str(alone).lower())
    if alone and "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.98")


@pytest.fixture(params=["xla", pytest.param("cuda", marks=pytest.mark.gpu)])
def implementation(request):
    return request.param


def pytest_make_parametrize_id(val):
    return val.name if isinstance(val, Configuration) else None


def is_wanted(item):
    """A GPU has time for its `slow` tests, and --long includes --slow."""
    if item.config.getoption("--long"):
        return True
    marks = {mark.name for mark in item.iter_markers()}
    if "long" in marks:
        return False
    if "gpu" in marks:
        return True
    return "kernel_variant" not in marks and (
        "slow" not in marks or item.config.getoption("--slow")
    )


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_runtest_setup(item):
    from jax_msa.cuda import support

    if item.get_closest_marker("gpu") and not item.config.getoption("--compile-kernels"):
        if support.nvidia_gpu() is None:
            pytest.skip("JAX has no NVIDIA GPU")
        if obstacle := support.machine_obstacle():
            pytest.skip(obstacle)
    if item.get_closest_marker("gpu") and hasattr(item, "callspec"):
        configuration = item.callspec.params.get("configuration")
        sizes = support.HEAD_SIZES[support.target().shared_bytes // 1024]
        if isinstance(configuration, Configuration) and configuration.head_size > max(sizes):
            pytest.skip("its heads do not fit in this build's shared memory")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Tracing a program compiles its kernels; only then does XLA find that it has no GPU."""
    from jax_msa.cuda.runtime import ffi

    try:
        return (yield)
    except jax.errors.JaxRuntimeError as error:
        if item.config.getoption("--compile-kernels") and ffi.TARGET in str(error):
            pytest.skip("its kernels are compiled")
        raise
