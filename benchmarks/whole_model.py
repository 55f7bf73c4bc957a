"""Time real architectures with random weights, on one document of random tokens, in bfloat16.

It times `jax_msa.models.train_step` with float32 parameters and Adam, or with --generate
`jax_msa.models.generate` with bfloat16 ones. It prints a JSON line for each kind of attention.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import absent_gpus
from jax_msa import (
    ContextParallel,
    SampledLoss,
    SparseAttention,
    models,
    save_context,
    save_selection,
)
from jax_msa.cli.shapes import length
from jax_msa.layers.module import parts_of
from jax_msa.layers.projections import project
from jax_msa.models.generation import cache_capacity, chunk_size
from jax_msa.models.sharding import parameter_spec

GIB = 2**30
_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": _QWEN3
    | {"num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072}
    | {"num_attention_heads": 16, "tie_word_embeddings": True},
    "qwen3-8b": _QWEN3
    | {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12_288}
    | {"num_attention_heads": 32, "tie_word_embeddings": False},
    "smollm2-135m": {"model_type": "llama", "vocab_size": 49_152, "rope_theta": 1e5}
    | {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536}
    | {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", choices=MODELS)
    add("--length", type=length, default="128K", help="default: 128K")
    add("--generate", type=int, metavar="TOKENS", help="time this many new tokens, and no training")
    add("--dense", action="store_true", help="also time cuDNN, or generation with mode='dense'")
    add("--remat", choices=("context", "selection"), default="context", help="what layers keep")
    add("--steps", type=int, default=2, help="the fastest counts (default: %(default)s)")
    add(
        "--devices", type=int, default=1, help="for FSDP and context parallelism; simulated on CPUs"
    )
    only = parser.add_mutually_exclusive_group().add_argument
    only("--compile-only", action="store_true", help="fill the kernel cache, for JAX_MSA_ARCH")
    only("--memory-only", action="store_true", help="compile for the devices here; run nothing")
    only("--h100-memory", action="store_true", help="the same for absent H100s; needs jax[cuda13]")
    arguments = parser.parse_args(argv)
    if min(arguments.steps, arguments.devices) < 1:
        parser.error("--steps and --devices must be at least 1")
    if (tokens := arguments.generate) is not None and (
        tokens < 1 or arguments.devices > 1 or arguments.memory_only
    ):
        parser.error("--generate takes at least 1 token, and runs on one device")
    return arguments


class OnCudnn(nnx.Module):
    """A layer's projections around cuDNN's dense attention, with the results of training."""

    def __init__(self, layer: SparseAttention) -> None:
        self.layer = layer

    def __call__(self, x: jax.Array, **_: Any) -> tuple[jax.Array, jax.Array, SampledLoss]:
        heads = project(self.layer, parts_of(self.layer), x, jnp.arange(x.shape[1])[None])
        out = jax.nn.dot_product_attention(
            heads["query"],
            heads["key"],
            heads["value"],
            is_causal=True,
            implementation="cudnn" if jax.default_backend() == "gpu" else "xla",
        )
        y, no_loss = self.layer.out(out.reshape(*x.shape[:2], -1)), jnp.zeros(x.shape[:2])
        return y, no_loss, SampledLoss(no_loss, no_loss.astype(bool))


def make_model(arguments: argparse.Namespace, **options: Any) -> Any:
    on_kernels = arguments.compile_only or arguments.h100_memory or jax.default_backend() == "gpu"
    options["implementation"] = "cuda" if on_kernels else "xla"
    return models.from_config(MODELS[arguments.model], dtype="bfloat16", **options)


def save_cudnn_context(primitive: Any, *_: Any, **__: Any) -> bool:
    """What `save_context` is to the sparse model: the backward pass does not attend again."""
    return str(primitive).startswith("dot_product_attention_fwd")


class Step:
    """One model's training step, traced on shapes alone."""

    def __init__(self, arguments: argparse.Namespace, *, dense: bool) -> None:
        self.length, self.vocabulary = arguments.length, MODELS[arguments.model]["vocab_size"]
        remat: Callable[..., Any] = save_selection
        if arguments.remat == "context":
            remat = save_cudnn_context if dense else save_context
        parallel = ContextParallel("sequence", layout="zigzag") if arguments.devices > 1 else None

        def make() -> Any:
            model = make_model(arguments, index_branch=not dense)
            if dense:
                model.blocks.attention = OnCudnn(model.blocks.attention)
            return model, models.make_optimizer(model, 1e-4, 100)

        graph, shapes = jax.eval_shape(lambda: nnx.split(make()))
        if parallel:
            shapes = jax.tree.map(_sharded_as_a_parameter, shapes)
        self.parameters = sum(array.size for array in jax.tree.leaves(shapes[0]))
        self._initial_state = jax.jit(lambda: nnx.state(make()))

        def step(state: Any, tokens: jax.Array) -> Any:
            model, optimizer = nnx.merge(graph, state, copy=True)
            batch = models.Batch(tokens[:, :-1], tokens[:, 1:])
            mode = "dense" if dense else "sparse"
            losses = models.train_step(
                model, optimizer, batch, mode=mode, context_parallel=parallel, remat=remat
            )
            return nnx.state((model, optimizer)), losses

        tokens = jax.ShapeDtypeStruct((1, self.length + 1), jnp.int32)
        self.traced = jax.jit(step, donate_argnums=0).trace(shapes, tokens)

    def measure(self, steps: int) -> dict[str, Any]:
        """The compiler's count of each device's memory, and the times of `steps` steps."""
        compiled = self.traced.lower().compile()
        memory: Any = compiled.memory_analysis()
        arrays = memory.argument_size_in_bytes + memory.output_size_in_bytes
        total = arrays - memory.alias_size_in_bytes + memory.temp_size_in_bytes
        row: dict[str, Any] = {"state_gib": memory.argument_size_in_bytes / GIB}
        row["compiled_gib"] = total / GIB
        # With --remat context it is 1: like the sparse model, the dense one does not attend twice.
        if calls := (compiled.as_text() or "").count('target="__cudnn$fmhaSoftmax"'):
            row["cudnn_forward_calls"] = calls
        if not steps:
            return row
        state, rng, seconds = self._initial_state(), np.random.default_rng(0), []
        for _ in range(steps):
            tokens = rng.integers(self.vocabulary, size=(1, self.length + 1), dtype=np.int32)
            jax.block_until_ready(state)
            start = time.perf_counter()
            state, losses = jax.block_until_ready(compiled(state, tokens))
            seconds.append(time.perf_counter() - start)
        row |= {"seconds": min(seconds), "each_step": seconds}
        row |= {name: float(loss) for name, loss in losses.items()}
        if not all(np.isfinite(loss) for loss in losses.values()):
            raise SystemExit(f"the last step's losses are not finite: {row}")
        return row


