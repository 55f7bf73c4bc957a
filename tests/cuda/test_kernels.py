"""Every kernel compiles for every target, within the chip's limits and without spills. No GPU."""

import functools
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

import jax_msa
from jax_msa.cuda import support
from jax_msa.cuda.runtime import cache, elf, ffi
from tests.support.configurations import BY_NAME, CONFIGURATIONS, M3, SMALL

pytestmark = pytest.mark.skipif(cache.compiler_version() is None, reason="needs CuTeDSL")

STEP_KERNELS = {"select", "split", "forward", "query_major", "teacher", "student"}
STEP_KERNELS |= {"backward", "index_backward", "combine"}
REGISTERS = 64 * 1024
SHARED_BYTES = 227 * 1024  # Hopper's limit for a thread block, and Blackwell's.


class Compiled(NamedTuple):
    name: str
    spilled_bytes: int
    registers: int
    shared_bytes: int


@pytest.fixture(params=support.ARCHITECTURES.values())
def compile_for(request, monkeypatch):
    """Traces a function for each architecture, and returns the kernels that it launches."""
    compiled, launch = [], ffi.launch

    def record(name, cubin, **options):
        registers, spilled_bytes = elf.resources(cubin)
        facts = spilled_bytes, registers * options["threads"], options["shared_bytes"]
        compiled.append(Compiled(name.removeprefix("msa_"), *facts))
        return launch(name, cubin, **options)

    def compile_for(configuration, function):
        monkeypatch.setattr(support, "architecture", lambda: request.param)
        monkeypatch.setattr(ffi, "launch", record)
        monkeypatch.delenv("JAX_MSA_MATRIX", raising=False)
        jax.clear_caches()
        shapes = configuration.shapes(1, 16384, 16384)
        jax.jit(function).trace(*(jax.ShapeDtypeStruct(s, configuration.dtype) for s in shapes))
        return compiled

    yield compile_for
    jax.clear_caches()


def step(operation, results=(0, 1), **options):
    def total(*operands):
        outputs = operation(*operands, implementation="cuda", **options)
        return sum(outputs[index].astype(jnp.float32).sum() for index in results)

    return jax.value_and_grad(total, argnums=range(5))


def both_steps(configuration):
    sparse = step(jax_msa.sparse_attention, **configuration.selection)
    warmup = step(jax_msa.warmup_attention)
    return lambda *operands: (sparse(*operands), warmup(*operands))


def check_limits(kernels):
    assert [kernel for kernel in kernels if kernel.spilled_bytes] == []
    assert max(kernel.registers for kernel in kernels) <= REGISTERS
    assert max(kernel.shared_bytes for kernel in kernels) <= SHARED_BYTES


@pytest.mark.parametrize("configuration", [M3, SMALL, *CONFIGURATIONS[2:]])
def test_training_steps_compile_in_a_minute(compile_for, configuration):
    began = time.process_time()
    kernels = compile_for(configuration, both_steps(configuration))
    assert time.process_time() - began < 60
    assert {kernel.name for kernel in kernels} == STEP_KERNELS
    check_limits(kernels)


def test_a_cold_compile_takes_under_a_minute(compile_for, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_MSA_CACHE_DIR", str(tmp_path))
    configuration = BY_NAME["group2"]  # Its `backward` is built twice, the second time frugally.
    began = time.process_time()
    compile_for(configuration, both_steps(configuration))
    assert time.process_time() - began < 60
    assert {path.name.partition("-")[0] for path in tmp_path.iterdir()} >= STEP_KERNELS


@pytest.mark.parametrize("configuration", [M3, BY_NAME["group6"]])
def test_options_compile(compile_for, configuration):
    sparse = functools.partial(step, jax_msa.sparse_attention, **configuration.selection)
    steps = [
        sparse(deterministic=True),
        sparse(results=[0]),
        sparse(selection_dtype=jnp.float8_e4m3fn),
    ]
    check_limits(compile_for(configuration, lambda *x: [f(*x) for f in steps]))


def test_selection_compiles_at_the_longest_list_of_each_tile(compile_for):
    def select(*operands):
        return [
            jax_msa.select_blocks(*operands[3:], top_k_blocks=count, implementation="cuda")
            for count in (17, 33, 64)
        ]

    check_limits(compile_for(M3, select))


def test_a_matrix_instruction_that_the_target_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("JAX_MSA_MATRIX", "wgmma")
    with pytest.raises(ValueError, match="JAX_MSA_MATRIX is 'wgmma'; sm_100a has mma_sync"):
        support.matrix_instruction("sm_100a")
