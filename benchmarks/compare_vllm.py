"""Time the forward pass and decoding beside vLLM's Triton kernels for MiniMax-M3.

    python benchmarks/compare_vllm.py --recorded blocks.npz --json peers.jsonl

Both get the same arrays, on the same GPU, and their outputs must agree. In the forward pass they
get the same block indices too, and vLLM's time is that of its best tile. In decoding each selects
for itself, and vLLM runs the same steps from one CUDA graph. Needs `pip install vllm==0.35.0`.
"""

import argparse
import importlib
import json
import os
import statistics
from collections.abc import Callable
from typing import Any

import torch

from jax_msa.cli import cases, inputs, machine, measure
from jax_msa.cli.cases import Case
from jax_msa.cli.inputs import Arrays
from jax_msa.cli.programs import Program, compile_side_by_side, compiled

CASES = ["forward", "m3-128K-decode", "m3-16x128K-decode", "m3-1M-decode"]
PAGE = 128  # keys in a page of vLLM's cache, and so in a block
LARGEST_DIFFERENCE = 0.02

Call = Callable[[], Any]  # runs vLLM's kernels, and returns their output


def kernels(module: str) -> Any:
    return importlib.import_module(f"vllm.models.minimax_m3.{module}")


class PagedCache:
    """The keys and values in vLLM's layout, with each row's pages in order."""

    def __init__(self, operands: Arrays) -> None:
        key, value = (torch.from_dlpack(operands[name]) for name in ("key", "value"))
        self.batch, self.length, self.heads, size = key.shape
        self.device, self.scale = key.device, size**-0.5
        pages = torch.cat([key, value], dim=-1).view(-1, PAGE, self.heads, 2 * size)
        self.pages = pages.transpose(1, 2).contiguous()
        self.table = self.integers(range(len(pages))).view(self.batch, -1)

    def integers(self, values: Any) -> Any:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def forward_call(operands: Arrays, blocks: Any, tile: int) -> Call:
    """Attention over given blocks, for `tile` tokens at a time over the union of their blocks."""
    module = kernels("nvidia.ops.sparse_prefill" if tile > 1 else "common.ops.sparse_attn")
    cache = PagedCache(operands)
    query = torch.from_dlpack(operands["query"]).flatten(0, 1)
    blocks = torch.from_dlpack(blocks).flatten(0, 1).transpose(0, 1).contiguous()
    out = torch.empty_like(query)
    rows = {
        "cu_seqlens_q": cache.integers(range(0, len(query) + 1, cache.length)),
        "seq_lens": cache.integers([cache.length] * cache.batch),
        "prefix_lens": cache.integers([0] * cache.batch),
    }

    def call() -> Any:
        module._PREFILL_TILE_Q = tile
        module.minimax_m3_sparse_attn(
            query,
            cache.pages,
            blocks,
            cache.table,
            **rows,
            max_query_len=cache.length,
            num_kv_heads=cache.heads,
            sm_scale=cache.scale,
            output=out,
        )
        return out

    return call


def decoding_call(program: Program, operands: Arrays) -> Call:
    """The program's steps, which end with the cache. Returns the last step's output."""
    select = kernels("common.ops.index_topk").minimax_m3_index_decode
    attend = kernels("common.ops.sparse_attn").minimax_m3_sparse_attn_decode
    cache, shape, tokens = PagedCache(operands), program.shape, program.queries or 1
    index_keys = torch.from_dlpack(operands["index_key"]).view(-1, PAGE, shape.index_size)
    queries, index_queries = (
        [step.flatten(0, 1).contiguous() for step in torch.from_dlpack(array).split(tokens, dim=1)]
        for array in (operands["query"], operands["index_query"])
    )
    ends = [cache.length - tokens * later for later in reversed(range(program.steps))]
    lengths = [cache.integers([end] * cache.batch) for end in ends]
    out = torch.empty_like(queries[0])
    sizes = {"num_kv_heads": cache.heads, "decode_query_len": tokens}

    def call() -> Any:
        for query, index_query, length in zip(queries, index_queries, lengths, strict=True):
            blocks = select(
                index_query,
                index_keys,
                cache.table,
                length,
                max_seq_len=cache.length,
                topk=shape.top_k_blocks,
                init_blocks=shape.init_blocks,
                local_blocks=shape.local_blocks,
                max_decode_query_len=tokens,
                **sizes,
            )
            arrays = query, cache.pages, blocks, cache.table, length
            attend(*arrays, **sizes, sm_scale=cache.scale, output=out)
        return out

    return call