def _sharded_as_a_parameter(array: Any) -> jax.ShapeDtypeStruct:
    sharding = jax.NamedSharding(jax.sharding.get_mesh(), parameter_spec(array.shape))
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def time_generation(model: models.Decoder, length: int, tokens: int, mode: str) -> dict[str, float]:
    """The time to the first new token, and the mean time of each of the next `tokens`."""
    prompts = [np.random.default_rng(0).integers(model.config.vocabulary, size=length)]
    times: list[float] = []

    def record(_: list[int]) -> bool:
        times.append(time.perf_counter())
        return False

    generate = functools.partial(models.generate, model, prompts, 1 + tokens, end_tokens=[])
    generate(mode=mode, stop=lambda row: len(row) == 2)  # compiles both programs
    start = time.perf_counter()
    generate(mode=mode, stop=record)
    return {"prefill_seconds": times[0] - start, "token_ms": (times[-1] - times[0]) / tokens * 1e3}


def run_generation(arguments: argparse.Namespace, device: Any) -> None:
    make = functools.partial(make_model, arguments, param_dtype="bfloat16")
    modes = ["sparse", "dense"] if arguments.dense else ["sparse"]
    case = {name: vars(arguments)[name] for name in ("model", "length", "generate")}
    if arguments.compile_only:
        model = nnx.eval_shape(make)
        capacity = cache_capacity(1, arguments.length + 1 + arguments.generate)
        cache = jax.eval_shape(lambda: model.make_cache(1, capacity))
        decode = jax.jit(models.Decoder.decode, static_argnames="mode")
        for mode, size in itertools.product(modes, (1, chunk_size(1, capacity))):
            arrays = np.zeros((1, size), np.int32), np.ones(1, np.int32)
            decode.trace(model, *arrays, cache, mode=mode).lower(lowering_platforms=("cuda",))
        print(f"Lowered {case} for CUDA, so its kernels are in the cache.")
        return
    model, case = make(), case | {"device": device.device_kind, "jax": jax.__version__}
    for mode in modes:
        times = time_generation(model, arguments.length, arguments.generate, mode)
        print(json.dumps(case | {"attention": mode} | times), flush=True)


def run(arguments: argparse.Namespace, device: Any) -> None:
    sparse = Step(arguments, dense=False)
    case = {name: vars(arguments)[name] for name in ("model", "length", "remat", "devices")}
    if arguments.compile_only:
        sparse.traced.lower(lowering_platforms=("cuda",))
        print(f"Lowered {case} for CUDA, so its kernels are in the cache.")
        return
    case |= {"device": device.device_kind, "jax": jax.__version__}
    steps = 0 if arguments.memory_only or arguments.h100_memory else arguments.steps
    row = {"attention": "sparse", "parameters": sparse.parameters, **sparse.measure(steps)}
    if steps and (statistics := device.memory_stats()):
        row["peak_gib"] = statistics["peak_bytes_in_use"] / GIB
    print(json.dumps(case | row), flush=True)
    if arguments.dense:
        dense = Step(arguments, dense=True)
        other = {"attention": "dense", "parameters": dense.parameters, **dense.measure(steps)}
        speedup = {"speedup": other["seconds"] / row["seconds"]} if steps else {}
        print(json.dumps(case | other | speedup), flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.95")  # JAX takes 75% by default.
    if (count := arguments.devices) == 1:
        if arguments.h100_memory:
            raise SystemExit("--h100-memory is for several --devices")
        (run_generation if arguments.generate else run)(arguments, jax.devices()[0])
        return
    if arguments.dense:
        raise SystemExit("--dense is for one device")
    with contextlib.suppress(RuntimeError):  # JAX has started, and its devices are fixed.
        jax.config.update("jax_num_cpu_devices", count)
    devices = absent_gpus.h100s(1, count) if arguments.h100_memory else jax.devices()
    if len(devices) < count:
        raise SystemExit(f"--devices is {count}, and there are {len(devices)}")
    with jax.set_mesh(jax.make_mesh((count,), ("sequence",), devices=devices[:count])):
        run(arguments, devices[0])


if __name__ == "__main__":
    main()
