"""Batch, head and sequence sharding through real collectives: NCCL on a GPU, Gloo on a CPU."""

import pickle
import socket

import numpy as np
import pytest

from tests.cuda import comparison, sharded_programs, workers
from tests.cuda.sharded_programs import GROUPS
from tests.support import cases, judge, reference

FIRST, *OTHERS = GROUPS
RESULTS = {"out", "loss", *(f"d_{name}" for name in cases.OPERANDS)}


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def shard_faults(sharded, implementation, files):
    """Compares each rank's shards with its part of the dense reference's results."""
    if not all(file.exists() for file in files):
        return [f"{sharded} did not finish"]
    case = sharded_programs.draw(sharded, implementation)
    blocks = reference.select(case) if sharded.operation == "sparse" else None
    whole = reference.attend(case, blocks, np.float32)
    whole = sharded_programs.in_layout({name: whole[name] for name in RESULTS}, sharded)
    lines = []
    for rank, file in enumerate(files):
        shards = pickle.loads(file.read_bytes())
        assert shards.keys() == RESULTS
        actual = {name: x for name, (_, x) in shards.items()}
        expected = {name: whole[name][index] for name, (index, _) in shards.items()}
        lines += [f"{sharded}, rank {rank}: {line}" for line in comparison.faults(actual, expected)]
    return lines


@pytest.mark.parametrize(
    "group", [pytest.param(FIRST, marks=pytest.mark.slow), *map(cases.kernel_variant, OTHERS)]
)
def test_shards_in_several_processes(group, implementation, pytestconfig, tmp_path):
    if implementation == "cuda" and pytestconfig.getoption("--compile-kernels"):
        for sharded in GROUPS[group]:
            step, case = sharded_programs.prepare(sharded, "cuda")
            step.trace(case)
        pytest.skip("its kernels are compiled")

    ranks, address = range(sharded_programs.process_count(group)), free_address()
    module = "-m", sharded_programs.__name__
    commands = [[*module, implementation, group, address, rank, tmp_path] for rank in ranks]
    lines = workers.run_side_by_side(commands, implementation, tmp_path)
    for number, sharded in enumerate(GROUPS[group]):
        files = [sharded_programs.shard_file(tmp_path, number, rank) for rank in ranks]
        lines += shard_faults(sharded, implementation, files)
    judge.report(lines)
