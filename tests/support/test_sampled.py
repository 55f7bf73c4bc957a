"""The sampled judge, at a size where the dense reference can check it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import cases, judge, reference, sampled
from tests.support.configurations import Configuration

pytestmark = pytest.mark.long  # only other `long` tests rely on this judge

NARROW = Configuration("narrow", jnp.bfloat16, 32, 16, 64, 8, 2, 4, 1, 3)
TOKENS, LENGTHS, WINDOWS = 1100, [300, 1, 799], [0, 250, 600, 972]
SAMPLE = (np.array(WINDOWS)[:, None] + np.arange(sampled.WINDOW)).ravel().astype(np.int32)


@pytest.fixture(scope="module")
def case():
    return sampled.draw(NARROW, TOKENS, LENGTHS)


@pytest.mark.parametrize("operation", ["sparse", "warmup"])
def test_sampled_reference_equals_the_dense_one(operation, case):
    on_host = jax.device_get(case)
    blocks = reference.select(on_host) if operation == "sparse" else None
    start = reference.locate(on_host)[0][0].astype(np.int32)
    expected = reference.attend(on_host, blocks, np.float64)
    actual = sampled.recompute(case, blocks, start, SAMPLE, False, 200)
    assert len(actual) == 7
    for name, x in actual.items():
        np.testing.assert_allclose(x, expected[name][:, SAMPLE], atol=2e-5, err_msg=name)


@pytest.mark.parametrize("operation", ["sparse", "warmup"])
def test_xla_passes(operation, case):
    judge.report(sampled.faults(case, cases.step(operation, case, "xla"), WINDOWS, 200))


@pytest.mark.parametrize("name", sampled.OF_ROWS + sampled.OF_KEYS)
def test_a_planted_error_is_caught(name, case):
    results = cases.step("sparse", case, "xla")
    results[name] = results[name].at[0, -32:].multiply(0.8)
    wrong, _ = sampled.faults(case, results, WINDOWS, 200)
    assert wrong.startswith(f"{name}[0, ")


def test_a_planted_selection_is_caught(case):
    results = cases.step("sparse", case, "xla")
    results["blocks"] = results["blocks"].at[0, -1].set(results["blocks"][0, -2])
    assert "score gap" in sampled.faults(case, results, WINDOWS, 200)[0]


def test_nan_outside_the_windows_is_caught(case):
    results = cases.step("sparse", case, "xla")
    results["d_key"] = results["d_key"].at[0, 500, 1, 3].set(jnp.nan)
    wrong, _ = sampled.faults(case, results, WINDOWS, 200)
    assert wrong == "d_key is not finite at 1 tokens, from 500 on"
