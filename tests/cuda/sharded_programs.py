"""Training steps on a mesh of processes, each with one device, so that collectives are real.

On a GPU the processes share the device. Each poses as a host, and NCCL talks over loopback. A
`vmap` axis is no substitute, since XLA compiles it to another program.

To add a case, add a line to `GROUPS`. A group's cases share one start of the processes.

    python -m tests.cuda.sharded_programs IMPLEMENTATION GROUP ADDRESS RANK FOLDER
"""

import math
import os
import pickle
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType

from jax_msa import ContextParallel
from tests.cuda import comparison
from tests.support import cases, programs


class Sharded(NamedTuple):
    """A step on a mesh. The axes "batch" and "heads" split those, and the rest the sequence."""

    mesh: dict[str, int]
    parallel: ContextParallel | None = None
    operation: str = "sparse"
    # "gradient of shard_map", "shard_map of gradient", or plain jit on an "auto" or "explicit" mesh
    form: str = "gradient of shard_map"
    blocks: int = 12  # In a row. Where a zigzag run is not whole blocks, it carries a halo.

    @property
    def sequence_axes(self):
        return tuple(name for name in self.mesh if name not in ("batch", "heads"))

    def axis(self, name):
        return name if name in self.mesh else None


def sequence(strategy, layout, **options):
    return ContextParallel("sequence", strategy, layout, **options)


FOUR, TWO, NODES = {"sequence": 4}, {"sequence": 2}, {"nodes": 2, "gpus": 2}
TWO_LEVELS = ContextParallel(tuple(NODES), "ring", "zigzag", gather_axis="gpus")
GROUPS = {
    "two_processes": [
        Sharded(TWO, sequence("ring", "zigzag"), form="shard_map of gradient"),
        Sharded({"batch": 2}, form="auto"),
    ],
    "batch_and_heads": [
        Sharded({"batch": 2, "heads": 2}, form="auto"),
        Sharded({"batch": 2, "heads": 2}, form="explicit"),
        Sharded({"batch": 2, "heads": 2}),
        Sharded({"heads": 2} | TWO, sequence("ring", "contiguous"), form="auto"),
    ],
    "all_gather": [
        Sharded(FOUR, sequence("all_gather", "contiguous")),
        Sharded(FOUR, sequence("all_gather", "zigzag"), form="shard_map of gradient"),
        Sharded(FOUR, sequence("all_gather", "zigzag"), "warmup", form="explicit"),
    ],
    "ring": [
        Sharded(FOUR, sequence("ring", "zigzag", shards_per_step=1)),
        Sharded(FOUR, sequence("ring", "zigzag", shards_per_step=2), "warmup"),
        Sharded(NODES, TWO_LEVELS, form="explicit", blocks=8),
    ],
}


def process_count(group):
    (count,) = {math.prod(sharded.mesh.values()) for sharded in GROUPS[group]}
    return count


def draw(sharded, implementation):
    """Packed rows, one for each batch shard: XLA fuses the slices of a single row."""
    configuration, batch = comparison.CONFIGURATIONS[implementation], sharded.mesh.get("batch", 1)
    length = sharded.blocks * configuration.block_size
    rows = [[7 + row, length - 20 - row, 1, 12] for row in range(batch)]
    case = cases.draw(configuration, batch, length, segment_ids=cases.documents(*rows))
    return case.replace(
        index_query=comparison.in_quarters(case.index_query),
        index_key=comparison.in_quarters(case.index_key),
    )


def in_layout(tree, sharded):
    """Arrays with their tokens in the order that the shards hold them."""
    if sharded.parallel is None or sharded.parallel.layout == "contiguous":
        return tree
    shards = math.prod(sharded.mesh[name] for name in sharded.sequence_axes)
    order = [piece for shard in range(shards) for piece in (shard, 2 * shards - 1 - shard)]

    def reorder(x):
        pieces = np.split(x, 2 * shards, axis=1)
        return np.concatenate([pieces[piece] for piece in order], axis=1)

    return jax.tree.map(reorder, tree)


def prepare(sharded, implementation):
    """The jitted step, and the case on this process's devices."""
    kind = AxisType.Explicit if sharded.form == "explicit" else AxisType.Auto
    sizes = tuple(sharded.mesh.values())
    # Not `jax.make_mesh`, which refuses devices that have no fast links between them.
    devices = np.reshape(jax.devices()[: math.prod(sizes)], sizes)
    mesh = jax.sharding.Mesh(devices, tuple(sharded.mesh), (kind,) * len(sizes))
    case, heads = in_layout(draw(sharded, implementation), sharded), sharded.axis("heads")
    specs = programs.specs_of(case, sharded.axis("batch"), sharded.sequence_axes or None, heads)
    forward = programs.forward(sharded.operation, implementation, context_parallel=sharded.parallel)

    def forward_on_a_shard(case):
        results = forward(case)
        return results | ({"loss": jax.lax.pmean(results["loss"], heads)} if heads else {})

    def on_shards(function, **out_specs):
        out_specs |= {"out": specs.d_out, "loss": specs.d_loss}
        return jax.shard_map(function, mesh=mesh, in_specs=(specs,), out_specs=out_specs)

    if sharded.form == "gradient of shard_map":
        step = programs.step(on_shards(forward_on_a_shard))
    elif sharded.form == "shard_map of gradient":
        gradient_specs = {f"d_{name}": getattr(specs, name) for name in cases.OPERANDS}
        step = on_shards(programs.step(forward_on_a_shard), **gradient_specs)
    else:
        assert sharded.form in ("auto", "explicit"), sharded.form
        step = programs.step(forward)

    def place(x, spec):
        return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)

    return programs.jit(step), jax.tree.map(place, case, specs)


def shard_file(folder, number, rank):
    return Path(folder, f"case{number}-rank{rank}.pickle")


def main(implementation, group, address, rank, folder):
    # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    jax.distributed.initialize(
        address,
        process_count(group),
        int(rank),
        local_device_ids=[0],
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    for number, sharded in enumerate(GROUPS[group]):
        print("running", sharded)
        step, case = prepare(sharded, implementation)
        shards = {name: x.addressable_shards[0] for name, x in step(case).items()}
        mine = {name: (s.index, np.asarray(s.data, np.float32)) for name, s in shards.items()}
        shard_file(folder, number, rank).write_bytes(pickle.dumps(mine))


if __name__ == "__main__":
    main(*sys.argv[1:])
