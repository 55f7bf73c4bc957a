"""Context parallelism gives the one-device result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import jax_msa
from jax_msa import ContextParallel, unzigzag, zigzag
from jax_msa.core.context_parallel import merging
from jax_msa.core.context_parallel.shards import Shards
from jax_msa.primitives import Candidates
from tests.support import cases
from tests.support.configurations import GROUP4
from tests.support.programs import (
    TINY,
    assert_same,
    context_parallel,
    equations,
    forward,
    jit,
    make_mesh,
    on_vmap_shards,
    one_device,
    place,
    problem,
    problem_for,
    reorder,
    specs_of,
    step,
    with_selection,
)

CASE = problem().replace(sinks=cases.normal(1, TINY.query_heads))


@functools.cache
def expected(operation):
    return jit(one_device(operation))(CASE)


@pytest.mark.parametrize(
    ("operation", "strategy", "layout", "shards"),
    [
        ("sparse", "all_gather", "zigzag", 8),
        ("sparse", "ring", "contiguous", 4),
        pytest.param("sparse", "ring", "zigzag", 8, marks=pytest.mark.long),
        pytest.param("warmup", "all_gather", "contiguous", 4, marks=pytest.mark.long),
        ("warmup", "ring", "zigzag", 2),
    ],
)
def test_shards_give_the_one_device_result(operation, strategy, layout, shards):
    parallel = ContextParallel("sequence", strategy, layout)
    function = context_parallel(operation, make_mesh(sequence=shards), parallel)
    assert_same(jit(step(function))(CASE), expected(operation))


@pytest.mark.parametrize(
    ("strategy", "check_vma"),
    [("all_gather", False), pytest.param("ring", True, marks=pytest.mark.long)],
)
def test_data_head_and_sequence_axes_together(strategy, check_vma):
    mesh, parallel = make_mesh(data=2, heads=2, sequence=2), ContextParallel("sequence", strategy)
    function = context_parallel(
        "sparse", mesh, parallel, check_vma=check_vma, batch="data", heads="heads"
    )
    assert_same(jit(step(function))(CASE), expected("sparse"))


@pytest.mark.parametrize("strategy", ["all_gather", pytest.param("ring", marks=pytest.mark.long)])
def test_two_axes_in_another_order_than_the_meshs(strategy):
    parallel = ContextParallel(("second", "first"), strategy, "zigzag")
    function = context_parallel("sparse", make_mesh(first=3, second=2), parallel)
    assert_same(jit(step(function))(CASE), expected("sparse"))


@pytest.mark.parametrize(
    ("kind", "strategy", "check_vma"),
    [
        (AxisType.Explicit, "all_gather", False),
        pytest.param(AxisType.Explicit, "ring", True, marks=pytest.mark.long),
        (AxisType.Auto, "all_gather", True),
        pytest.param(AxisType.Auto, "ring", False, marks=pytest.mark.long),
    ],
)
def test_a_shard_map_of_the_sequence_alone(kind, strategy, check_vma):
    mesh = make_mesh(kind, data=2, heads=2, sequence=2)
    parallel, tokens = ContextParallel("sequence", strategy, "zigzag"), jax.P(None, "sequence")
    function = jax.shard_map(
        with_selection(forward(context_parallel=parallel), context_parallel=parallel),
        in_specs=(specs_of(CASE, sequence="sequence"),),
        out_specs=tokens,
        axis_names={"sequence"},
        check_vma=check_vma,
    )
    case = place(
        reorder(zigzag, CASE, parallel, 2), mesh, specs_of(CASE, "data", "sequence", "heads")
    )
    with jax.set_mesh(mesh):
        results = jax.device_get(jit(step(function))(case))
    assert_same(reorder(unzigzag, results, parallel, 2), expected("sparse"))


@pytest.mark.parametrize(
    ("operation", "strategy", "layout", "implementation"),
    [
        pytest.param("sparse", "ring", "contiguous", "xla", marks=pytest.mark.long),
        ("warmup", "all_gather", "zigzag", "xla"),
        pytest.param("sparse", "ring", "zigzag", "cuda", marks=pytest.mark.gpu),
        pytest.param("sparse", "all_gather", "zigzag", "cuda", marks=pytest.mark.gpu),
        pytest.param("warmup", "ring", "zigzag", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_shards_on_a_vmap_axis(operation, strategy, layout, implementation):
    case, parallel = problem_for(implementation), ContextParallel("sequence", strategy, layout)
    function = forward(operation, implementation, context_parallel=parallel)
    if operation == "sparse":
        function = with_selection(function, implementation, context_parallel=parallel)
    actual = jit(step(on_vmap_shards(function, parallel, 4)))(case)
    assert_same(actual, jit(one_device(operation, implementation))(case))


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["all_gather", "ring"])
def test_kernels_in_a_one_device_mesh(strategy):
    case, parallel = problem(GROUP4), ContextParallel("sequence", strategy, "zigzag")
    function = context_parallel("sparse", make_mesh(sequence=1), parallel, "cuda")
    assert_same(jit(step(function))(case), jit(one_device("sparse", "cuda"))(case))


def test_given_blocks_an_offset_and_an_unwritten_tail_on_a_ring():
    case = cases.draw(TINY, 2, 32, 96, segment_ids=CASE.segment_ids)
    blocks = cases.random_indices(case.replace(query_offset=np.array([40, 40])))
    blocks[..., 0] = 0
    case = cases.as_block_sparse(case, blocks)
    case.key[:, 72:] = case.value[:, 72:] = np.nan
    parallel = ContextParallel("sequence", "ring")

    def function(case, **options):
        return forward("block_sparse", **options)(case.replace(query_offset=40))

    sharded = jax.shard_map(
        functools.partial(function, context_parallel=parallel),
        mesh=make_mesh(sequence=4),
        in_specs=jax.P(None, "sequence"),
        out_specs=jax.P(None, "sequence"),
    )
    assert_same(jit(step(sharded))(case), jit(step(function))(case))


def test_a_scan_of_layers_round_a_shard_map():
    """MaxText's form. JAX moves what no layer changes into a `shard_map` of its own."""
    x, tokens = cases.normal(0, (1, 32, 1, 4)), jax.P(None, "sequence")

    def layer(x, parallel=None):
        options = {"top_k_blocks": 2, "block_size": 4, "context_parallel": parallel}
        return jax_msa.sparse_attention(x, x, x, x, x, implementation="xla", **options)[0]

    def gradient(layer):
        return jax.grad(lambda x: jax.lax.fori_loop(0, 2, lambda _, x: layer(x), x).var())

    sharded = jax.shard_map(
        functools.partial(layer, parallel=ContextParallel("sequence")),
        mesh=make_mesh(sequence=2),
        in_specs=tokens,
        out_specs=tokens,
    )
    traced = jit(gradient(sharded)).trace(x)
    shard_maps = [e for e in equations(traced.jaxpr.jaxpr) if e.primitive.name == "shard_map"]
    # Compiling would end in a segmentation fault on an empty array between two of them.
    assert min(each.aval.size for equation in shard_maps for each in equation.invars) > 0
    np.testing.assert_allclose(traced.lower().compile()(x), jit(gradient(layer))(x), atol=1e-6)


