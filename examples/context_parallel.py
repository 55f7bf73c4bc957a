"""Train the example decoder with its sequences split over a mesh of devices.

It uses all GPUs, or simulated CPU devices where there are none. The losses are those of one device.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tqdm import tqdm

import command_line
import data
import steps
import train
from command_line import at_least
from jax_msa import ContextParallel, zigzag
from model import Decoder, language_loss, masked_mean

SIMULATED_DEVICES = 4
TOKENS = jax.P("data", "sequence")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a folder of text (default: Python's standard library)")
    add("--steps", type=at_least(1), default=40, help="default: %(default)s")
    add("--warmup-steps", type=at_least(0), help="steps before sparse attention (default: a fifth)")
    add("--length", type=at_least(2), help="tokens in a whole sequence (default: as train.py)")
    add("--data-shards", type=at_least(1), default=1, help="and so batch rows; default: 1")
    add("--sequence-shards", type=at_least(1), help="default: the remaining devices")
    add("--strategy", choices=["all_gather", "ring"], default="all_gather")
    add("--layout", choices=["contiguous", "zigzag"], default="zigzag")
    return parser.parse_args(argv)


def make_mesh(data_shards: int, sequence_shards: int | None) -> jax.sharding.Mesh:
    """Call this before any other use of JAX, which fixes the number of CPU devices."""
    if jax.config.jax_num_cpu_devices < 0:
        wanted = data_shards * (sequence_shards or max(1, SIMULATED_DEVICES // data_shards))
        jax.config.update("jax_num_cpu_devices", wanted)
    devices = jax.devices()
    shape = data_shards, sequence_shards or max(1, len(devices) // data_shards)
    if (needed := shape[0] * shape[1]) > len(devices):
        raise data.InputError(f"the mesh needs {needed} devices, and there are {len(devices)}")
    kinds = (jax.sharding.AxisType.Auto,) * 2
    return jax.make_mesh(shape, ("data", "sequence"), kinds, devices=devices[:needed])


def shard(batch: data.Batch, mesh: jax.sharding.Mesh, layout: str) -> data.Batch:
    """Targets are already shifted, so every field is reordered alike and none is ever restored."""
    if layout == "zigzag":
        batch = jax.tree.map(lambda field: zigzag(field, mesh.shape["sequence"]), batch)
    return jax.device_put(batch, jax.NamedSharding(mesh, TOKENS))


@nnx.jit(static_argnames=("mode", "mesh", "parallel"))
def train_step(
    model: Decoder,
    optimizer: "nnx.Optimizer[Decoder]",
    batch: data.Batch,
    mode: str,
    mesh: jax.sharding.Mesh,
    parallel: ContextParallel,
) -> dict[str, jax.Array]:
    """Every device has all parameters, and differentiating `shard_map` sums their gradients."""
    graph, state = nnx.split(model)

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), TOKENS), out_specs=jax.P())
    def objective(state: Any, batch: data.Batch) -> tuple[jax.Array, dict[str, jax.Array]]:
        logits, index_loss = nnx.merge(graph, state)(
            jnp.asarray(batch.tokens),
            segment_ids=batch.segment_ids,
            mode=mode,
            context_parallel=parallel,
        )
        means = {"loss": language_loss(logits, batch), "index_loss": masked_mean(index_loss, batch)}
        # Shards differ in how many tokens count, so a plain mean of their means would be wrong.
        counted = batch.mask.sum()
        weight = counted / jnp.maximum(jax.lax.psum(counted, mesh.axis_names), 1)
        losses = jax.lax.psum(jax.tree.map(lambda mean: weight * mean, means), mesh.axis_names)
        return losses["loss"] + losses["index_loss"], losses

    gradients, losses = jax.grad(objective, has_aux=True)(state, batch)
    optimizer.update(model, gradients)
    return losses


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    mesh = make_mesh(arguments.data_shards, arguments.sequence_shards)
    parallel = ContextParallel("sequence", arguments.strategy, arguments.layout)
    recipe = train.GPU if jax.default_backend() == "gpu" else train.CPU
    length = arguments.length or recipe.length
    pieces = mesh.shape["sequence"] * (2 if arguments.layout == "zigzag" else 1)
    if length % pieces:
        raise data.InputError(f"--length must be a multiple of {pieces} here, and is {length}")
    warmup = arguments.steps // 5 if arguments.warmup_steps is None else arguments.warmup_steps

    corpus, _ = data.split(data.as_bytes(data.read_documents(arguments.data)))
    model = nnx.jit(lambda: Decoder(recipe.model, rngs=nnx.Rngs(0)))()
    optimizer = steps.make_optimizer(model, recipe.learning_rate, arguments.steps)
    everywhere = jax.NamedSharding(mesh, jax.P())
    nnx.update((model, optimizer), jax.device_put(nnx.state((model, optimizer)), everywhere))
    print(f"{length:,} tokens a row on {dict(mesh.shape)} of {jax.devices()[0].device_kind}")

    rng = np.random.default_rng(0)
    progress = tqdm(range(1, arguments.steps + 1), unit="step")
    for step in progress:
        mode = "warmup" if step <= warmup else "sparse"
        batch = shard(corpus.sample(rng, arguments.data_shards, length), mesh, arguments.layout)
        losses = jax.device_get(train_step(model, optimizer, batch, mode, mesh, parallel))
        progress.set_postfix_str(steps.describe(losses), refresh=False)
        if step in (1, arguments.steps) or step % 10 == 0:
            progress.write(f"step {step}, {mode}: {steps.describe(losses)}")


if __name__ == "__main__":
    command_line.run(main)
