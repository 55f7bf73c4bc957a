"""A cluster's step, as benchmarks/cluster.py lowers, compiles and models it."""

import jax
import numpy as np
import pytest

import cluster
from jax_msa.cli.programs import compiled
from jax_msa.cli.shapes import SHAPES, Shape
from tests.support.benchmarks import row_for_absent_gpus
from tests.support.programs import equations

TINY = Shape(4, 2, 2, head_size=16, index_size=16, block_size=4, top_k_blocks=4)


def two_levels(shape, length, sizes, kind=cluster.ClusterStep):
    return kind("sparse_attention", shape, length, "xla", sizes=sizes)


def test_sixteen_million_tokens_on_128_devices_take_16_steps_and_move_the_documented_bytes():
    traced = two_levels(SHAPES["m3"], 2**24, (16, 8)).trace()
    traced.lower(lowering_platforms=("cuda",))
    shard, keys, gradients = 2**17, 6144, 4608  # tokens, and the bytes of each over a step
    assert cluster.received_bytes(traced.jaxpr.jaxpr, 8) == {
        "between_nodes": shard * (15 * keys + 16 * gradients),
        "within_node": shard * 16 * 7 * (keys + gradients),
    }
    shard_maps = (e for e in equations(traced.jaxpr.jaxpr) if e.primitive.name == "shard_map")
    on_a_device = (inner for e in shard_maps for inner in equations(e.params["jaxpr"]))
    assert max(each.aval.size for e in on_a_device for each in e.outvars) == shard * 64 * 128


@pytest.mark.long
def test_sixteen_million_tokens_on_128_h100s_fit_in_80_gb():
    row = row_for_absent_gpus("cluster.py", "memory", "--length=16M", "--nodes=16")
    assert 8 < row["arrays_gib"] < row["arrays_gib"] + row["workspace_gib"] < 80e9 / 2**30


@pytest.mark.slow
def test_the_model_adds_transfers_to_one_shards_time():
    row = cluster.model(two_levels(TINY, 64, (2, 2)), {"within_node": 2.0, "between_nodes": 1.0})
    transfers = 1e3 * (row["within_node_gb"] / 2 + row["between_nodes_gb"])
    assert row["step_ms"] == pytest.approx(row["kernels_ms"] + transfers)
    assert transfers > 0

    shard = two_levels(TINY, 16, (2, 2), cluster.OneShard)
    for array in jax.tree.leaves(compiled(shard)(*shard.random_inputs(), {})):
        assert np.isfinite(np.float32(array)).all()
