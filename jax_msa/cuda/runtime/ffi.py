"""Launches a cubin from a JAX program, through the handler in `csrc_bindings`.

The cubin travels in the custom call's attributes, so a lowered or exported program needs nothing
but the handler, which importing this module registers.
"""

import ctypes
import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from jax_msa.cuda.runtime import elf
from jax_msa.cuda.support import nvidia_gpu
from jax_msa.manual_axes import result_like, varying_like

TARGET = "jax_msa_launch"
LAUNCHER = Path(__file__).parents[1] / "launcher.abi3.so"

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_THREADS = 1024
_MAX_SHARED_BYTES = 227 * 1024
_SCALAR, _POINTER, _TENSOR_MAP, _WIDE_TENSOR_MAP = range(4)  # `Kind` in launch.cc
_BYTES = {_SCALAR: 4, _POINTER: 8, _TENSOR_MAP: 128, _WIDE_TENSOR_MAP: 128}


@dataclass(frozen=True)
class Pointer:
    """The address of `(*operands, *results)[buffer]`."""

    buffer: int


@dataclass(frozen=True)
class TensorMapSpec:
    """A TMA descriptor that views a buffer as a dense row-major array of `shape`.

    `shape` and `box` are outermost first, of rank 2 to 5. Elements have the buffer's dtype, of 1
    or 2 bytes. Boxes are swizzled by 128 bytes, and read zeros out of bounds.
    """

    buffer: int
    shape: tuple[int, ...]
    box: tuple[int, ...]
    wide: bool = False
    """Sets the L2 promotion, which is what a miss fetches, to 256 bytes in place of 128."""


Parameter = Pointer | TensorMapSpec | int | float  # scalars are passed as int32 and float32
_Buffer = jax.Array | jax.ShapeDtypeStruct


def launch(
    name: str,
    cubin: bytes,
    *,
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: dict[int, int],
    parameters: Sequence[Parameter],
    grid: tuple[int, int, int],
    threads: int,
    shared_bytes: int,
) -> list[jax.Array]:
    """Runs the cubin's only kernel, and returns the arrays that `results` describes.

    Results start uninitialised, but for the one, at most, that `aliases` (operand index to result
    index) lays over an operand. `shared_bytes` is dynamic shared memory. An empty grid runs
    nothing. Under `shard_map`, results vary wherever any operand does. All that can be checked
    without a GPU is checked here, at trace time.
    """
    if launcher_obstacle is not None and nvidia_gpu() is not None:
        raise RuntimeError(f"jax_msa kernel {name}: {launcher_obstacle}.")
    try:
        fingerprint, signature = _inspect(cubin)
        encoded = [_encode(parameter, (*operands, *results)) for parameter in parameters]
        _check_sizes([_BYTES[kind] for kind, *_ in encoded], signature)
        _check_geometry(grid, threads, shared_bytes)
        _check_aliases(operands, aliases)
    except ValueError as error:
        raise ValueError(f"jax_msa kernel {name}: {error}.") from None
    types = [result_like(result.shape, result.dtype, operands) for result in results]
    call = jax.ffi.ffi_call(TARGET, types, input_output_aliases=aliases)
    return list(
        call(
            *varying_like(operands, operands),
            kernel_name=name,
            cubin=cubin,
            fingerprint=np.int64(fingerprint),
            cuda_version=np.int32(signature.cuda_version),
            parameters=np.array([word for words in encoded for word in words], np.int64),
            grid=np.array(grid, np.int64),
            threads=np.int32(threads),
            shared_bytes=np.int32(shared_bytes),
        )
    )


@functools.cache
def _inspect(cubin: bytes) -> tuple[int, elf.Signature]:
    """The key by which the handler finds the loaded module, and the kernel's signature."""
    return int.from_bytes(hashlib.sha256(cubin).digest()[:8], signed=True), elf.signature(cubin)


