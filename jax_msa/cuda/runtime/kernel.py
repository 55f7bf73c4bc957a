"""Calls a kernel with named arguments, from which both its compilation and its launch follow."""

import functools
import struct
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_msa.cuda import support
from jax_msa.cuda.runtime import cache, elf, ffi, sources
from jax_msa.kernels.abi import PANEL_BYTES

_PTX_TYPES = {"bfloat16": "bf16", "float16": "f16", "float8_e4m3fn": "e4m3", "int8": "s8"}
_GEOMETRY = struct.Struct("<II")  # Threads and bytes of shared memory, cached after the cubin.


@dataclass(frozen=True)
class Tiled:
    """An input that TMA reads as an array of `shape`, a box at a time."""

    array: jax.Array
    shape: tuple[int, ...]
    box: tuple[int, ...]
    """The box's sizes on the axes before the last, along which it is one panel wide."""
    streamed_run: int = 0
    """For an array that streams from memory, the adjacent elements that are read together.

    It is 0 for one that the kernel mostly finds in the L2 cache.
    """

    @property
    def wide(self) -> bool:
        """Whether to use an L2 promotion of 256 bytes: only if the kernel reads them all."""
        return self.streamed_run * self.array.dtype.itemsize >= 2 * PANEL_BYTES


@dataclass(frozen=True)
class Fresh:
    """A result that starts uninitialised."""

    shape: tuple[int, ...]
    dtype: DTypeLike


@dataclass(frozen=True)
class InPlace:
    """An input that the kernel updates, and so a result. A launch may have only one."""

    array: jax.Array


Argument = jax.Array | Tiled | Fresh | InPlace | int | float


@dataclass(frozen=True)
class Kernel:
    """One of `jax_msa.kernels`, with its compile-time options."""

    name: str
    dtype: DTypeLike
    options: Mapping[str, int | str]
    """They may name an `instruction` other than the target's."""

    def __call__(self, grid: tuple[int, int, int], **arguments: Argument) -> dict[str, jax.Array]:
        """Launches the kernel, and returns its `Fresh` and `InPlace` arguments by name."""
        operands: list[jax.Array] = []
        results: dict[str, jax.ShapeDtypeStruct] = {}
        aliases: dict[int, int] = {}
        parameters: list[ffi.Parameter] = []
        signature = []
        operand_count = sum(not isinstance(a, Fresh | int | float) for a in arguments.values())
        for label, argument in arguments.items():
            if isinstance(argument, int | float):
                parameters.append(argument)
                signature.append((label, "int" if isinstance(argument, int) else "float", 0))
            elif isinstance(argument, Tiled):
                itemsize = argument.array.dtype.itemsize
                box = (*argument.box, PANEL_BYTES // itemsize)
                view = ffi.TensorMapSpec(len(operands), argument.shape, box, argument.wide)
                parameters.append(view)
                signature.append((label, "tensor_map", itemsize))
                operands.append(argument.array)
            else:
                array = argument.array if isinstance(argument, InPlace) else argument
                signature.append((label, "pointer", jnp.dtype(array.dtype).itemsize))
                if isinstance(argument, InPlace):
                    aliases[len(operands)] = len(results)
                if isinstance(argument, Fresh | InPlace):
                    parameters.append(ffi.Pointer(operand_count + len(results)))
                    results[label] = jax.ShapeDtypeStruct(array.shape, array.dtype)
                else:
                    parameters.append(ffi.Pointer(len(operands)))
                if not isinstance(array, Fresh):
                    operands.append(array)

        cubin, threads, shared_bytes = self._compiled(signature)
        arrays = ffi.launch(
            f"msa_{self.name}",
            cubin,
            operands=operands,
            results=list(results.values()),
            aliases=aliases,
            parameters=parameters,
            grid=grid,
            threads=threads,
            shared_bytes=shared_bytes,
        )
        return dict(zip(results, arrays, strict=True))

    def _compiled(self, signature: list[tuple[str, str, int]]) -> tuple[bytes, int, int]:
        architecture, instruction, shared_budget, _ = support.target()
        options = {
            "instruction": instruction,
            "dtype": _PTX_TYPES[jnp.dtype(self.dtype).name],
            "shared_budget": shared_budget,
            **self.options,
        }

        def build() -> bytes:
            compile_kernel = sources.compiler()
            attempt = functools.partial(compile_kernel, self.name, options, signature, architecture)
            cubin, *geometry = attempt()
            if elf.resources(cubin).spilled_bytes:
                cubin, *geometry = attempt(low_register=True)
            return bytes(cubin) + _GEOMETRY.pack(*geometry)

        identity = repr((self.name, options, signature, architecture, sources.digest()))
        entry = cache.cubin(self.name, identity, build)
        threads, shared_bytes = _GEOMETRY.unpack(entry[-_GEOMETRY.size :])
        return entry[: -_GEOMETRY.size], threads, shared_bytes
