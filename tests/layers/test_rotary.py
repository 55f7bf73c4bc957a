"""Rotary embedding and its scalings. test_transformers.py compares them with that library's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_msa import linen
from jax_msa.layers.rotary import rotate
from tests.support.layer_cases import (
    FEATURES,
    SMALL,
    assert_close,
    call,
    exact_and_quick,  # noqa: F401
    make_layer,
    normal,
    parameters,
)

THETA, UNSCALED = 10_000, np.array([1, 0.1, 0.01, 0.001])
STRETCH = {"factor": 4, "original_max_position_embeddings": 1000}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4, **STRETCH}
YARN = {"rope_type": "yarn", **STRETCH}
KEPT = (10 / (2 * np.pi) - 1) / 3  # The third pair turns 1.6 times, between Llama 3's 1 and 4.


@pytest.mark.parametrize(
    ("scaling", "given", "frequencies", "gain"),
    [
        (None, None, UNSCALED, 1),
        ({"type": "linear", "factor": 3}, None, UNSCALED / 3, 1),
        (LLAMA3, None, UNSCALED * [1, 1, KEPT + (1 - KEPT) / 4, 1 / 4], 1),
        (YARN, None, UNSCALED * [1, 3 / 4, 1 / 2, 1 / 4], 1 + np.log(4) / 10),
        (None, (7.5, np.pi, -0.3, 0), np.array([7.5, np.pi, -0.3, 0]), 1),
    ],
    ids=["unscaled", "linear", "llama3", "yarn", "given"],
)
def test_angles_are_exact_at_sixteen_million(scaling, given, frequencies, gain):
    position, x = 2**24 - 1, np.repeat(np.float32([1, 0]), 4).reshape(1, 1, 1, 8)
    turned = jax.jit(lambda at: rotate(x, at, 8, THETA, scaling, given))(np.array([[position]]))
    angles = position * frequencies
    assert_close(turned.ravel(), gain * np.concatenate([np.cos(angles), np.sin(angles)]), 2e-6)


def test_a_scaling_or_its_frequencies_turn_both_branches():
    x, halved = normal(2, 30, FEATURES), {"rope_type": "linear", "factor": 2}
    expected = call(make_layer(), x, positions=np.arange(30))
    for options in ({"rope_scaling": halved}, {"rope_frequencies": jnp.asarray(UNSCALED / 2)}):
        layer = make_layer(**options)
        assert_close(call(layer, x, positions=2 * np.arange(30)), expected)
        assert len(jax.tree.leaves(layer)) == len(jax.tree.leaves(parameters(layer)))
        assert len({linen.SparseAttention(**SMALL, **options) for _ in range(2)}) == 1


@pytest.mark.parametrize("across_heads", [False, True])
def test_a_norm_that_the_user_changes_or_replaces_still_comes_before_the_rotation(across_heads):
    x, layer = normal(2, 30, FEATURES), make_layer(qk_norm_across_heads=across_heads)
    original, norm = call(layer, x), layer.query_norm
    norm.epsilon = 10.0
    changed = call(layer, x)
    assert np.abs(changed[0] - original[0]).max() > 0.01
    layer.query_norm = nnx.Sequential(norm)
    assert_close(call(layer, x), changed)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rope_scaling": "yarn"}, TypeError, "rope_scaling must be a dict"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, ValueError, "its rope_type may be"),
        ({"rope_scaling": {"factor": 2}}, ValueError, r"holds \['factor'\]"),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, ValueError, "lacks.*original_max"),
        ({"rope_scaling": YARN | {"factor": "4"}}, TypeError, r"\['factor'\] must be a number"),
        ({"rope_scaling": YARN | {"factor": 0}}, ValueError, "must be positive"),
        ({"rope_scaling": YARN | {"factor": 1e308}}, ValueError, "factor must be at most"),
        ({"rope_scaling": YARN, "rope_frequencies": UNSCALED}, ValueError, "but not both"),
        ({"rope_frequencies": [1, np.nan]}, ValueError, "one finite number for each pair"),
        ({"rope_frequencies": UNSCALED, "rotary_dim": 4}, ValueError, "half as many"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        make_layer(**options)
