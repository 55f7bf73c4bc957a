"""`context_parallel` with no `shard_map`: whole arrays on auto and explicit meshes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import jax_msa
from jax_msa import ContextParallel, unzigzag, zigzag
from tests.support import cases
from tests.support.programs import (
    TINY,
    assert_same,
    forward,
    jit,
    make_mesh,
    one_device,
    place,
    problem,
    reorder,
    scanned_layers,
    specs_of,
    step,
)

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
KINDS = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=lambda kind: kind.name)
CASE = problem(TINY._replace(block_size=6)).replace(sinks=cases.normal(1, TINY.query_heads))
GATHER = ContextParallel("sequence", layout="zigzag")
RING = ContextParallel("sequence", "ring", "zigzag", shards_per_step=1)


@functools.cache
def expected(operation="sparse"):
    return jit(one_device(operation))(CASE)


def run(function, mesh, parallel, specs, case=CASE):
    """The results in their true order, and the compiled program."""
    shards = mesh.shape["sequence"]
    case = place(reorder(zigzag, case, parallel, shards), mesh, specs)
    with jax.set_mesh(mesh):
        compiled = jit(function).lower(case).compile()
    results = compiled(case)
    if specs.query[1]:
        assert results["out"].sharding.is_equivalent_to(case.query.sharding, 4)
    return reorder(unzigzag, jax.device_get(results), parallel, shards), compiled


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "operation", "parallel"),
    [
        (AUTO, "sparse", RING),
        (EXPLICIT, "sparse", GATHER),
        long(AUTO, "warmup", ContextParallel("sequence")),
        long(EXPLICIT, "sparse", RING),
        long((EXPLICIT, AUTO, EXPLICIT), "sparse", RING),
        slow((AUTO, EXPLICIT, AUTO), "sparse", GATHER),
    ],
)
def test_heads_sequence_and_batch_sharded_together(kind, operation, parallel):
    mesh = make_mesh(kind, data=2, sequence=2, heads=2)
    function = one_device(operation, context_parallel=parallel)
    results, compiled = run(function, mesh, parallel, specs_of(CASE, "data", "sequence", "heads"))
    assert_same(results, expected(operation))
    # Keys move within their own batch row and heads, and queries never do.
    gathered = re.findall(r"= f32\[([\d,]+)\]\S* all-gather", compiled.as_text())
    assert set(gathered) <= {"1,48,2,8", "1,48,1,4"}
    assert " all-to-all(" not in compiled.as_text()


@pytest.mark.parametrize("kind", [long(AUTO), slow(EXPLICIT)], ids=lambda kind: kind.name)
def test_groups_of_shards_in_scanned_and_rematerialised_layers(kind):
    parallel = ContextParallel("sequence", "ring", "zigzag", shards_per_step=2)

    def layers(**options):
        return step(scanned_layers(forward(**options), jax_msa.save_selection))

    mesh, specs = make_mesh(kind, data=2, sequence=4), specs_of(CASE, "data", "sequence")
    results, _ = run(layers(context_parallel=parallel), mesh, parallel, specs)
    assert_same(results, jit(layers())(CASE))


@pytest.mark.parametrize("data", [1, 2])
@pytest.mark.parametrize(
    "parallel", [GATHER, ContextParallel("sequence", "ring", "zigzag", shards_per_step=2)]
)
def test_gradients_beside_an_explicit_axis_that_splits_nothing(parallel, data):
    mesh = make_mesh(EXPLICIT, data=data, sequence=4)
    case = place(CASE, mesh, specs_of(CASE, sequence="sequence"))
    with jax.set_mesh(mesh):
        lowered = jax.jit(step(forward(context_parallel=parallel))).lower(case)
    assert "reduce_scatter" in lowered.as_text()


@KINDS
def test_arrays_that_are_not_yet_sharded(kind):
    function = forward(context_parallel=GATHER)
    results, _ = run(function, make_mesh(kind, sequence=4), GATHER, specs_of(CASE))
    assert_same(results, {name: expected()[name] for name in results})


@KINDS
@pytest.mark.parametrize("axes", ["one", ("one", "sequence")], ids=["alone", "beside_another"])
def test_an_axis_of_size_one_that_jax_leaves_out_of_types(kind, axes):
    """MaxText sets this option, and has a dozen such axes."""
    function = step(forward(context_parallel=ContextParallel(axes, "ring", "zigzag")))
    jax.config.update("jax_remove_size_one_mesh_axis_from_type", True)
    try:
        with jax.set_mesh(make_mesh(kind, one=1, sequence=2)):
            assert jax.eval_shape(function, CASE)["d_key"].shape == CASE.key.shape
    finally:
        jax.config.update("jax_remove_size_one_mesh_axis_from_type", False)


@KINDS
def test_the_layer(kind):
    sizes = {"in_features": 16, "num_heads": 4, "num_kv_heads": 2, "head_dim": 8}
    layer = jax_msa.SparseAttention(**sizes, top_k_blocks=3, block_size=10, rngs=nnx.Rngs(0))
    graph, weights = nnx.split(layer)
    x, d_y = (cases.normal(seed, (*CASE.d_loss.shape, 16)) for seed in (0, 1))
    tokens = x, CASE.segment_ids, d_y, CASE.d_loss

    def objective(weights, tokens, **options):
        x, segment_ids, d_y, d_loss = tokens
        y, loss = nnx.merge(graph, weights)(x, segment_ids=segment_ids, **options)
        return jnp.sum(y * d_y) + jnp.sum(loss * d_loss)

    wanted = jit(jax.value_and_grad(objective))(weights, tokens)
    tokens = [zigzag(each, 2) for each in tokens]
    by_token = jax.P("data", "sequence")
    options = {"context_parallel": GATHER, "out_sharding": by_token if kind == EXPLICIT else None}
    specs = {name: jax.P(None, "heads") for name in ("query", "key", "value", "index_query")}
    specs["out"] = jax.P("heads")
    with jax.set_mesh(make_mesh(kind, data=2, sequence=2, heads=2)):
        weights = jax.tree.map_with_path(
            lambda path, array: jax.device_put(array, specs.get(path[0].key, jax.P())), weights
        )
        function = jax.value_and_grad(functools.partial(objective, **options))
        actual = jit(function)(weights, jax.device_put(tokens, by_token))
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4 * np.abs(other).max())


@pytest.mark.parametrize(
    ("parallel", "message"),
    [
        (ContextParallel("context"), "names the axis 'context', but the mesh is"),
        (ContextParallel(("data", "sequence")), "all auto, all explicit or all manual"),
        (GATHER, "into 8 equal pieces, but it has 20 tokens"),
        (ContextParallel("data", "ring", shards_per_step=3), "divide the number of shards, 2"),
    ],
)
def test_a_mesh_that_does_not_fit(parallel, message):
    mesh = make_mesh((AUTO, EXPLICIT), data=2, sequence=4)
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=message):
        jax.eval_shape(forward(context_parallel=parallel), cases.draw(TINY, 2, 20))
