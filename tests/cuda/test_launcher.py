"""The launcher, run by the CPU backend against mock_driver.cc, and its trace-time checks."""

import ctypes
import functools
import json
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from jax_msa.cuda.runtime import elf, ffi
from jax_msa.cuda.runtime.ffi import Pointer, TensorMapSpec

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the launcher is for Linux")

VIEW = TensorMapSpec(0, (3, 128), (2, 128))
VALUES = np.arange(4, dtype=np.float32)


def fake_cubin(sizes=(128, 8, 8, 4, 4), salt=b""):
    """An ELF file that describes one kernel, as CUDA 12.9 would."""
    names = b"\0.nv.info.kernel\0"
    records = struct.pack("<BBHI", 4, 0x37, 4, 129)
    for ordinal, size in enumerate(sizes):
        records += struct.pack("<BBH4xH2xI", 4, 0x17, 12, ordinal, size << 18)
    header = struct.pack("<40sQ10xHHH", b"\x7fELF\x02", 64, 64, 2, 0)
    table = struct.pack("<I20xQQ24x", 0, 192, len(names))
    table += struct.pack("<I20xQQ24x", 1, 192 + len(names), len(records))
    return header + table + names + records + salt


def launch(values, *, cubin=None, viewed=None, view=VIEW, count=4, **changes):
    """The mock's kernel: by default, `7 - 1.5 * values`."""
    arguments = {
        "operands": [jnp.full(384, 7, jnp.uint8) if viewed is None else viewed, values],
        "results": [jax.ShapeDtypeStruct(values.shape, values.dtype)],
        "aliases": {},
        "parameters": [view, Pointer(1), Pointer(2), count, -1.5],
        "grid": (5, 6, 7),
        "threads": 384,
        "shared_bytes": 227 * 1024,
    }
    return ffi.launch("example", cubin or fake_cubin(), **arguments | changes)[0]


class MockDriver:
    def __init__(self, path):
        self.library = ctypes.CDLL(path)
        self.library.MockLog.restype = ctypes.c_char_p
        launcher = ctypes.CDLL(ffi.LAUNCHER)
        stages = {"prepare": launcher.JaxMsaPrepare, "execute": launcher.JaxMsaLaunch}
        for stage, handler in stages.items():
            address = ctypes.cast(handler, ctypes.c_void_p).value
            ctypes.c_void_p.in_dll(self.library, f"mock_{stage}_handler").value = address
        jax.ffi.register_ffi_target(ffi.TARGET, jax.ffi.pycapsule(self.library.MockLaunch))

    def set(self, name, value):
        kind = ctypes.c_int if isinstance(value, int) else ctypes.c_char * 64
        kind.in_dll(self.library, f"mock_{name}").value = value

    def calls(self, name):
        lines = map(json.loads, self.library.MockLog().splitlines())
        return [fields for call, *fields in lines if call == name]


@pytest.fixture(scope="module")
def mock_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    source = Path(__file__).with_name("mock_driver.cc")
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"]
    subprocess.run(["c++", *flags, "-I", jax.ffi.include_dir(), source, "-o", path], check=True)
    return path


def with_mock_driver(scenario):
    """Runs a test in a process of its own, since a process can hold only one driver."""

    def test(mock_library):
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
        command = [sys.executable, __file__, scenario.__name__, mock_library]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    test.scenario = scenario
    return test


def fails_with(message, **arguments):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"jax_msa kernel example: {message}"):
        jax.jit(functools.partial(launch, **arguments))(VALUES).block_until_ready()


