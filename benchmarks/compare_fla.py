"""Time block_sparse_attention beside fla-core's parallel_nsa, forward and backward.

Both get the same arrays and the same block indices, on the same GPU. Needs PyTorch, Triton and
`pip install fla-core==0.6.2`.
"""

import argparse
import json
import os
import statistics
from collections.abc import Callable
from typing import Any

import torch
from fla.ops.nsa import parallel_nsa

from jax_msa.cli import cases, measure
from jax_msa.cli.inputs import Arrays
from jax_msa.cli.shapes import SHAPES, length


def peer_step(operands: Arrays, d_out: Any, blocks: Any, tokens: int) -> Callable[[], Arrays]:
    """A synchronised call of the peer on the first `tokens` of JAX's arrays, which it shares."""

    def share(array: Any) -> Any:
        return torch.from_dlpack(array)[:, :tokens]

    names = ("query", "key", "value")
    inputs = [share(operands[name]).requires_grad_() for name in names]
    d_out, blocks = share(d_out), share(blocks)

    def step() -> Arrays:
        out = parallel_nsa(
            *inputs,
            block_indices=blocks,
            block_counts=SHAPES["m3"].top_k_blocks,
            block_size=SHAPES["m3"].block_size,
        )
        gradients = torch.autograd.grad(out, inputs, d_out)
        torch.cuda.synchronize()
        return {"out": out.detach(), **dict(zip(names, gradients, strict=True))}

    return step


def relative_difference(ours: Any, theirs: Any) -> float:
    """Between a JAX array and a tensor, in the Euclidean norm."""
    difference = torch.linalg.vector_norm(torch.from_dlpack(ours) - theirs, dtype=torch.float32)
    return float(difference / torch.linalg.vector_norm(theirs, dtype=torch.float32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=length, default="128K", help="default: 128K")
    parser.add_argument(
        "--tune-length", type=length, help="let Triton autotune on fewer tokens, to save time"
    )
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves memory for PyTorch

    case = cases.Case("m3", arguments.length, "attention")
    program, given = case.program("cuda"), cases.given_arrays(case, "cuda")
    ours = measure.Runner(program, given)
    our_ms = statistics.median(measure.milliseconds(ours.prepare, repeats=3))
    gradients, results = ours.prepare()()

    operands, cotangents = ours.inputs
    shared = operands, cotangents["out"], given["block_indices"]
    peer_step(*shared, arguments.tune_length or case.length)()
    theirs = peer_step(*shared, case.length)
    their_ms = statistics.median(measure.milliseconds(lambda: theirs, repeats=3))

    differences = {
        name: relative_difference((gradients | results)[name], tensor)
        for name, tensor in theirs().items()
    }
    report = {"case": case.name, "device": torch.cuda.get_device_name()}
    times = {"ms": our_ms, "parallel_nsa_ms": their_ms, "speedup": their_ms / our_ms}
    print(json.dumps({**report, **times, "relative_differences": differences}, indent=2))
    if not all(difference < 0.02 for difference in differences.values()):
        raise SystemExit("The two disagree by more than bfloat16's rounding explains.")


if __name__ == "__main__":
    main()
