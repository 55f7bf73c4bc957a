"""The verifier proves the tcgen05 scorer, and rejects it with a fault planted. `.ci/run proof`."""

import itertools

import pytest

pytest.importorskip("sentryward")

from jax_msa.kernels.device import tcgen05
from jax_msa.kernels.device.pipeline import Barrier, StageBarriers
from jax_msa.kernels.selection.tcgen05_scoring import Tcgen05Scorer
from tests.cuda.proof import Shape, verify

pytestmark = pytest.mark.slow

SMALLEST = Shape("bf16", channels=64, block_size=64, width=64)
REJECTED = {"not_wellsynced", "potential_race", "invalid_lifecycle", "equivalence_not_proven"}
MISUSES = {"tmem_missing_dealloc", "tmem_dealloc_size_mismatch"}  # Their result is "unsupported".
TO_THE_OTHER_BAND = itertools.cycle([16 << 16, -16 << 16])


@pytest.mark.parametrize(
    "shape",
    [
        Shape("bf16", channels=128, block_size=128, width=128),
        Shape("bf16", channels=256, block_size=64, width=64),
        Shape("f16", channels=64, block_size=128, width=32),
        Shape("e4m3", channels=128, block_size=128, width=64),
    ],
    ids=str,
)
def test_barriers_and_arithmetic_are_proved(shape, tmp_path):
    assert verify(shape, tmp_path, arithmetic=True)["result"] == "verified"


def changed(function, change):
    return lambda *arguments: function(*change(*arguments))


def nothing(*_):
    pass


ORDERING_FAULTS = {
    "buffers are reused early": (StageBarriers, "wait_for_reuse", nothing),
    "products are announced early": (tcgen05, "arrive_when_done", Barrier.arrive_each),
    "nobody waits for data": (Barrier, "wait", nothing),
    "tensor memory is not freed": (tcgen05, "free", nothing),
    "too few columns": (tcgen05, "allocate", changed(tcgen05.allocate, lambda a, n: (a, n // 2))),
    "one accumulator for all": (
        Tcgen05Scorer,
        "_accumulator",
        changed(Tcgen05Scorer._accumulator, lambda scorer, turn: (scorer, turn * 0)),
    ),
}
ARITHMETIC_FAULTS = {
    "a step is repeated": (
        tcgen05,
        "_describe",
        changed(tcgen05._describe, lambda t, i: (t, i & 64)),
    ),
    "the wrong dtype": (tcgen05, "_KINDS", {"bf16": ("f16", 0)}),
    "the wrong band": (
        tcgen05,
        "load",
        changed(tcgen05.load, lambda a, n: (a + next(TO_THE_OTHER_BAND), n)),
    ),
}


@pytest.mark.parametrize("name", [*ORDERING_FAULTS, *ARITHMETIC_FAULTS])
def test_a_planted_fault_is_not_proved(name, monkeypatch, tmp_path):
    monkeypatch.setattr(*(ORDERING_FAULTS | ARITHMETIC_FAULTS)[name])
    report = verify(SMALLEST, tmp_path, arithmetic=name in ARITHMETIC_FAULTS)
    codes = {each["code"] for each in report["diagnostics"]}
    assert report["result"] in REJECTED or codes & MISUSES, (report["result"], codes)


def test_without_a_fault_the_same_shape_is_proved(tmp_path):
    assert verify(SMALLEST, tmp_path, arithmetic=True)["result"] == "verified"