@with_mock_driver
def test_arguments_reach_the_kernel(driver):
    np.testing.assert_array_equal(jax.jit(launch)(VALUES), 7 - 1.5 * VALUES)
    assert driver.calls("cuLaunchKernel") == [[1, [5, 6, 7], [384, 1, 1], 227 * 1024]]

    np.testing.assert_array_equal(launch(VALUES, count=2, aliases={1: 0}), [7, 5.5, 2, 3])
    np.testing.assert_array_equal(launch(VALUES, grid=(5, 0, 7), aliases={1: 0}), VALUES)

    view = TensorMapSpec(0, (2, 3, 4, 5, 128), (1, 2, 3, 4, 64))
    for dtype, code in [(jnp.bfloat16, 9), (jnp.float16, 6), (jnp.int16, 1)]:
        launch(VALUES, viewed=jnp.zeros((120, 128), dtype), view=view).block_until_ready()
        assert driver.calls("cuTensorMapEncodeTiled")[-1] == [
            *(code, [128, 5, 4, 3, 2], [256, 1280, 5120, 15360], [64, 4, 3, 2, 1], [1] * 5),
            *(0, 3, 2, 0),  # no interleave, 128-byte swizzle, 128-byte promotion, zero fill
        ]
    launch(VALUES, viewed=jnp.zeros(384, jnp.float8_e4m3fn)).block_until_ready()
    assert driver.calls("cuTensorMapEncodeTiled")[-1][:4] == [0, [128, 3], [128], [128, 2]]
    launch(VALUES, view=TensorMapSpec(0, (3, 128), (2, 128), wide=True)).block_until_ready()
    assert driver.calls("cuTensorMapEncodeTiled")[-1][-4:] == [0, 3, 3, 0]  # 256-byte promotion


@with_mock_driver
def test_each_device_loads_a_cubin_once_even_while_capturing(driver):
    driver.set("capturing", 1)
    spec = PartitionSpec("devices")
    mesh = jax.sharding.Mesh(jax.devices(), ("devices",))

    def step(carry, _):
        carry = launch(carry, shared_bytes=1024)
        return launch(launch(carry), cubin=fake_cubin(salt=b"another")), None

    @jax.jit
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=spec, out_specs=spec)
    def run(values):
        return jax.lax.scan(step, values, length=3)[0]

    values = np.arange(16, dtype=np.float32)
    np.testing.assert_allclose(run(values), 2.8 + (-1.5) ** 9 * (values - 2.8), rtol=1e-5)
    assert sorted(driver.calls("cuLibraryLoadData")) == sorted([[1], [2], [3], [4]] * 2)
    streams = [stream for stream, *_ in driver.calls("cuLaunchKernel")]
    assert sorted(streams) == sorted([1, 2, 3, 4] * 9)
    assert driver.calls("loaded in mid-program") == []

    driver.set("prepares", 0)
    np.testing.assert_array_equal(launch(VALUES, cubin=fake_cubin(salt=b"late")), 7 - 1.5 * VALUES)
    assert driver.calls("loaded in mid-program") != []


@with_mock_driver
def test_errors_name_the_kernel_and_the_call(driver):
    for call in [
        *("cuCtxGetCurrent", "cuThreadExchangeStreamCaptureMode", "cuLibraryLoadData"),
        *("cuLibraryEnumerateKernels", "cuKernelGetFunction", "cuFuncSetAttribute"),
        *("cuTensorMapEncodeTiled", "cuKernelGetParamInfo", "cuLaunchKernel"),
    ]:
        driver.set("failing_call", call.encode())
        fails_with(rf"{call} failed with CUDA_ERROR_INVALID_VALUE \(1\)(?!;)")
    driver.set("failing_call", b"")
    fails_with(
        "parameter 0 takes 128 bytes, and was given 4", cubin=fake_cubin([4]), parameters=[1]
    )
    np.testing.assert_array_equal(launch(VALUES), 7 - 1.5 * VALUES)


@with_mock_driver
def test_an_old_driver_is_named_as_the_cause(driver):
    driver.set("version", 12020)
    fails_with("the NVIDIA driver is too old: it supports CUDA 12.2, and the kernels need 12.4")
    driver.set("version", 12060)
    driver.set("failing_call", b"cuLibraryLoadData")
    fails_with("cuLibraryLoadData .* too old: it supports CUDA 12.6, and the kernels need 12.9")
    driver.set("failing_call", b"")
    np.testing.assert_array_equal(launch(VALUES), 7 - 1.5 * VALUES)


