"""Which build each GPU gets, and the tiles and scratch that follow from it. Compiles nothing."""

import itertools
import types

import jax
import jax.numpy as jnp
import pytest

from jax_msa.cuda import support, tuning
from jax_msa.cuda.key_major.plan import Plan
from jax_msa.kernels.key_major import tiles

GIB = 2**30


@pytest.fixture
def use_gpu(monkeypatch):
    def use_gpu(capability, memory_stats=None):
        gpu = types.SimpleNamespace(
            compute_capability=capability, device_kind="A GPU", memory_stats=lambda: memory_stats
        )
        monkeypatch.setattr(support, "nvidia_gpu", lambda: gpu)

    for name in ("JAX_MSA_MATRIX", "JAX_MSA_SHARED_KIB"):
        monkeypatch.delenv(name, raising=False)
    return use_gpu


def obstacle(head_size):
    return support.machine_obstacle() or support.problem_obstacle(
        dtype=jnp.bfloat16, head_sizes={"query": head_size}, block_size=128, group=16, selected=16
    )


@pytest.mark.parametrize(
    ("capability", "build", "serves_256"),
    [
        ("9.0", "sm_90a, wgmma", True),
        ("10.0", "sm_100a, mma_sync", True),
        ("10.3", "sm_103a, mma_sync", True),
        ("12.0", "sm_120a, mma_sync, 99 KiB", False),
        ("12.1", "sm_121a, mma_sync, 99 KiB", False),
    ],
)
def test_each_gpu_gets_its_build(use_gpu, capability, build, serves_256):
    use_gpu(capability)
    assert str(support.target()) == build
    assert obstacle(64) is obstacle(128) is None
    refusal = "query has head size 256, which does not fit in 99 KiB of shared memory"
    assert obstacle(256) == (None if serves_256 else refusal)


def test_a_gpu_can_take_a_smaller_budget_but_not_a_larger(use_gpu, monkeypatch):
    use_gpu("9.0")
    monkeypatch.setenv("JAX_MSA_SHARED_KIB", "99")
    assert support.target().shared_bytes == 99 * 1024
    use_gpu("12.0")
    monkeypatch.setenv("JAX_MSA_SHARED_KIB", "227")
    with pytest.raises(ValueError, match="JAX_MSA_SHARED_KIB is '227'; sm_120a takes 99"):
        support.target()


@pytest.mark.parametrize(
    ("memory_stats", "scratch"),
    [
        ({"bytes_limit": 60 * GIB}, 2 * GIB),
        ({"bytes_limit": 24 * GIB}, GIB),
        ({"bytes_limit": 6 * GIB}, GIB // 4),
        (None, 2 * GIB),
    ],
)
def test_a_round_follows_the_gpus_memory(use_gpu, memory_stats, scratch):
    use_gpu("12.0", memory_stats)
    query = jax.ShapeDtypeStruct((1, 2**17, 64, 128), jnp.bfloat16)
    plan = Plan.make(query, 2**17, 4, 16, 128, tuning.BACKWARD_EDGES)
    assert plan.round_spans * plan.span_bytes == scratch


@pytest.mark.parametrize("kib", support.HEAD_SIZES)
def test_every_supported_shape_has_tiles_whose_barriers_skip_no_phase(kib):
    budget, sizes = 1024 * kib, support.HEAD_SIZES[kib]
    groups = range(1, support.MAX_GROUP + 1)
    for size, index_size, block, group in itertools.product(
        sizes, sizes, support.BLOCK_SIZES, groups
    ):
        window = tiles.gradient_window(block, size, index_size, budget)
        assert block // window in (1, 2)
        for tiling in [
            tiles.Tiling(tiles.FORWARD, size, block, group),
            *(tiles.Tiling(tiles.TEACHER, size, keys, group) for keys in (block, window)),
            tiles.Tiling(tiles.BACKWARD, size, window, group),
            tiles.Tiling(tiles.INDEX_LSE, index_size, block, 1),
            tiles.Tiling(tiles.STUDENT, index_size, block, 1),
            tiles.Tiling(tiles.INDEX_BACKWARD, index_size, window, 1),
        ]:
            schedule = tiling.schedule(budget)
            assert schedule is not None, tiling
            assert schedule.stages % schedule.gatherers == schedule.stages % schedule.stride == 0
            assert schedule.gatherers <= 3, "the producer's fourth warp loads the keys"


def test_hopper_keeps_the_tuned_schedules_at_head_size_128():
    for needs in vars(tiles).values():
        if isinstance(needs, tiles.Needs):
            schedule = tiles.Tiling(needs, 128, 128, 16).schedule(227 * 1024)
            assert (schedule.stages, schedule.key_buffers) == (needs.stages, needs.key_buffers)
            assert schedule.consumers == (needs.consumers or 2)