@pytest.mark.parametrize("count", [3, 70])
def test_merged_candidates_are_the_best_distinct_blocks(count):
    """With few distinct scores, so that ties and blocks in both lists are common."""
    rng = np.random.default_rng(0)

    def best(scores):
        order = np.argsort(-scores, stable=True)[:, :count]
        kept = np.take_along_axis(scores, order, -1)
        return Candidates(kept, np.where(kept == -np.inf, -1, order).astype(np.int32))

    scores = rng.integers(-2, 3, (2, 50, 2 * count)).astype(np.float32)
    scores[rng.random(scores.shape) < rng.random((50, 1))] = -np.inf
    merged = jit(merging.candidates)(*map(best, scores))
    jax.tree.map(np.testing.assert_array_equal, merged, best(scores.max(axis=0)))


@pytest.mark.parametrize("strategy", ["all_gather", pytest.param("ring", marks=pytest.mark.long)])
def test_the_layer_on_zigzag_shards(strategy):
    sizes = {"in_features": 16, "num_heads": 4, "num_kv_heads": 2, "head_dim": 8}
    layer = jax_msa.SparseAttention(**sizes, top_k_blocks=3, block_size=10, rngs=nnx.Rngs(0))
    graph, weights = nnx.split(layer)
    x, d_y = (cases.normal(seed, (*CASE.d_loss.shape, 16)) for seed in (0, 1))
    tokens = x, CASE.segment_ids, d_y, CASE.d_loss

    def objective(weights, tokens, parallel=None):
        x, segment_ids, d_y, d_loss = tokens
        y, loss = nnx.merge(graph, weights)(x, segment_ids=segment_ids, context_parallel=parallel)
        return jnp.sum(y * d_y) + jnp.sum(loss * d_loss)

    @jax.shard_map(
        mesh=make_mesh(sequence=4), in_specs=(jax.P(), jax.P(None, "sequence")), out_specs=jax.P()
    )
    def sharded(weights, tokens):
        parallel = ContextParallel("sequence", strategy, "zigzag")
        return jax.lax.psum(objective(weights, tokens, parallel), "sequence")

    actual = jit(jax.value_and_grad(sharded))(weights, [zigzag(each, 4) for each in tokens])
    wanted = jit(jax.value_and_grad(objective))(weights, tokens)
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4 * np.abs(other).max())