@with_mock_driver
def test_an_exported_program_carries_its_kernel(driver):
    allowed = [jax.export.DisabledSafetyCheck.custom_call(ffi.TARGET)]
    export = jax.export.export(jax.jit(launch), platforms=("cpu", "cuda"), disabled_checks=allowed)
    restored = jax.export.deserialize(export(VALUES).serialize())
    np.testing.assert_array_equal(restored.call(VALUES), 7 - 1.5 * VALUES)
    assert len(driver.calls("cuLaunchKernel")) == 1

    # The call as version 0.1.0 wrote it into exported programs.
    call = jax.ffi.ffi_call("jax_msa_launch", jax.ShapeDtypeStruct((4,), jnp.float32))
    stored = call(
        np.full(384, 7, np.uint8),
        VALUES,
        kernel_name="example",
        cubin=fake_cubin(salt=b"0.1.0"),
        fingerprint=np.int64(1),
        cuda_version=np.int32(12090),
        parameters=np.array([2, 0, 2, 3, 128, 2, 128, 1, 1, 1, 2, 0, 4, 0, -0x40400000], np.int64),
        grid=np.array([5, 6, 7], np.int64),
        threads=np.int32(384),
        shared_bytes=np.int32(1024),
    )
    np.testing.assert_array_equal(stored, 7 - 1.5 * VALUES)
    assert driver.calls("loaded in mid-program") == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parameters": [VIEW, Pointer(1), Pointer(2), 4]}, "takes 5 parameters .* given 4"),
        ({"count": Pointer(0)}, r"given 5 of \[128, 8, 8, 8, 4\]"),
        ({"count": 2**31}, "2147483648 is not"),
        ({"count": Pointer(3)}, "none of the 3 buffers"),
        ({"view": TensorMapSpec(0, (384,), (128,))}, "of one rank"),
        ({"view": TensorMapSpec(0, (4, 128), (1, 128))}, "fits the buffer"),
        ({"view": TensorMapSpec(0, (0, 128), (1, 128))}, "sizes from 1"),
        ({"view": TensorMapSpec(0, (3, 128), (257, 128))}, "box sizes from 1 to 256"),
        ({"view": TensorMapSpec(0, (3, 24), (1, 16))}, "multiple of 16 bytes"),
        ({"view": TensorMapSpec(0, (1, 256), (1, 256))}, "or 128 bytes"),
        ({"view": TensorMapSpec(1, (1, 4), (1, 4))}, "1 or 2 bytes"),
        ({"grid": (1, 65536, 1)}, "the grid is"),
        ({"threads": 1025}, "threads is 1025"),
        ({"shared_bytes": 228 * 1024}, "shared_bytes is"),
        ({"cubin": b"text"}, "not a 64-bit ELF file"),
        ({"aliases": {0: 0, 1: 1}}, "updates 2 operands in place"),
        ({"aliases": {1: 0}, "operands": [np.zeros(384, np.uint8), VALUES, VALUES]}, "same shape"),
    ],
)
def test_a_wrong_launch_fails_at_trace_time(changes, message):
    with pytest.raises(ValueError, match=f"jax_msa kernel example: .*{message}"):
        jax.eval_shape(functools.partial(launch, **changes), VALUES)


def test_a_missing_launcher_says_how_to_build_it(monkeypatch, tmp_path):
    monkeypatch.setattr(ffi, "LAUNCHER", tmp_path / "absent.so")
    monkeypatch.setattr(ffi, "launcher_obstacle", ffi._register())
    monkeypatch.setattr(ffi, "nvidia_gpu", object)
    with pytest.raises(RuntimeError, match=r"absent\.so.*pip install -e \."):
        jax.eval_shape(launch, VALUES)


def test_a_stale_launcher_says_how_to_build_it(monkeypatch):
    monkeypatch.setitem(ffi._BYTES, max(ffi._BYTES) + 1, 4)  # A kind that this build lacks.
    assert re.search(r"older sources.*pip install -e \.", ffi._register())


def test_importing_the_package_registers_the_handler_and_starts_no_backend():
    module = f"sys.modules[{ffi.__name__!r}]"
    program = f"import sys, jax_msa; assert {module}.launcher_obstacle is None"
    environment = os.environ | {"JAX_PLATFORMS": "absent"}  # starting a backend would raise
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_a_signature_lists_parameters_in_order():
    assert elf.signature(fake_cubin([128, 4, 8])) == ((128, 4, 8), 12090)


if __name__ == "__main__":
    globals()[sys.argv[1]].scenario(MockDriver(sys.argv[2]))
