"""Turns a kernel and a parameter list into a cubin with a plain ABI."""

import inspect
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cutlass_dsl import CuTeDSL
from cutlass.experimental.cuda import tensor_map

from jax_msa.kernels.abi import WORK_PREFIX, WorkListArguments
from jax_msa.kernels.accumulation.candidates import MergeCandidates
from jax_msa.kernels.accumulation.partials import Accumulate
from jax_msa.kernels.accumulation.shared_windows import SharedWindows
from jax_msa.kernels.accumulation.teachers import SumTeachers
from jax_msa.kernels.accumulation.terms import AccumulateTerms
from jax_msa.kernels.decode.attend import Decode
from jax_msa.kernels.decode.combine import DecodeCombine
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.device.pipeline import TensorMap
from jax_msa.kernels.device.ptx import asm
from jax_msa.kernels.key_major.backward import Backward
from jax_msa.kernels.key_major.combine import Combine
from jax_msa.kernels.key_major.edge_reductions import IndexLse, Rescore
from jax_msa.kernels.key_major.forward import Forward
from jax_msa.kernels.key_major.index_backward import IndexBackward
from jax_msa.kernels.key_major.student import Student
from jax_msa.kernels.key_major.teacher import Teacher
from jax_msa.kernels.query_major.forward import QueryMajor
from jax_msa.kernels.query_major.split import Split
from jax_msa.kernels.selection.merge import MergeLists
from jax_msa.kernels.selection.rank_shortlist import RankShortlist
from jax_msa.kernels.selection.select import Estimate, Select

KERNELS: dict[str, Any] = {
    "select": Select,
    "merge_lists": MergeLists,
    "estimate": Estimate,
    "rescore": Rescore,
    "rank_shortlist": RankShortlist,
    "split": Split,
    "forward": Forward,
    "query_major": QueryMajor,
    "decode": Decode,
    "decode_combine": DecodeCombine,
    "combine": Combine,
    "teacher": Teacher,
    "student": Student,
    "index_lse": IndexLse,
    "backward": Backward,
    "index_backward": IndexBackward,
    "merge_candidates": MergeCandidates,
    "shared_windows": SharedWindows,
    "accumulate": Accumulate,
    "accumulate_terms": AccumulateTerms,
    "sum_teachers": SumTeachers,
}

_TYPES = {
    "tensor_map": cutlass.GridConstant[tensor_map.TensorMap],
    "pointer": Int64,
    "int": Int32,
    "float": Float32,
}


def compile_kernel(
    name: str,
    options: Mapping[str, Any],
    parameters: Sequence[tuple[str, str, int]],
    architecture: str,
    *,
    low_register: bool = False,
) -> tuple[bytes, int, int]:
    """Returns the cubin, its threads and its bytes of shared memory.

    A parameter is a name, a kind and the size of an array's elements. Those whose names start with
    `work.` make up the kernel's work list. A `low_register` build does the same work in the same
    order, with less reordering by ptxas, and so in fewer registers.
    """
    kernel = KERNELS[name](**options, low_register=low_register)
    shared_bytes = 0

    def entry(*values: Any) -> None:
        nonlocal shared_bytes
        named = {
            label: _wrap(value, kind, itemsize)
            for (label, kind, itemsize), value in zip(parameters, values, strict=True)
        }
        labels = [WORK_PREFIX + field for field in WorkListArguments._fields]
        work = [named.pop(label) for label in labels if label in named]
        shared = SharedMemory()
        kernel.trace(shared, *([WorkListArguments(*work)] if work else []), **named)
        shared_bytes = shared.size
        assert shared_bytes <= kernel.shared_budget, f"{kernel} takes {shared_bytes} bytes"

    device = cute.kernel(
        _declare(entry, [_TYPES[kind] for _, kind, _ in parameters]), preprocess=False
    )
    device.set_name_prefix(f"msa_{name}", keep_mangled_name=False, remove_cutlass_symbol=True)

    @cute.jit(preprocess=False)
    def host(address: Int64) -> None:
        """Never runs: CuTeDSL compiles a kernel only as part of a launch."""
        values = [_placeholder(kind, address + 16 * i) for i, (_, kind, _) in enumerate(parameters)]
        grid = [Int32(address >> axis) for axis in range(3)]  # A constant one would be compiled in.
        device(*values).launch(
            grid=grid,
            block=(kernel.threads, 1, 1),
            min_blocks_per_mp=kernel.ctas_per_sm,
            preferred_smem_carveout=100,  # Left out, CuTeDSL would ask a GPU.
        )

    with _scratch_folder() as folder, _without_tvm_ffi():
        flags = ["--gpu-arch", architecture, "--keep-cubin", "--dump-dir", folder]
        if kernel.limits_reordering:
            flags.append("--ptxas-options=--register-usage-level=0")
        cubin = cute.compile(host, Int64(0), options=" ".join(flags)).__cubin__
    return bytes(cubin), kernel.threads, shared_bytes


@contextmanager
def _scratch_folder() -> Iterator[str]:
    """Named by a descriptor: CuTeDSL pastes the path, unescaped, into a pipeline's text."""
    with tempfile.TemporaryDirectory() as folder:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            yield f"/proc/self/fd/{descriptor}"
        finally:
            os.close(descriptor)


@contextmanager
def _without_tvm_ffi() -> Iterator[None]:
    """Undoes `CUTE_DSL_ENABLE_TVM_FFI`, which other libraries set and no compile option lifts."""
    settings = CuTeDSL._get_dsl().envar
    enabled, settings.enable_tvm_ffi = settings.enable_tvm_ffi, False
    try:
        yield
    finally:
        settings.enable_tvm_ffi = enabled


def _declare(function: Callable[..., None], types: Sequence[Any]) -> Callable[..., None]:
    """Gives a variadic function the signature from which CuTeDSL derives the ABI."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    function.__annotations__ = {f"p{index}": type_ for index, type_ in enumerate(types)}
    function.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(label, kind, annotation=type_)
            for label, type_ in function.__annotations__.items()
        ]
    )
    return function


def _wrap(value: Any, kind: str, itemsize: int) -> Any:
    if kind == "tensor_map":
        return TensorMap(Int64(value.get_ptr().toint()), itemsize)
    asm("", inputs=[value])  # CuTeDSL would drop a parameter that the kernel does not use.
    return Global(value, itemsize) if kind == "pointer" else value


def _placeholder(kind: str, address: Int64) -> Any:
    """A value that the compiler can neither fold into the kernel nor merge with another."""
    if kind == "tensor_map":
        return tensor_map.create_tensor_map_tiled(address, cutlass.BFloat16, [64, 64], [8], [64, 8])
    return _TYPES[kind](address)
