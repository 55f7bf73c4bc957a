"""Every kernel compiles for every target, within the chip's limits and without spills. No GPU."""

import functools
import itertools
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

import jax_msa
from jax_msa.cuda import support
from jax_msa.cuda.accumulation import merge_candidates
from jax_msa.cuda.runtime import cache, elf, ffi
from jax_msa.cuda.runtime.kernel import Kernel
from jax_msa.primitives import Candidates
from tests.support.configurations import BY_NAME, CONFIGURATIONS, M3, SMALL

pytestmark = pytest.mark.skipif(cache.compiler_version() is None, reason="needs CuTeDSL")

STEP_KERNELS = {"select", "split", "forward", "query_major", "teacher", "student"}
STEP_KERNELS |= {"backward", "index_backward", "index_lse", "combine"}
STEP_KERNELS |= {"merge_lists", "decode", "decode_combine"}
RING_KERNELS = {"merge_candidates", "accumulate", "accumulate_terms", "shared_windows"}
REGISTERS = 64 * 1024
# A thread block's limit, from the CUDA programming guide's table of compute capabilities.
SHARED_KIB = {"sm_90a": 227, "sm_100a": 227, "sm_103a": 227, "sm_120a": 99, "sm_121a": 99}
HEAD256 = BY_NAME["head256"]


class Compiled(NamedTuple):
    name: str
    spilled_bytes: int
    registers: int
    shared_bytes: int


@pytest.fixture
def compile_within_limits(monkeypatch):
    """Traces a function for an architecture, and returns the names of the kernels it launches."""
    compiled, launch = [], ffi.launch

    def record(name, cubin, **options):
        registers, spilled_bytes = elf.resources(cubin)
        facts = spilled_bytes, registers * options["threads"], options["shared_bytes"]
        compiled.append(Compiled(name.removeprefix("msa_"), *facts))
        return launch(name, cubin, **options)

    def compile_within_limits(architecture, configuration, function, length=16384):
        monkeypatch.setattr(support, "architecture", lambda: architecture)
        jax.clear_caches()
        shapes = configuration.shapes(1, length, length)
        jax.jit(function).trace(*(jax.ShapeDtypeStruct(s, configuration.dtype) for s in shapes))
        assert [kernel for kernel in compiled if kernel.spilled_bytes] == []
        assert max(kernel.registers for kernel in compiled) <= REGISTERS
        assert max(kernel.shared_bytes for kernel in compiled) <= 1024 * SHARED_KIB[architecture]
        return {kernel.name for kernel in compiled}

    monkeypatch.setattr(ffi, "launch", record)
    for name in ("JAX_MSA_MATRIX", "JAX_MSA_SHARED_KIB"):
        monkeypatch.delenv(name, raising=False)
    yield compile_within_limits
    jax.clear_caches()


def builds(configurations, *, quick=(), slow=()):
    """Every pair of architecture and configuration that it serves. Most run only with --long."""
    for architecture, configuration in itertools.product(SHARED_KIB, configurations):
        pair = architecture, configuration
        if SHARED_KIB[architecture] > 99 or configuration.head_size <= 128:
            tier = pytest.mark.slow if pair in slow else pytest.mark.long
            yield pytest.param(*pair, marks=() if pair in quick else tier)


def step(operation, results=(0, 1), **options):
    def total(*operands):
        outputs = operation(*operands, implementation="cuda", **options)
        return sum(outputs[index].astype(jnp.float32).sum() for index in results)

    return jax.value_and_grad(total, argnums=range(5))


def training_and_decoding(configuration):
    sparse = step(jax_msa.sparse_attention, **configuration.selection)
    warmup = step(jax_msa.warmup_attention)

    def decode(query, key, value, index_query, index_key):
        operands = query[:, -1:], key, value, index_query[:, -1:], index_key
        return jax_msa.sparse_attention(*operands, implementation="cuda", **configuration.selection)

    return lambda *operands: (sparse(*operands), warmup(*operands), decode(*operands)[0])


@pytest.mark.parametrize(
    ("architecture", "configuration"),
    list(
        builds(
            [M3, SMALL, *CONFIGURATIONS[2:]],
            quick=[("sm_120a", M3), ("sm_90a", SMALL)],  # Other tests need most of SMALL's too.
            slow=[("sm_90a", M3), ("sm_100a", HEAD256)],
        )
    ),
)
def test_training_warm_up_and_decoding_compile(compile_within_limits, architecture, configuration):
    function = training_and_decoding(configuration)
    assert compile_within_limits(architecture, configuration, function) == STEP_KERNELS


