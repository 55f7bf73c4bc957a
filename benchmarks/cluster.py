"""What a step with context parallelism needs on a cluster of H100s, found without the cluster.

    python benchmarks/cluster.py memory --length 16M --nodes 16    # needs jax[cuda13], but no GPU
    python benchmarks/cluster.py time --length 16M --nodes 16      # needs one GPU

`memory` has XLA compile the step for all the GPUs, and prints what each would hold. `time` is a
model: it times one GPU's share of the kernels, and divides the bytes of its transfers by the links'
speeds. The layout is zigzag. One node gathers all keys; several gather within a node and form a
ring, unless --strategy says otherwise.

The share is the middle shard's step on one document, with a local copy for each transfer. For
MiniMax-M3, a ring of V visits over nodes of 8 brings a GPU 7 V shards from its own node, at 10,752
bytes a token. From other nodes come V - 1 shards of keys at 6,144, and V of gradients at 4,608.
"""

import argparse
import collections
import dataclasses
import json
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.sharding import AbstractMesh, AxisType, Mesh

import absent_gpus
from jax_msa import ContextParallel, core
from jax_msa.cli import machine, measure, shapes
from jax_msa.cli.inputs import Arrays
from jax_msa.cli.programs import Program
from jax_msa.core.context_parallel.shards import Shards

AXES = "nodes", "gpus"
TOKENS = jax.P(None, AXES)
STRATEGIES = {
    "all_gather": ContextParallel(AXES, "all_gather", "zigzag"),
    "ring": ContextParallel(AXES, "ring", "zigzag"),
    "ring_by1": ContextParallel(AXES, "ring", "zigzag", shards_per_step=1),
    "two_levels": ContextParallel(AXES, "ring", "zigzag", gather_axis="gpus"),
}


@dataclasses.dataclass(frozen=True)
class ClusterStep(Program):
    """The step of a whole sequence on `sizes`: the nodes, and the GPUs of each."""

    parallel: ContextParallel = STRATEGIES["two_levels"]
    sizes: tuple[int, int] = (1, 8)

    def _forward(self, operands: Arrays, given: Arrays) -> Arrays:
        options: Any = {"context_parallel": self.parallel}
        return super()._forward(operands, given | options)

    def trace_on(self, mesh: Mesh | AbstractMesh) -> jax.stages.Traced:
        sharding = jax.NamedSharding(mesh, TOKENS)
        types = jax.tree.map(lambda each: each.update(sharding=sharding), self.types())
        return jax.jit(self._run).trace(*types)

    def trace(self) -> jax.stages.Traced:
        return self.trace_on(AbstractMesh(self.sizes, AXES, (AxisType.Explicit,) * 2))


class OneShard(ClusterStep):
    """One GPU's part of the step, where `length` is that of a shard."""

    def _forward(self, operands: Arrays, given: Arrays) -> Arrays:
        names = "top_k_blocks", "block_size", "local_blocks", "init_blocks"
        selection = {name: getattr(self.shape, name) for name in names}
        implementation: Any = self.implementation
        options = core.Options(**selection, implementation=implementation)
        shards = Alone(self.parallel, self.sizes, AXES, manual=True)
        result = core.attend(core.Operands(**operands), options, shards=shards)
        return {name: getattr(result, name) for name in self.results}

    def trace(self) -> jax.stages.Traced:
        return Program.trace(self)


