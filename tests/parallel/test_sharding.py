"""Batch and head sharding: every device runs its own share."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import jax_msa
from tests.support import cases
from tests.support.programs import (
    TINY,
    assert_same,
    collectives,
    forward,
    jit,
    make_mesh,
    place,
    problem,
    problem_for,
    specs_of,
    step,
)

KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda k: k.name)
CASE = problem().replace(sinks=cases.normal(1, TINY.query_heads))


@functools.cache
def expected(operation="sparse"):
    return jit(step(forward(operation)))(CASE)


def run(function, case):
    """The results, and the collectives that they took."""
    compiled = jit(function).lower(case).compile()
    return compiled(case), collectives(compiled)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_sums_over_head_shards(check_vma):
    def share(case):
        results = forward()(case)
        return results | {"loss": jax.lax.pmean(results["loss"], "heads")}

    mesh, specs = make_mesh(data=2, heads=4), specs_of(CASE, "data", None, "heads")
    out_specs = {"out": specs.d_out, "loss": specs.d_loss}
    sharded = jax.shard_map(
        share, mesh=mesh, in_specs=(specs,), out_specs=out_specs, check_vma=check_vma
    )
    results, used = run(step(sharded), place(CASE, mesh, specs))
    assert_same(results, expected())
    assert used == {"all-reduce"}


def test_shard_map_notices_a_missing_mean_over_heads():
    specs = specs_of(CASE, heads="heads")
    sharded = jax.shard_map(
        lambda case: forward()(case)["loss"],
        mesh=make_mesh(heads=2),
        in_specs=(specs,),
        out_specs=jax.P(),
    )
    with pytest.raises(ValueError, match="out_specs"):
        jax.eval_shape(sharded, CASE)


@KINDS
@pytest.mark.parametrize(("operation", "set_mesh"), [("sparse", True), ("warmup", False)])
def test_jit_gathers_nothing(kind, operation, set_mesh):
    mesh = make_mesh(kind, data=2, heads=4)
    case = place(CASE, mesh, specs_of(CASE, "data", None, "heads"))
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        results, used = run(step(forward(operation)), case)
    assert_same(results, expected(operation))
    assert used == {"all-reduce"}
    assert results["out"].sharding.is_equivalent_to(case.query.sharding, 4)


@pytest.mark.parametrize("kind", [AxisType.Auto, cases.kernel_variant(AxisType.Explicit)])
def test_a_mesh_of_one_device(kind, implementation):
    case, function = problem_for(implementation), step(forward(implementation=implementation))
    mesh = make_mesh(kind, data=1)
    with jax.set_mesh(mesh):
        results = jit(function)(place(case, mesh, specs_of(case, "data")))
    assert_same(results, jit(function)(case))


def test_a_mesh_with_both_kinds_of_axis():
    mesh = make_mesh((AxisType.Explicit, AxisType.Auto), data=2, heads=2)
    case = place(CASE, mesh, specs_of(CASE, "data", None, "heads"))
    with jax.set_mesh(mesh):
        results, used = run(step(forward()), case)
    assert_same(results, expected())
    assert used == {"all-reduce"}


@pytest.mark.parametrize(("heads", "spare"), [(4, 2), (2, 2)])
def test_auto_axes_take_only_the_groups_that_explicit_ones_leave(heads, spare):
    case = problem(batch=1)
    mesh = make_mesh((AxisType.Explicit, AxisType.Auto), heads=heads, spare=spare)
    with jax.set_mesh(mesh):
        results = jit(step(forward()))(place(case, mesh, specs_of(case, heads="heads")))
    assert_same(results, jit(step(forward()))(case))


@pytest.mark.parametrize(("data", "heads"), [(2, 2), (3, 1)])
def test_auto_axes_inside_a_shard_map(data, heads):
    """An axis of 3 divides neither the batch nor the heads, and so repeats the work."""
    mesh = make_mesh(manual=2, data=data, heads=heads)
    function = jax.shard_map(forward(), in_specs=jax.P(), out_specs=jax.P(), axis_names={"manual"})
    specs = specs_of(CASE, "data" if data == 2 else None, None, "heads")
    with jax.set_mesh(mesh):
        results, used = run(step(function), place(CASE, mesh, specs))
    assert_same(results, expected())
    assert used <= {"all-reduce"}


def test_explicit_axes_that_auto_axes_lets_go():
    mesh = make_mesh(AxisType.Explicit, data=2)
    function = jax.sharding.auto_axes(forward(), out_sharding=jax.P("data"))
    with jax.set_mesh(mesh):
        results, used = run(function, place(CASE, mesh, specs_of(CASE, "data")))
    assert_same(results, {name: expected()[name] for name in results})
    assert not used


@KINDS
def test_a_mesh_on_which_nothing_is_placed(kind):
    with jax.set_mesh(make_mesh(kind, data=2)):
        results = jit(forward())(CASE)
    assert_same(results, {name: expected()[name] for name in results})


@KINDS
def test_head_shards_share_a_single_kv_head_and_a_single_selection(kind):
    case = problem(TINY._replace(kv_heads=1, index_heads=1))
    case = cases.as_block_sparse(case, np.abs(cases.random_indices(case)) // 2 * [0, 1, 1, 1])
    mesh = make_mesh(kind, heads=4)
    function = step(forward("block_sparse"))
    results, used = run(function, place(case, mesh, specs_of(case, heads="heads")))
    assert_same(results, jit(function)(case))
    assert used == {"all-reduce"}


@KINDS
def test_head_shards_may_outnumber_kv_heads(kind):
    mesh = make_mesh(kind, heads=8)
    specs = specs_of(CASE).replace(
        query=jax.P(None, None, "heads"), d_out=jax.P(None, None, "heads")
    )
    assert_same(jit(step(forward()))(place(CASE, mesh, specs)), expected())


def test_an_auto_mesh_may_cut_through_a_head():
    """As a flat projection does when its shards outnumber its heads."""

    def from_flat(case, index_query):
        return forward()(case.replace(index_query=index_query.reshape(case.index_query.shape)))

    sharding = jax.NamedSharding(make_mesh(heads=8), jax.P(None, None, "heads"))
    flat = jax.device_put(CASE.index_query.reshape(*CASE.d_loss.shape, -1), sharding)
    results = jit(from_flat)(CASE, flat)
    assert_same(results, {name: expected()[name] for name in results})


def test_a_sharded_sequence_is_gathered_with_a_warning_on_an_auto_mesh():
    case = place(CASE, make_mesh(tokens=4), specs_of(CASE, sequence="tokens"))
    with pytest.warns(UserWarning, match="sharded over.*tokens.*reordered"):
        assert_same(jit(step(forward()))(case), expected())


@pytest.mark.parametrize("name", ["query", "value", "index_key", "segment_ids"])
def test_a_sharded_sequence_is_refused_on_an_explicit_mesh(name):
    specs = specs_of(CASE).replace(**{name: jax.P(None, "sequence")})
    case = place(CASE, make_mesh(AxisType.Explicit, sequence=4), specs)
    with pytest.raises(ValueError, match=f"{name} is sharded along the sequence.*context_parallel"):
        forward()(case)


@KINDS
def test_the_layer_with_a_sharded_batch(kind):
    sizes = {"in_features": 16, "num_heads": 4, "num_kv_heads": 2, "head_dim": 8}
    layer = jax_msa.SparseAttention(**sizes, top_k_blocks=2, block_size=10, rngs=nnx.Rngs(0))
    tokens = cases.normal(0, (*CASE.d_loss.shape, 16)), CASE.segment_ids

    def call(tokens):
        return dict(zip(("out", "loss"), layer(tokens[0], segment_ids=tokens[1]), strict=True))

    with jax.set_mesh(make_mesh(kind, data=2)):
        results, used = run(call, jax.device_put(tokens, jax.P("data")))
    assert_same(results, jit(call)(tokens))
    assert not used


@KINDS
def test_vmap_over_a_sharded_axis(kind):
    mesh = make_mesh(kind, data=2, heads=2)
    case = place(CASE, mesh, specs_of(CASE, "data", None, "heads"))

    def one_row(row):
        row = jax.tree.map(lambda x: x[None], row).replace(sinks=case.sinks)
        return jax.tree.map(lambda x: x[0], forward()(row))

    with jax.set_mesh(mesh):
        results, used = run(jax.vmap(one_row), case.replace(sinks=None))
    assert_same(results, {name: expected()[name] for name in results})
    assert used == {"all-reduce"}


@pytest.mark.parametrize(
    ("kind", "mapped"),
    [
        (AxisType.Auto, None),
        (AxisType.Explicit, "members"),
        pytest.param(AxisType.Auto, "members", marks=pytest.mark.long),
        pytest.param(AxisType.Explicit, None, marks=pytest.mark.long),
    ],
)
def test_vmap_around_a_sharded_batch(kind, mapped):
    mesh = make_mesh(kind, members=2, data=2, heads=2)
    case = place(CASE, mesh, specs_of(CASE, "data", None, "heads"))
    queries = np.stack([-CASE.query, CASE.query])
    queries = place(queries, mesh, jax.P(mapped, "data", None, "heads"))

    def ensemble(case, queries):
        return jax.vmap(lambda query: step(forward())(case.replace(query=query)))(queries)

    with jax.set_mesh(mesh):
        results, used = run(lambda both: ensemble(*both), (case, queries))
    assert_same({name: np.asarray(x)[1] for name, x in results.items()}, expected())
    assert used == {"all-reduce"}


@KINDS
@pytest.mark.parametrize(
    "counts",
    [{"top_k_blocks": 4}, {"top_k_blocks": 9}, {"top_k_blocks": 2, "local_blocks": 2}],
    ids=["all", "more", "forced"],
)
def test_a_selection_that_needs_no_scores_stays_where_its_operands_are(kind, counts):
    mesh = jax.make_mesh((2,), ("data",), (kind,))
    select = functools.partial(jax_msa.select_blocks, block_size=8, **counts)
    for where in (jax.NamedSharding(mesh, jax.P("data")), jax.devices()[1]):
        operand = jax.device_put(cases.normal(0, (2, 32, 1, 4)), where)
        blocks = select(operand, operand)
        assert blocks.devices() == operand.devices()
        if kind == AxisType.Explicit:  # On an auto mesh the compiler chooses.
            assert blocks.sharding.is_equivalent_to(operand.sharding, 4)
