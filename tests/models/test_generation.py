"""Decoding and sampling."""

import jax
import numpy as np
import pytest
from flax import nnx

from jax_msa import models
from jax_msa.models.generation import Sampling
from tests.models.checkpoints import logits

PROMPTS = [list(range(20)), [7, 8]]


def test_generation_matches_the_full_pass_token_for_token(model):
    generated = models.generate(model, PROMPTS, 12, end_tokens=[])
    tokens = [
        [*prompt, *row, *[0] * (20 - len(prompt))]
        for prompt, row in zip(PROMPTS, generated, strict=True)
    ]
    likeliest = logits(model, np.array(tokens, np.int32)).argmax(axis=-1)
    np.testing.assert_array_equal(generated, [likeliest[0, 19:31], likeliest[1, 1:13]])
    assert len(np.unique(generated)) > 3

    end = generated[0][4]
    cut = [row[: row.index(end)] if end in row else row for row in generated]
    assert models.generate(model, PROMPTS, 12, end_tokens=[end]) == cut


def test_a_step_holds_neither_a_copy_of_the_cache_nor_all_logits(model):
    def temporary_bytes(length, capacity):
        cache = jax.eval_shape(lambda: model.make_cache(1, capacity))
        step = jax.jit(models.Decoder.decode, donate_argnums=3)
        traced = step.trace(model, np.zeros((1, length), np.int32), np.ones(1, np.int32), cache)
        assert length == 1 or f"{length},256]" not in str(traced.jaxpr)
        return traced.lower().compile().memory_analysis().temp_size_in_bytes

    one_layer_s_keys = 2**16 * 8 * 4
    assert temporary_bytes(1, 2**16) < one_layer_s_keys
    assert temporary_bytes(37, 64)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(1.0, None, 1.0), [0.1, 0.4, 0.2, 0.3]),
        (Sampling(0.5, None, 1.0), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (Sampling(1.0, 3, 1.0), [0, 4 / 9, 2 / 9, 3 / 9]),
        (Sampling(1.0, None, 0.5), [0, 4 / 7, 0, 3 / 7]),
        (Sampling(1.0, 99, 0.01), [0, 1, 0, 0]),
        (Sampling(1e-60, 3, 1.0), [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(sampling, expected):
    rows = np.log(np.tile(np.float32([0.1, 0.4, 0.2, 0.3]), (4000, 1)))
    frequencies = np.bincount(jax.jit(sampling.draw)(jax.random.key(0), rows), minlength=4) / 4000
    np.testing.assert_allclose(frequencies, expected, atol=0.03)
    np.testing.assert_array_equal(frequencies == 0, np.equal(expected, 0))


@pytest.mark.parametrize(
    ("prompts", "keywords", "message"),
    [
        ([[]], {}, "at least one token"),
        ([[256]], {}, "token 256, and the model has 256"),
        (["text"], {}, "token ids"),
        ([[1]], {"temperature": float("nan")}, "temperature"),
        ([[1]], {"top_p": 0}, "top_p"),
        ([[1]], {"max_new_tokens": 2**24}, "capacity 8,388,544 at most"),
    ],
)
def test_what_cannot_be_generated_is_named(model, prompts, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        models.generate(model, prompts, **{"max_new_tokens": 1} | keywords)


def test_broken_weights_give_an_error_and_no_text(model):
    broken = nnx.clone(model)
    broken.norm.scale[...] *= np.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        models.generate(broken, PROMPTS, 12)