@pytest.mark.parametrize(
    ("architecture", "configuration"),
    list(builds([M3, SMALL, *CONFIGURATIONS[2:]], slow=[("sm_90a", SMALL), ("sm_120a", M3)])),
)
def test_a_ring_compiles(compile_within_limits, architecture, configuration):
    parallel = jax_msa.ContextParallel("sequence", "ring", "zigzag", shards_per_step=1)
    sparse = step(jax_msa.sparse_attention, context_parallel=parallel, **configuration.selection)

    def ring(*operands):
        shards = (array.reshape(2, 1, -1, *array.shape[2:]) for array in operands)
        return jax.vmap(sparse, axis_name="sequence")(*shards)

    kernels = compile_within_limits(architecture, configuration, ring)
    assert kernels >= RING_KERNELS
    assert ("sum_teachers" in kernels) == (configuration.kv_heads > configuration.index_heads)


@pytest.mark.parametrize(
    "configuration",
    [SMALL, *(pytest.param(each, marks=pytest.mark.long) for each in CONFIGURATIONS)],
)
def test_a_long_sequence_compiles_for_hopper(compile_within_limits, configuration):
    """It writes partials of dQ, and filters its selection. Elsewhere length changes no kernel."""
    function = step(jax_msa.sparse_attention, **configuration.selection)
    kernels = compile_within_limits("sm_90a", configuration, function, 2**20)
    is_filtered = configuration.index_size == 128 and configuration.top_k_blocks <= 17
    assert (kernels >= {"estimate", "rescore", "rank_shortlist"}) == is_filtered


@pytest.mark.slow
def test_a_cold_compile_takes_under_a_minute(compile_within_limits, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_MSA_CACHE_DIR", str(tmp_path))
    configuration = BY_NAME["group2"]
    began = time.process_time()
    compile_within_limits("sm_90a", configuration, training_and_decoding(configuration))
    assert time.process_time() - began < 60
    assert {path.name.partition("-")[0] for path in tmp_path.iterdir()} >= STEP_KERNELS


@pytest.mark.parametrize(
    ("architecture", "configuration"),
    list(builds([M3, BY_NAME["group6"], HEAD256], slow=[("sm_90a", M3), ("sm_120a", M3)])),
)
def test_options_compile(compile_within_limits, architecture, configuration):
    sparse = functools.partial(step, jax_msa.sparse_attention, **configuration.selection)
    steps = [
        sparse(deterministic=True),
        sparse(results=[0]),
        sparse(selection_dtype=jnp.float8_e4m3fn),
    ]
    compile_within_limits(architecture, configuration, lambda *x: [f(*x) for f in steps])


@pytest.mark.parametrize(
    ("architecture", "configuration"),
    list(builds([M3, HEAD256], slow=[("sm_90a", M3), ("sm_121a", M3)])),
)
def test_selection_compiles_at_the_longest_list_of_each_tile(
    compile_within_limits, architecture, configuration
):
    def select(*operands):
        longest = Candidates(jnp.zeros((1, 63)), jnp.zeros((1, 63), jnp.int32))
        return merge_candidates(longest, longest), [
            jax_msa.select_blocks(*operands[3:], top_k_blocks=count, implementation="cuda")
            for count in (17, 33, 64)
        ]

    compile_within_limits(architecture, configuration, select)


@pytest.mark.parametrize(
    ("architecture", "configuration"),
    [
        ("sm_100a", M3),
        pytest.param("sm_103a", HEAD256, marks=pytest.mark.slow),
        *(pytest.param("sm_100a", each, marks=pytest.mark.long) for each in CONFIGURATIONS[2:]),
    ],
)
def test_tcgen05_serves_the_selection_of_many_queries(
    compile_within_limits, monkeypatch, architecture, configuration
):
    instructions, compiled = [], Kernel._compiled

    def record(kernel, signature):
        instructions.append((kernel.name, kernel.options.get("instruction")))
        return compiled(kernel, signature)

    def select(*operands):
        index_query, index_key = operands[3:]
        options = {"block_size": configuration.block_size, "implementation": "cuda"}
        select = functools.partial(jax_msa.select_blocks, index_key=index_key, **options)
        return [
            *(select(index_query, top_k_blocks=count) for count in (17, 33, 64)),
            select(index_query, selection_dtype=jnp.float8_e4m3fn),
            select(index_query[:, -1:]),
        ]

    monkeypatch.setattr(Kernel, "_compiled", record)
    monkeypatch.setenv("JAX_MSA_MATRIX", "tcgen05")
    compile_within_limits(architecture, configuration, select)
    assert instructions == [*4 * [("select", "tcgen05")], ("select", None), ("merge_lists", None)]


def test_a_matrix_instruction_that_the_target_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("JAX_MSA_MATRIX", "wgmma")
    with pytest.raises(ValueError, match="JAX_MSA_MATRIX is 'wgmma'; sm_100a has mma_sync"):
        support.matrix_instruction("sm_100a")
    monkeypatch.setenv("JAX_MSA_MATRIX", "tcgen05")
    with pytest.raises(ValueError, match="JAX_MSA_MATRIX is 'tcgen05'; sm_120a has mma_sync"):
        support.matrix_instruction("sm_120a")
