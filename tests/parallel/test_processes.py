"""Context parallelism across two processes, and the example that trains on a mesh."""

import os
import re
import socket
import subprocess
import sys

import pytest

import context_parallel
from tests.support import ROOT

WORKER = """
import sys

import jax

jax.config.update("jax_num_cpu_devices", 2)
address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)

import numpy as np

from jax_msa import ContextParallel
from tests.support.programs import assert_same, forward, jit, make_mesh
from tests.support.programs import problem, step, with_selection

case, spec = problem(), jax.P(None, "sequence")
mesh, options = make_mesh(sequence=4), {"context_parallel": ContextParallel("sequence", "ring")}
split = jax.NamedSharding(mesh, spec)
placed = jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, split, x.__getitem__), case)
share = step(with_selection(forward(**options), **options))
results = jit(jax.shard_map(share, mesh=mesh, in_specs=spec, out_specs=spec))(placed)

mine = {name: np.hstack([s.data for s in x.addressable_shards]) for name, x in results.items()}
whole = jit(step(with_selection(forward())))(case)
assert_same(mine, {name: np.split(np.asarray(x), 2, axis=1)[rank] for name, x in whole.items()})
print("agreed on", len(mine), "arrays")
"""


def test_a_ring_across_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # A proxy would be handed the workers' calls to each other.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, address, str(rank)],
            cwd=ROOT,
            env=environment | {"JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        for worker in workers:
            assert "agreed on 8 arrays" in worker.communicate(timeout=400)[0]
            assert worker.returncode == 0
    finally:
        for worker in workers:
            worker.kill()


def test_the_example_learns_on_simulated_devices(tmp_path):
    for number in range(20):
        (tmp_path / f"{number}.txt").write_text("a rose is a rose is " * (3 + number))
    options = ["--steps=8", "--warmup-steps=0", "--length=192", "--data-shards=2"]
    output = subprocess.check_output(
        [sys.executable, context_parallel.__file__, "--data", tmp_path, *options],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        text=True,
    )
    assert "{'data': 2, 'sequence': 2}" in output
    first, last = map(float, re.findall(r"sparse: .*?(?<!index )loss ([\d.]+)", output))
    assert last < first / 2


@pytest.mark.parametrize(
    ("option", "message"),
    [("--sequence-shards=64", "needs 64 devices"), ("--length=1001", "multiple of")],
)
def test_the_example_refuses_a_mesh_that_does_not_fit(option, message):
    with pytest.raises(context_parallel.data.InputError, match=message):
        context_parallel.main([option])
