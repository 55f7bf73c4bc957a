"""Values with fewer channels than keys, as latent attention has them."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import cases, judge
from tests.support.configurations import Configuration

LATENT = Configuration("latent", jnp.float32, 192, 16, 8, 4, 2, 2, 1, 3)
VALUE_SIZE = 128


@pytest.mark.parametrize(
    ("operation", "queries"),
    [
        ("sparse", 40),
        pytest.param("sparse", 1, marks=pytest.mark.slow),
        pytest.param("warmup", 40, marks=pytest.mark.slow),
    ],
)
def test_narrow_values_act_as_if_padded_with_zeros(operation, queries):
    padded = cases.draw(LATENT, 1, queries, 40, sinks=cases.normal(1, 4))
    padded.value[..., VALUE_SIZE:] = padded.d_out[..., VALUE_SIZE:] = 0
    case = padded.replace(
        value=padded.value[..., :VALUE_SIZE], d_out=padded.d_out[..., :VALUE_SIZE]
    )
    results = cases.run(operation, case, "xla")
    for name in ("out", "d_value"):
        assert results[name].shape[-1] == VALUE_SIZE
        results[name] = np.pad(results[name], [(0, 0)] * 3 + [(0, 192 - VALUE_SIZE)])
    judge.check(padded, results)