class Alone(Shards):
    """The middle shard, with a local copy in the place of each transfer.

    What it receives is its own array with the channels rotated, by another amount for every shard.
    Random keys so stay unlike each other, and the selected blocks spread over the whole sequence.
    """

    def index(self) -> jax.Array:
        return jnp.int32(self.count // 2)

    def send(self, tree: Any, destination: Callable[[int], int]) -> Any:
        return jax.tree.map(lambda array: jnp.roll(array, destination(0), axis=-1), tree)

    def gather(self, array: jax.Array, group: int) -> jax.Array:
        members = [jnp.roll(array, member, axis=-1) for member in range(group)]
        return self.in_true_order(jnp.concatenate(members, axis=1), group)

    def scatter(self, gathered: jax.Array, group: int) -> jax.Array:
        return jnp.sum(jnp.stack(jnp.split(self.in_shard_order(gathered, group), group, 1)), 0)

    def with_axes_bound(self, function: Callable[[], Any]) -> Any:
        return function()


def memory(step: ClusterStep) -> dict[str, float]:
    """What each GPU holds, by the buffers that XLA's GPU compiler assigns."""
    devices = absent_gpus.h100s(*step.sizes)
    mesh = Mesh(np.reshape(devices, step.sizes), AXES, (AxisType.Explicit,) * 2)
    held: Any = step.trace_on(mesh).lower().compile().memory_analysis()
    arrays = held.argument_size_in_bytes + held.output_size_in_bytes
    return {"arrays_gib": arrays / 2**30, "workspace_gib": held.temp_size_in_bytes / 2**30}


def received_bytes(jaxpr: Jaxpr, gpus: int) -> collections.Counter[str]:
    """What a GPU receives from its own node and from others, if consecutive shards share a node."""
    received: collections.Counter[str] = collections.Counter()
    for equation in jaxpr.eqns:
        name, parameters = equation.primitive.name, equation.params
        if name in ("ppermute", "all_gather", "reduce_scatter"):
            arrays: Any = equation.invars[0].aval, equation.outvars[0].aval
            shard = min(each.size * each.dtype.itemsize for each in arrays)
            if name == "ppermute":
                crosses = any(source // gpus != to // gpus for source, to in parameters["perm"])
                received["between_nodes" if crosses else "within_node"] += shard
            else:  # Each shard of another node enters this one once, and then spreads within it.
                groups = parameters["axis_index_groups"]
                members = len(groups[0]) if groups else parameters["axis_size"]
                outside = -(-members // gpus) - 1
                received["between_nodes"] += shard * outside
                received["within_node"] += shard * (members - 1 - outside)
        for inner in jaxprs_in_params(parameters):
            for link, count in received_bytes(inner, gpus).items():
                received[link] += count * parameters.get("length", 1)
    return received


def model(step: ClusterStep, speeds: dict[str, float]) -> dict[str, Any]:
    """The step's time if no transfer overlaps a kernel or another transfer. Speeds are in GB/s."""
    shard = dataclasses.replace(OneShard(**vars(step)), length=step.length // math.prod(step.sizes))
    runner = measure.Runner(shard, {})
    row: dict[str, Any] = {"kernels_ms": statistics.median(measure.milliseconds(runner.prepare, 3))}
    received = received_bytes(step.trace().jaxpr.jaxpr, step.sizes[1])
    for link, speed in speeds.items():
        row |= {f"{link}_gb": received[link] / 1e9, f"{link}_ms": received[link] / speed / 1e6}
    row["step_ms"] = sum(value for name, value in row.items() if name.endswith("_ms"))
    if step.implementation == "cuda":
        row |= measure.stages(measure.profile(runner.prepare()))
    return row | {"device": jax.devices()[0].device_kind}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("question", choices=["memory", "time"])
    add("--length", type=shapes.length, default="1M", help="tokens in all; default: 1M")
    add("--nodes", type=int, default=1, help="default: 1")
    add("--gpus", type=int, default=8, help="in each node; default: 8")
    add("--strategy", choices=STRATEGIES)
    add("--within-node", type=float, default=450, help="GB/s into a GPU; default: 450, NVLink 4")
    add("--between-nodes", type=float, default=50, help="the same; default: 50, 400 Gb/s")
    shapes.add_shape_options(parser)
    arguments = parser.parse_args(argv)
    sizes = arguments.nodes, arguments.gpus
    speeds = {"within_node": arguments.within_node, "between_nodes": arguments.between_nodes}
    if not all(each > 0 for each in (*sizes, *speeds.values(), arguments.length)):
        parser.error("the length, the counts and the speeds must be positive")
    if math.prod(sizes) == 1 or arguments.length % (2 * math.prod(sizes)):
        parser.error("use two GPUs or more, and a length that is a multiple of twice their number")
    strategy = arguments.strategy or ("two_levels" if arguments.nodes > 1 else "all_gather")
    shape, parallel = shapes.chosen_shape(arguments), STRATEGIES[strategy]
    step = ClusterStep(
        "sparse_attention", shape, arguments.length, "cuda", parallel=parallel, sizes=sizes
    )
    if arguments.question == "memory":
        row = memory(step)
    elif obstacle := machine.gpu_obstacle():
        parser.error(obstacle)
    else:
        row = model(step, speeds)
    print(json.dumps({"length": step.length, "gpus": sizes, "strategy": strategy} | row))


if __name__ == "__main__":
    main()