@pytest.mark.parametrize("shards", [2, 4, 8, 128])
def test_zigzag_balances_the_work(shards):
    length = 2**20

    def imbalance(layout, most_keys):
        parallel = ContextParallel("sequence", layout=layout)
        numbers = jax.vmap(
            lambda: Shards.of(parallel, ()).token_numbers(length // shards),
            axis_name="sequence",
            axis_size=shards,
        )()
        work = np.minimum(np.asarray(numbers, np.int64) + 1, most_keys).sum(axis=1)
        return work.max() / work.mean()

    assert imbalance("zigzag", length) < 1.05  # selection and warm-up
    assert imbalance("zigzag", 16 * 128) < 1.05  # sparse attention
    assert imbalance("contiguous", length) > 1.45


def test_zigzag_gives_each_shard_an_early_and_a_late_piece():
    x = np.arange(12)
    np.testing.assert_array_equal(zigzag(x, 3, axis=0), [0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7])
    np.testing.assert_array_equal(unzigzag(zigzag(x[None], 3), 3, axis=-1), x[None])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_zigzag_keeps_the_sharding_of_a_sharded_sequence(kind):
    x = np.arange(32).reshape(2, 16)
    placed = place(x, make_mesh(kind, data=2, sequence=4), jax.P("data", "sequence"))
    reordered = zigzag(placed, 4)
    np.testing.assert_array_equal(reordered, zigzag(x, 4))
    np.testing.assert_array_equal(unzigzag(reordered, 4), x)
    assert jax.typeof(reordered) == jax.typeof(placed)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ContextParallel("x", strategy="tree"), ValueError, "strategy is 'tree'"),
        (lambda: ContextParallel("x", layout="striped"), ValueError, "layout is 'striped'"),
        (lambda: ContextParallel(["x"]), TypeError, "axis_name"),
        (lambda: ContextParallel(("x", "x")), ValueError, "each only once"),
        (lambda: ContextParallel(("x", "y"), gather_axis="y"), ValueError, "strategy='ring'"),
        (lambda: ContextParallel(("x", "y"), "ring", gather_axis="x"), ValueError, "must end"),
        (
            lambda: ContextParallel("x", "ring", shards_per_step=0),
            ValueError,
            "per_step must be at least 1",
        ),
        (
            lambda: ContextParallel("x", "ring", shards_per_step=2.0),
            TypeError,
            "per_step must be an int",
        ),
        (
            lambda: ContextParallel("x", "ring", gather_axis="x", shards_per_step=2),
            ValueError,
            "pass one",
        ),
        (lambda: forward(context_parallel=ContextParallel("x"))(CASE), ValueError, "no mesh"),
        (lambda: zigzag(np.ones((1, 10)), 2), ValueError, "length 10.*multiple of 2 \\* shards"),
        (lambda: zigzag(np.ones(8), 2), ValueError, "axis is 1"),
        (lambda: unzigzag(np.ones((1, 8)), 0), ValueError, "shards must be at least 1"),
        (lambda: forward(context_parallel="x")(CASE), TypeError, "ContextParallel"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("length", "layout", "message"),
    [(3, "zigzag", "a shard holds 3 tokens"), (2**23 + 1, "contiguous", "limit is 2\\*\\*24")],
)
def test_bad_shard_lengths(length, layout, message):
    parallel = ContextParallel("sequence", layout=layout)
    select = functools.partial(jax_msa.select_blocks, context_parallel=parallel)
    index = jax.ShapeDtypeStruct((2, 1, length, 1, 4), jnp.float32)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(jax.vmap(select, axis_name="sequence"), index, index)