def from_a_graph(call: Call) -> Call:
    """The same kernels, replayed without Python's cost of launching them."""
    call()  # Triton compiles and tunes here, which it cannot do during a capture.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = call()

    def replay(_: Call = call) -> Any:  # The graph reads tensors that only `call` keeps alive.
        graph.replay()
        return out

    return replay


def median_ms(call: Call) -> float:
    def synchronised() -> None:
        call()
        torch.cuda.synchronize()

    return statistics.median(measure.milliseconds(lambda: synchronised, repeats=3))


def relative_difference(ours: Any, theirs: Any) -> float:
    """Between a JAX array and a tensor, in the Euclidean norm."""
    difference = torch.from_dlpack(ours).view_as(theirs) - theirs
    norms = [torch.linalg.vector_norm(x, dtype=torch.float32) for x in (difference, theirs)]
    return float(norms[0] / norms[1])


def last_step(program: Program, operands: Arrays) -> Any:
    """Our output for the cache's last queries, as they are: `Decoding` perturbs each step's."""
    names = "operation", "shape", "length", "implementation", "batch", "queries", "unused"
    single = Program(**{name: getattr(program, name) for name in names}, forward_only=True)
    last = {
        name: array[:, -(program.queries or 1) :] if "query" in name else array
        for name, array in operands.items()
    }
    return compiled(single)(last, {}, {})[1]["out"].block_until_ready()


def compare(case: Case, implementation: str, recording: Any, tiles: list[int]) -> dict[str, Any]:
    program = case.program(implementation)
    given = cases.given_arrays(case, implementation, recording)
    runner = measure.Runner(program, given, case.selections == "drifting")
    our_ms = statistics.median(measure.milliseconds(runner.prepare, repeats=3)) / program.steps
    operands, _ = runner.inputs
    if program.queries:
        ours = last_step(program, operands)
        calls = {"graph": from_a_graph(decoding_call(program, operands))}
    else:
        ours = runner.prepare()()[1]["out"]
        calls = {f"tile {n}": forward_call(operands, given["block_indices"], n) for n in tiles}
    times = {name: median_ms(call) / program.steps for name, call in calls.items()}
    return {
        "case": case.name,
        "variant": case.variant,
        "peer": "vllm",
        "ms": our_ms,
        "peer_ms": min(times.values()),
        "speedup": min(times.values()) / our_ms,
        "peer_times_ms": times,
        "difference": max(relative_difference(ours, call()) for call in calls.values()),
    }


def check_case(case: Case) -> None:
    shape = case.program("cuda").shape
    operation = case.variant.removesuffix("-drifting").removesuffix("-recorded")
    if operation not in ("forward", "decode", "decode4"):
        raise ValueError(f"{case.name} is not a case of forward, decode or decode4")
    if shape.index_heads != shape.kv_heads or case.length % PAGE:
        raise ValueError(
            f"vLLM cannot run {case.name}: it needs an index head for each KV head, and a length "
            f"that is a multiple of {PAGE}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", default=CASES, help=f"as in bench (default: {' '.join(CASES)})")
    add("--recorded", metavar="FILE.npz", help="as in bench")
    add("--tiles", type=int, nargs="+", choices=[1, 2, 4, 8, 16], default=[1, 2, 4, 8, 16])
    add("--json", metavar="FILE", default=os.devnull, help="also append the lines to this file")
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves memory for PyTorch
    try:
        selected = cases.parse(arguments.cases, with_recorded=arguments.recorded is not None)
        recording = inputs.read_recording(arguments.recorded) if arguments.recorded else None
        for case in selected:
            check_case(case)
            cases.check_recording(case, recording)
        kernels("common.ops.sparse_attn")
        if obstacle := machine.gpu_obstacle():
            raise ValueError(f"the kernels cannot run: {obstacle}")
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))

    setup = {"device": torch.cuda.get_device_name(), "build": machine.kernel_build()}
    agree = True
    with open(arguments.json, "a") as lines:
        compile_side_by_side(program for case in selected for program in case.programs("cuda"))
        for case in selected:
            row = compare(case, "cuda", recording, arguments.tiles)
            for file in (None, lines):
                line = json.dumps(row | setup | {"versions": machine.versions()})
                print(line, file=file, flush=True)
            agree &= row["difference"] < LARGEST_DIFFERENCE
            torch.cuda.empty_cache()
    if not agree:
        raise SystemExit("The two disagree by more than bfloat16's rounding explains.")


if __name__ == "__main__":
    main()
