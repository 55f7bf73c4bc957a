"""The ring: its groups of shards, and what it holds and sends."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType

from jax_msa import ContextParallel, warmup_attention
from tests.support import cases
from tests.support.configurations import GROUP4
from tests.support.programs import (
    TINY,
    assert_same,
    collectives,
    context_parallel,
    equations,
    forward,
    jit,
    make_mesh,
    on_vmap_shards,
    one_device,
    step,
    subjaxprs,
    with_selection,
)

# On 8 zigzag shards a run has 6 tokens: two blocks of ALIGNED, and less than one of TINY.
ALIGNED = TINY._replace(block_size=3)
ROWS = cases.documents([96], [8, 4, 1, 34, 2, 47])
PACKED = cases.draw(TINY, 2, 96, segment_ids=ROWS)


@functools.cache
def expected():
    return jit(one_device("sparse"))(PACKED)


def ring(axis_name="sequence", layout="zigzag", **options):
    return ContextParallel(axis_name, "ring", layout, **options)


@pytest.mark.parametrize(
    ("parallel", "sizes"),
    [
        pytest.param(ring(shards_per_step=2), {"sequence": 8}, marks=pytest.mark.slow),
        (ring(("nodes", "gpus"), gather_axis="gpus"), {"gpus": 4, "nodes": 2}),
        pytest.param(ring(shards_per_step=1), {"sequence": 8}, marks=pytest.mark.long),
        pytest.param(
            ring(("b", "a"), "contiguous", shards_per_step=2),
            {"a": 3, "b": 2},
            marks=pytest.mark.long,
        ),
    ],
    ids=["pairs", "gather_axis", "single_shards", "groups_across_axes"],
)
def test_groups_give_the_one_device_result(parallel, sizes):
    function = context_parallel("sparse", make_mesh(**sizes), parallel)
    assert_same(jit(step(function))(PACKED), expected())


@pytest.mark.kernel_variant
@pytest.mark.parametrize("packed", [False, True])
def test_groups_on_a_vmap_axis(implementation, packed):
    configuration = GROUP4 if implementation == "cuda" else ALIGNED
    length = 16 * configuration.block_size
    ids = cases.documents([length], [7, length // 2, 1, length // 2 - 8]) if packed else None
    case, options = cases.draw(configuration, 2, length, segment_ids=ids), {}
    options["context_parallel"] = parallel = ring(shards_per_step=2)
    function = forward("sparse", implementation, **options)
    function = on_vmap_shards(with_selection(function, implementation, **options), parallel, 8)
    assert_same(jit(step(function))(case), jit(one_device("sparse", implementation))(case))


def test_shards_per_step_must_divide_the_shards():
    function = context_parallel("sparse", make_mesh(sequence=4), ring(shards_per_step=3))
    with pytest.raises(ValueError, match=r"shards_per_step is 3.*number of shards, 4"):
        jax.eval_shape(function, PACKED)


def test_the_default_steps_allow_a_symbolic_batch():
    (batch,) = jax.export.symbolic_shape("batch")
    sizes = (5, 8), (1, 8), (1, 8), (1, 2), (1, 2)  # No whole number of shards fills the budget.
    operands = [jax.ShapeDtypeStruct((batch, 64, *each), jnp.float32) for each in sizes]
    function = functools.partial(warmup_attention, context_parallel=ring())
    specs = dict.fromkeys(("in_specs", "out_specs"), jax.P(None, "sequence"))
    out, _ = jax.eval_shape(jax.shard_map(function, mesh=make_mesh(sequence=8), **specs), *operands)
    assert out.shape == operands[0].shape


def abstract_case(configuration, length, sharding=None):
    shapes = configuration.shapes(1, length, length)
    arrays = [jax.ShapeDtypeStruct(s, configuration.dtype, sharding=sharding) for s in shapes]
    d_loss = jax.ShapeDtypeStruct((1, length), jnp.float32, sharding=sharding)
    return cases.Case(configuration, *arrays, arrays[0], d_loss)


def traced_step(configuration, length, parallel, shards):
    mesh = AbstractMesh((shards,), ("sequence",), (AxisType.Auto,))
    tokens = jax.P(None, "sequence")
    function = step(forward(context_parallel=parallel))
    sharded = jax.shard_map(function, mesh=mesh, in_specs=tokens, out_specs=tokens)
    return jax.make_jaxpr(sharded)(abstract_case(configuration, length)).jaxpr


def count_equations(jaxpr, matches):
    """How many matching equations run, counting each step of a scan."""

    def inside(equation):
        once = sum(count_equations(each, matches) for each in subjaxprs(equation))
        return once * equation.params.get("length", 1)

    return sum(1 if matches(each) else inside(each) for each in jaxpr.eqns)


@pytest.mark.parametrize(("shards", "forward_calls", "backward_calls"), [(8, 1, 8), (32, 4, 16)])
def test_a_ring_passes_over_its_queries_far_less_often_than_it_has_runs(
    shards, forward_calls, backward_calls
):
    small = GROUP4._replace(query_heads=16, kv_heads=2, index_heads=4, top_k_blocks=16)
    jaxpr = traced_step(small, 2**17, ring(), shards)

    def calls(primitive):
        scope = f"jax_msa.{primitive}"
        return count_equations(
            jaxpr, lambda e: e.primitive.name == "while" and scope in str(e.source_info.name_stack)
        )

    assert (calls("attend"), calls("gradients")) == (forward_calls, backward_calls)


def test_keys_make_no_transfer_after_their_last_visit():
    jaxpr = traced_step(GROUP4, 2**13, ring(shards_per_step=2), 8)

    def transfers(dtype):
        shape = 1, 2**10, GROUP4.kv_heads, 128

        def matches(equation):
            sent = equation.primitive.name == "ppermute" and equation.invars[0].aval
            return sent and (sent.shape, sent.dtype) == (shape, dtype)

        return count_equations(jaxpr, matches)

    # Keys and values move forward and backward, and keys for the loss, on three of four steps.
    assert transfers(GROUP4.dtype) == 5 * 3
    assert transfers(jnp.float32) == 2 * 4  # Their gradients make a fourth, which takes them home.


def test_no_transfer_waits_for_what_its_step_computes():
    """So XLA is free to overlap the two. The jnp primitives are recognised by their loops."""
    transfers = {"ppermute", "all_gather", "reduce_scatter"}
    bodies = [
        jaxpr
        for equation in equations(traced_step(GROUP4, 2**13, ring(shards_per_step=2), 8))
        if equation.primitive.name == "scan"
        for jaxpr in subjaxprs(equation)
        if any(each.primitive.name in transfers for each in jaxpr.eqns)
    ]
    assert len(bodies) == 5
    for body in bodies:
        computed = set()
        for equation in body.eqns:
            waits = any(id(each) in computed for each in equation.invars)
            assert not (waits and equation.primitive.name in transfers)
            inner = (each for jaxpr in subjaxprs(equation) for each in equations(jaxpr))
            if waits or any(each.primitive.name == "while" for each in inner):
                computed |= set(map(id, equation.outvars))
        assert computed


@functools.cache
def compiled_step(parallel, shards):
    """A step of 64K tokens, compiled and never run."""
    configuration = GROUP4._replace(dtype=jnp.float32, query_heads=4, kv_heads=4)
    mesh, spec = make_mesh(sequence=shards), jax.P(None, "sequence")
    case = abstract_case(configuration, 65536, jax.NamedSharding(mesh, spec))
    function = step(forward(context_parallel=parallel))
    sharded = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)
    return jit(sharded).lower(case).compile()


RING, ALL_GATHER = ring(layout="contiguous"), ContextParallel("sequence")


def test_the_rings_memory_falls_with_the_shard_count():
    def workspace(parallel, shards):
        return compiled_step(parallel, shards).memory_analysis().temp_size_in_bytes

    assert workspace(RING, 8) < 0.55 * workspace(RING, 4)
    assert workspace(RING, 8) < 0.5 * workspace(ALL_GATHER, 8)


def test_each_strategy_uses_its_own_collectives():
    """With as many KV heads as query heads, a ring's step has room for one shard."""
    single = compiled_step(RING, 8)
    assert collectives(single) == {"collective-permute"}
    assert not re.search(r"\[[\d,]*\b65536,\d+,128\]", single.as_text())
    assert collectives(compiled_step(ALL_GATHER, 8)) == {"all-gather", "reduce-scatter"}
