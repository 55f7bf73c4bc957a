"""`loss_samples`: the loss's exact value at a few tokens, on one device and on shards."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jax_msa
from jax_msa import ContextParallel, zigzag
from tests.support import cases
from tests.support.programs import (
    TINY,
    jit,
    make_mesh,
    place,
    problem,
    problem_for,
    reorder,
    specs_of,
)


def losses(case, operation="sparse", implementation="xla", **options):
    """The whole loss and the sampled one."""
    options |= {"segment_ids": case.segment_ids, "sinks": case.sinks}
    if operation == "warmup":
        function = jax_msa.warmup_attention
    else:
        function = functools.partial(jax_msa.sparse_attention, **case.configuration.selection)
    return function(*case.operands, implementation=implementation, **options)[1:]


def assert_exact(whole, sample, count, tolerance=1e-5):
    whole, (loss, sampled) = jax.device_get((whole, sample))
    assert (sampled.sum(axis=1) == count).all()
    assert (whole[sampled] > 0).any()
    np.testing.assert_allclose(loss, np.where(sampled, whole, 0), tolerance, tolerance)


@pytest.mark.parametrize(
    ("operation", "samples"), [("sparse", 7), cases.kernel_variant("warmup", 5), ("warmup", 9999)]
)
def test_samples_are_the_exact_loss_of_tokens_spread_over_the_row(
    implementation, operation, samples
):
    case = problem_for(implementation)
    case = case.replace(sinks=cases.normal(1, case.query.shape[2]))
    whole, sample = jit(lambda c: losses(c, operation, implementation, loss_samples=samples))(case)
    length = whole.shape[1]
    count = min(samples, length)
    assert_exact(whole, sample, count, 1e-5 if implementation == "xla" else 2e-3)
    bounds = np.arange(count) * length // count
    assert (np.add.reduceat(np.asarray(sample.sampled[0], int), bounds) == 1).all()


@pytest.mark.parametrize("form", ["shard_map", "Auto", "Explicit"])
def test_samples_on_shards(form):
    case, parallel = problem(), ContextParallel("sequence", layout="zigzag")
    mesh = make_mesh(getattr(AxisType, form, AxisType.Auto), data=2, sequence=4)
    specs = specs_of(case, "data", "sequence")
    function = functools.partial(losses, context_parallel=parallel, loss_samples=12)
    if form == "shard_map":
        function = jax.shard_map(function, in_specs=(specs,), out_specs=specs.d_loss)
    case = place(reorder(zigzag, case, parallel, 4), mesh, specs)
    with jax.set_mesh(mesh):
        assert_exact(*jit(function)(case), count=16)  # Two in each of eight runs.


def test_a_step_that_logs_samples_computes_the_loss_of_no_other_token():
    case = problem()

    def objective(index_query):
        whole, sample = losses(case.replace(index_query=index_query), loss_samples=7)
        return whole.mean() + sample.mean(), sample.mean()

    text = jit(jax.grad(objective, has_aux=True)).lower(case.index_query).compile().as_text()
    (loop,) = (line for line in text.splitlines() if " while(" in line and "loss_terms" in line)
    assert f"f32[2,7,{TINY.index_heads}]" in loop


def test_the_mean_keeps_the_sampled_tokens_of_a_mask():
    sample = jax_msa.SampledLoss(np.float32([[1, 0, 3, 8]]), np.array([[True, False, True, True]]))
    assert sample.mean() == 4
    assert sample.mean(where=np.array([1, 1, 1, 0])) == 2
    assert sample.mean(where=np.zeros((1, 4), bool)) == 0


@pytest.mark.parametrize(("samples", "error"), [(0, ValueError), (2.0, TypeError)])
def test_bad_counts(samples, error):
    with pytest.raises(error, match="loss_samples must be"):
        losses(problem(), loss_samples=samples)
