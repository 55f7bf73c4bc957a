"""Puts the tcgen05 scorer before SentryWard, a static verifier of PTX.

The verifier refuses branches on data, so `Peaks` stands in for `select`: it gives the scorer a
fixed run of blocks, and stores each block's score in place of ranking it.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from cutlass import Int32, cute

from jax_msa.kernels import compiler
from jax_msa.kernels.abi import PANEL_BYTES, ROWS
from jax_msa.kernels.device import fragments, memory, ptx
from jax_msa.kernels.device.flow import run_time_range
from jax_msa.kernels.device.pipeline import specialize
from jax_msa.kernels.selection.ranking import own_peak
from jax_msa.kernels.selection.scoring import ScoringKernel
from jax_msa.kernels.selection.tcgen05_scoring import Tcgen05Scorer

QUERIES = 256
BLOCKS = 5  # One more than the ring of keys holds; each accumulator is used two or three times.
TORCH_TYPES = {"bf16": "bfloat16", "f16": "float16", "e4m3": "float8_e4m3fn"}


class Shape(NamedTuple):
    dtype: str
    channels: int
    block_size: int
    width: int

    @property
    def itemsize(self):
        return 1 if self.dtype == "e4m3" else 2


@dataclass(frozen=True)
class Peaks(ScoringKernel):
    def trace(self, shared, *, queries, keys, blocks, out):
        scorer = Tcgen05Scorer(self, shared)

        def corners():
            for block in run_time_range(0, blocks):
                yield [Int32(0), block * self.block_size, Int32(0), Int32(0)]

        def consume(consumer):
            def row(band, half):
                return (2 * consumer + band) * ROWS + fragments.own_row(half)

            channels = self.row_bytes // queries.itemsize
            rows = [[queries.row(row(band, half), channels) for half in (0, 1)] for band in (0, 1)]
            operands = [fragments.load_global(pair, self.row_bytes, [True] * 2) for pair in rows]
            scorer.begin(consumer, operands)
            own = out.row(row((ptx.lane() >> 1) & 1, ptx.lane() & 1), blocks)
            for block in run_time_range(0, blocks):
                first = block * self.block_size
                peaks = scorer.peaks(first, blocks * self.block_size, meanwhile=lambda: None)
                (own + block).store([own_peak(peaks)])
            scorer.end()

        specialize(lambda: scorer.produce(keys, corners), consume, self.consumers, 232)


def compile_to_ptx(shape):
    """The PTX of `Peaks`, its threads and its bytes of shared memory."""
    programs, compile_program = [], cute.compile

    def keeping_ptx(*arguments, options):
        programs.append(compile_program(*arguments, options=f"{options} --keep-ptx"))
        programs.append(programs[0].__ptx__)
        return programs[0]

    options = {
        "instruction": "tcgen05",
        "dtype": shape.dtype,
        "row_bytes": shape.channels * shape.itemsize,
        "block_size": shape.block_size,
        "rows": QUERIES,
        "width": shape.width,
        "shared_budget": 227 * 1024,
    }
    parameters = [
        ("queries", "pointer", shape.itemsize),
        ("keys", "tensor_map", shape.itemsize),
        ("blocks", "int", 0),
        ("out", "pointer", 4),
    ]
    with (
        mock.patch.dict(compiler.KERNELS, peaks=Peaks),
        mock.patch.object(cute, "compile", keeping_ptx),
        mock.patch.object(memory, "_RESERVED_BYTES", 0),  # The verifier reserves none.
    ):
        _, threads, shared_bytes = compiler.compile_kernel("peaks", options, parameters, "sm_100a")
    return programs[1].rstrip("\0"), threads, shared_bytes


def verify(shape, folder: Path, *, arithmetic, seconds=900):
    """The verdict on barriers and races and, with `arithmetic`, on equality with PyTorch."""
    import sentryward

    text, threads, shared_bytes = compile_to_ptx(shape)
    files = {"kernel.ptx": text, "input.json": json.dumps(_launch(shape, threads, shared_bytes))}
    options = {}
    if arithmetic:
        files["binding.json"] = json.dumps(_binding(shape))
        files["reference.py"] = (
            "def reference(queries, keys):\n"
            "    products = queries.float() @ keys.float().T\n"
            f"    return products.reshape({QUERIES}, {BLOCKS}, -1).amax(2)\n"
        )
        options = {
            "reference": folder / "reference.py",
            "reference_binding": folder / "binding.json",
        }
    for name, content in files.items():
        (folder / name).write_text(content)
    return sentryward.verify(
        folder / "kernel.ptx", input=folder / "input.json", timeout_seconds=seconds, **options
    )


def _strides(sizes, itemsize):
    return [itemsize * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


def _launch(shape, threads, shared_bytes):
    sizes = [1, BLOCKS * shape.block_size, 1, shape.channels]
    tensor_map = {
        "parameter": 1,
        "object": "keys",
        "element_type": shape.dtype,
        "global_shape": sizes[::-1],
        "coordinate_strides_bytes": _strides(sizes, shape.itemsize)[::-1],
        "box_shape": [PANEL_BYTES // shape.itemsize, 1, shape.block_size, 1],
        "element_strides": [1] * 4,
        "swizzle": "128B",
        "interleave": "none",
        "oob_fill": "zero",
    }
    return {
        "schema": "spverify.kernel-input/v1",
        "launch": {
            "grid_dim": [1, 1, 1],
            "block_dim": [threads, 1, 1],
            "dynamic_shared_bytes": shared_bytes,
        },
        "declarations": [
            {"parameter": index, "type": "pointer", "space": "global", "object": name}
            for index, name in ((0, "queries"), (3, "out"))
        ],
        "arguments": [{"parameter": 2, "type": "u32", "value": BLOCKS}],
        "tma_descriptors": [tensor_map],
    }


def _binding(shape):
    """Says which of the kernel's arrays are the reference's arguments and result."""

    def allocation(name):
        return f"6:global{len(name)}:{name}"

    def layout(sizes, itemsize, *sides):
        common = {"element_bytes": itemsize, "shape": sizes}
        for side in sides:
            common |= {f"{side}_offset": 0, f"{side}_strides_bytes": _strides(sizes, itemsize)}
        return common

    rows = {"queries": QUERIES, "keys": BLOCKS * shape.block_size}
    inputs = {
        "allocations": {allocation(name): name for name in rows},
        "parameters": {},
        "layouts": {
            allocation(name): layout([count, shape.channels], shape.itemsize, "source", "target")
            for name, count in rows.items()
        },
    }
    arguments = [
        {"name": name, "dtype": TORCH_TYPES[shape.dtype], "allocation": allocation(name)}
        for name in rows
    ]
    return {
        "schema": "spverify.equivalence-mapping.v1",
        "left_inputs": inputs,
        "right_inputs": inputs,
        "outputs": {
            "kind": "dense_tensor",
            "left_allocation": allocation("out"),
            "right_allocation": allocation("out"),
            **layout([QUERIES, BLOCKS], 4, "left", "right"),
        },
        "output_value_semantics": "ideal_real",
        "reference": {"arguments": arguments},
    }