def _encode(parameter: Parameter, buffers: Sequence[_Buffer]) -> tuple[int, ...]:
    if isinstance(parameter, Pointer | TensorMapSpec) and not 0 <= parameter.buffer < len(buffers):
        raise ValueError(f"{parameter} names none of the {len(buffers)} buffers")
    match parameter:
        case Pointer(buffer):
            return _POINTER, buffer
        case TensorMapSpec(buffer, shape, box, wide):
            _check_tensor_map(parameter, buffers[buffer])
            return _WIDE_TENSOR_MAP if wide else _TENSOR_MAP, buffer, len(shape), *shape, *box
        case int() | np.integer() if -(2**31) <= parameter < 2**31:
            return _SCALAR, int(parameter)
        case float() | np.floating():
            return _SCALAR, int(np.float32(parameter).view(np.int32))
    raise ValueError(f"{parameter!r} is not a Pointer, a TensorMapSpec, an int32 or a float")


def _check_tensor_map(view: TensorMapSpec, buffer: _Buffer) -> None:
    """The driver's rules, which it would report only as an invalid value."""
    shape, box, element_bytes = view.shape, view.box, buffer.dtype.itemsize
    if not 2 <= len(shape) == len(box) <= 5:
        raise ValueError(f"{view} needs a shape and a box of one rank, from 2 to 5")
    rules = {
        "elements of 1 or 2 bytes": element_bytes in (1, 2),
        "a shape that fits the buffer": math.prod(shape) <= math.prod(buffer.shape),
        "sizes from 1 to 2^32": all(1 <= size <= 2**32 for size in shape),
        "box sizes from 1 to 256": all(1 <= size <= 256 for size in box),
        "rows of a multiple of 16 bytes": shape[-1] * element_bytes % 16 == 0,
        "box rows of 16, 32, ... or 128 bytes": box[-1] * element_bytes in range(16, 129, 16),
    }
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(f"{view} of {buffer.dtype}{list(buffer.shape)} needs {rule}")


def _check_sizes(given: list[int], signature: elf.Signature) -> None:
    if given != (wanted := list(signature.parameter_bytes)):
        raise ValueError(
            f"it takes {len(wanted)} parameters of {wanted} bytes, "
            f"and was given {len(given)} of {given} (CuTeDSL drops parameters that go unused)"
        )


def _check_geometry(grid: tuple[int, int, int], threads: int, shared_bytes: int) -> None:
    if not all(0 <= size <= limit for size, limit in zip(grid, _MAX_GRID, strict=True)):
        raise ValueError(f"the grid is {grid}, and may be at most {_MAX_GRID}")
    if not 1 <= threads <= _MAX_THREADS:
        raise ValueError(f"threads is {threads}, and may be from 1 to {_MAX_THREADS}")
    if not 0 <= shared_bytes <= _MAX_SHARED_BYTES:
        raise ValueError(f"shared_bytes is {shared_bytes}, and may be at most {_MAX_SHARED_BYTES}")


def _check_aliases(operands: Sequence[jax.Array], aliases: dict[int, int]) -> None:
    """Leaves XLA no way to put a result in memory that the kernel also knows by another name.

    XLA merges equal values, such as two arrays of zeros, and its dynamic-slice fusion then gives
    every use of the merged value one buffer, whatever the aliases say. Values of different types
    are never equal, and a lone aliased result has no other to share memory with.
    """
    if len(aliases) > 1:
        raise ValueError(
            f"it updates {len(aliases)} operands in place, which XLA may give one buffer; "
            "join them in one array"
        )
    types = [(operand.shape, operand.dtype) for operand in operands]
    for index in aliases:
        if types.count(types[index]) > 1:
            raise ValueError(
                f"it updates operand {index} in place, and reads another of the same shape and "
                "dtype, which XLA may give the same buffer"
            )


def _register() -> str | None:
    """Offers the handler to XLA, without starting a backend. Returns why it cannot, or None."""
    try:
        library = ctypes.CDLL(str(LAUNCHER))
        stages = {"prepare": library.JaxMsaPrepare, "execute": library.JaxMsaLaunch}
        if library.JaxMsaLastKind() < max(_BYTES):
            raise OSError(f"{LAUNCHER} was built from older sources")
    except (OSError, AttributeError) as error:
        return f"the launcher cannot be loaded ({error}); in a checkout, run `pip install -e .`"
    handlers = {stage: jax.ffi.pycapsule(handler) for stage, handler in stages.items()}
    jax.ffi.register_ffi_target(TARGET, handlers, platform="CUDA")
    return None


launcher_obstacle = _register()
