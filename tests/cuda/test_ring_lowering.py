"""The kernels' ring, as far as can be seen with no GPU."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.interpreters import partial_eval
from jax.sharding import AxisType

from jax_msa import ContextParallel
from jax_msa.cuda import accumulation
from jax_msa.primitives import LossCotangent, OutputCotangent, Route, Visibility
from tests.cuda.test_lowering import CASE, hopper, lower, pytestmark  # noqa: F401
from tests.support import cases, programs
from tests.support.configurations import BY_NAME
from tests.support.programs import equations, forward, make_mesh, place, specs_of, step

RING = ContextParallel("sequence", "ring", "zigzag", shards_per_step=1)
TOKENS = jax.P(None, "sequence")
ACCUMULATING = "merge_candidates", "accumulate", "accumulate_terms", "shared_windows"


def assert_accumulates(text):
    assert all(f'"msa_{name}"' in text for name in ACCUMULATING)
    assert "msa_combine" not in text
    assert "msa_query_major" not in text


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct((1, *shape), dtype)


@pytest.mark.parametrize("primitive", ["attend", "index_lse", "loss_terms", "gradients"])
def test_a_visit_leaves_xla_no_pass_over_the_queries(primitive):
    """Outside the kernels, all that a visit makes for each token is dQ's scale in each branch."""
    tokens, keys, configuration = 2**20, 128, BY_NAME["shared_index"]
    shapes = configuration.shapes(1, tokens, keys)
    query, key, value, *index = (jax.ShapeDtypeStruct(each, jnp.bfloat16) for each in shapes)
    lse, by_index_head = array(tokens, configuration.query_heads), array(tokens, 2)
    cotangents = OutputCotangent(value, query, lse), LossCotangent(*index, *[by_index_head] * 2)
    static, operands = {
        "attend": ((128, 1.0), (query, key, value)),
        "index_lse": ((128, 1.0), index),
        "loss_terms": ((128, 1.0, 1.0), (query, key, lse, *index)),
        "gradients": ((128, 1.0, 1.0, False), (query, key, lse, *cotangents)),
    }[primitive]
    accumulator = accumulation.ACCUMULATORS[primitive](*static)
    integers = functools.partial(array, dtype=jnp.int32)
    visibility = Visibility(integers(tokens), integers(tokens))
    route = Route(integers(8), integers(8), visits=8, run_length=keys)
    state = jax.eval_shape(accumulator.start, operands, integers(tokens, 2, 4), visibility, route)
    jaxpr = jax.make_jaxpr(accumulator.visit)(operands, visibility, *state, integers()).jaxpr
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    large = sorted(
        (equation.primitive.name, each.aval.size)
        for equation in equations(jaxpr)
        for each in equation.outvars
        if each.aval.size >= tokens
    )
    assert "ffi_call" in dict(large)
    passes = [each for each in large if each[0] not in ("ffi_call", "reshape", "while", "scan")]
    assert passes == []


@pytest.mark.slow
def test_the_default_accumulates_on_a_gpu_and_gives_the_same_elsewhere():
    function = programs.with_selection(
        forward(implementation=None, context_parallel=RING), None, context_parallel=RING
    )
    function = step(programs.on_vmap_shards(function, RING, 2))
    assert_accumulates(lower(function))
    expected = programs.jit(programs.one_device("sparse"))(CASE)
    programs.assert_same(programs.jit(function)(CASE), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "in_shard_map"),
    [(AxisType.Explicit, False), (AxisType.Explicit, True), (AxisType.Auto, True)],
)
def test_the_lists_are_split_with_the_batch_and_the_heads(kind, in_shard_map):
    mesh = make_mesh(kind, data=2, heads=2, sequence=2)
    function = forward(implementation=None, context_parallel=RING)
    if in_shard_map:
        specs = {"in_specs": TOKENS, "out_specs": TOKENS, "axis_names": {"sequence"}}
        function = jax.shard_map(function, **specs)
    with jax.set_mesh(mesh):
        text = lower(step(function), place(CASE, mesh, specs_of(CASE, "data", "sequence", "heads")))
    assert_accumulates(text)
    launches = [line for line in text.splitlines() if '"msa_shared_windows"' in line]
    assert all(line.count("tensor<1x512x8x136xf32>") == 2 for line in launches)


@pytest.mark.slow
def test_a_ring_under_vmap_lowers_on_a_mesh_with_auto_axes():
    """XLA's partitioner takes each step as a function, which must close over no constant array."""
    mesh = make_mesh(AxisType.Auto, data=2, heads=2)
    function = programs.on_vmap_shards(forward(implementation=None, context_parallel=RING), RING, 2)
    with jax.set_mesh(mesh):
        text = lower(step(function), place(CASE, mesh, specs_of(CASE, "data", None, "heads")))
    assert "CustomSPMDPartitioning" in text


@pytest.mark.slow
def test_heads_that_share_a_selection_and_may_be_split_are_merged_instead():
    case = cases.as_block_sparse(CASE, cases.random_indices(CASE)[:, :, :1])
    mesh = make_mesh(AxisType.Explicit, heads=2, sequence=2)
    specs = {"in_specs": TOKENS, "out_specs": TOKENS, "axis_names": {"sequence"}}
    function = jax.shard_map(forward("block_sparse", "cuda", context_parallel=RING), **specs)
    with jax.set_mesh(mesh):
        text = lower(function, place(case, mesh, specs_of(case, None, "sequence", "heads")))
    assert "msa_query_major" in text
    assert "msa_accumulate" not in text
