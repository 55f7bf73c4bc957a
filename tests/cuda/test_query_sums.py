"""dQ that is added in float16 is as exact as bfloat16 partials, at every size of the operands."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_msa.cuda.key_major.query_sums import row_factors
from jax_msa.kernels.abi import SUMMED_SLOTS
from tests.cuda.tuned import tuned
from tests.support import cases, judge
from tests.support.configurations import BY_NAME, GROUP4, GROUP16

GROUP2 = BY_NAME["group2"]


def scaled(array, factors):
    """`array`, `[B, T, ...]`, with each token's entries times its factor."""
    factors = np.expand_dims(np.float32(factors), tuple(range(1, array.ndim - 1)))
    return (array.astype(np.float32) * factors).astype(array.dtype)


@pytest.mark.parametrize("size", [1e-25, 1.0, 1e25])
def test_the_largest_dq_fits_float16_and_a_usual_one_is_far_from_subnormal(size):
    key, value, d_out = (cases.normal(seed, (1, 50, 2, 128)) for seed in range(3))
    d_out *= size
    products = np.einsum("bthc,bshc->bths", d_out.astype(float), value)
    delta = products[..., 0]
    factors = np.asarray(jax.jit(row_factors)(2048, key, delta.astype(np.float32), value, d_out))
    largest = np.abs(products - delta[..., None]).max(3) * np.abs(key).max() * factors
    assert 2**8 < largest.min() <= largest.max() < 2**15


@pytest.mark.parametrize(
    ("size", "adds"), [(0, True), (99, True), (1e6, False), (1e-6, False), (np.inf, False)]
)
def test_an_outlying_value_sends_its_batch_row_to_partials(size, adds):
    key, value, d_out = (cases.normal(seed, (2, 50, 2, 128)) for seed in range(3))
    value[1, 7] *= size
    factors = np.asarray(jax.jit(row_factors)(2048, key, d_out[..., 0], value, d_out))
    assert (factors[0] > 0).all()
    assert (factors[1] > 0).all() if adds else (factors[1] == 0).all()


@pytest.mark.parametrize("keys", [2**11, 2**17])
@pytest.mark.parametrize("channel", [1, 200, 1e5])
def test_underflow_costs_less_than_rounding_wherever_dq_is_added(keys, channel):
    """Every key has an outlying channel, and a value that no query reads grows until none adds."""
    key, value, scores, d_out = (
        np.random.default_rng(seed).standard_normal(shape, np.float32)
        for seed, shape in enumerate([(keys, 64), (keys, 64), (4, keys), (4, 64)])
    )
    key[:, 0] = channel
    weights, products = np.asarray(jax.nn.softmax(scores)), d_out @ value.T
    delta = (weights * products).sum(1)
    d_scores = (weights * (products - delta[:, None])).reshape(4, -1, 128).swapaxes(0, 1)
    partials = (d_scores @ key.reshape(-1, 128, 64))[..., 1:]
    exact, added = partials.sum(0, dtype=float), []
    for size in 4.0 ** np.arange(10):
        with_unread = np.concatenate([value, size * value[:1]])
        operands = (each[None, :, None] for each in (key, delta, with_unread, d_out))
        factors = np.asarray(jax.jit(row_factors)(keys, *operands))[0]
        if not factors.any():
            break
        planes = np.float16(partials * factors).reshape(-1, min(SUMMED_SLOTS, keys // 128), 4, 63)
        found = functools.reduce(np.add, planes.swapaxes(0, 1)).sum(0, dtype=float) / factors
        assert np.linalg.norm(found - exact) < 2**-9 * np.linalg.norm(exact), size
        added.append(size)
    assert len(added) < 10
    assert added or channel * keys > 2**20


def check(case, operation="sparse"):
    judge.check(case, cases.run(operation, case, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("configuration", [GROUP16, GROUP2])
def test_each_row_keeps_its_precision_whatever_its_cotangent(configuration):
    case = cases.draw_window(configuration)
    sizes = 2.0 ** np.random.default_rng(0).integers(-80, 80, 200)
    results = cases.run(
        "sparse",
        case.replace(d_out=scaled(case.d_out, sizes), d_loss=scaled(case.d_loss, sizes)),
        "cuda",
    )
    found = {name: scaled(results[name], 1 / sizes) for name in ("d_query", "d_index_query")}
    exact, rough = judge.references(case, results["blocks"])
    judge.report(judge.faults(found, exact, rough, jnp.bfloat16, without=set(exact) - set(found)))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2.0**14, 2.0**60], ids=["added", "partials"])
@pytest.mark.parametrize("name", ["key", "value", "index_key"])
def test_a_huge_key_or_value_costs_the_rows_that_ignore_it_no_precision(name, size):
    case = cases.draw_window(GROUP16).replace(query_offset=np.int32([799, 555]))
    huge = scaled(getattr(case, name), np.where(np.arange(1000) == 999, size, 1))
    judge.check(case, cases.run("sparse", case.replace(**{name: huge}), "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("configuration", [GROUP16, GROUP2, BY_NAME["group3"]])
def test_runs_within_spans_over_several_rounds(configuration):
    with tuned(CACHED_SUM_BYTES=20_000, CACHED_QUERY_BYTES=10_000, ROUND_BYTES=5_000_000):
        check(cases.draw_window(configuration))


@pytest.mark.gpu
@pytest.mark.parametrize("configuration", [GROUP16, GROUP2])
def test_partials_as_in_a_long_sequence(configuration):
    with tuned(fills_windows=lambda *_: False):
        check(cases.draw_window(configuration))


@pytest.mark.gpu
@pytest.mark.parametrize("block_size", [64, 128])
def test_a_group_that_leaves_rows_of_a_step_over(block_size):
    """Stages that held dQ serve many more steps, in which no mask hides those rows."""
    configuration = BY_NAME["group7"]._replace(block_size=block_size)
    check(cases.draw(configuration, 1, 1024, 3000))


@pytest.mark.gpu
def test_a_warm_up_over_several_planes_of_sums():
    """The second row's document begins in the second plane."""
    ids = cases.documents([20_000], [9000, 11_000])
    check(cases.draw(GROUP4, 2, 21, 20_000, segment_ids=ids), "warmup")
