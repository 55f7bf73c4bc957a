"""Decoding and sampling."""

import jax
import numpy as np
import pytest
from flax import nnx

from jax_msa import models
from jax_msa.layers import cache as caches
from jax_msa.models import decoding, generation
from jax_msa.models.generation import Sampling, cache_capacity
from tests.models.checkpoints import LLAMA, TOKENS, logits
from tests.support.layer_cases import assert_close, normal

PROMPTS = [list(range(20)), [7, 8]]


@pytest.fixture(autouse=True)
def _small_caches_and_runs(monkeypatch):
    """Two prompts then get a cache of 64 tokens, which chunks of 4 fill."""
    monkeypatch.setattr(generation, "SMALL_CACHES", [128])
    monkeypatch.setattr(generation, "RUN", 5)


def assert_greedy(model, prompts, generated):
    rows = [[*prompt, *row] for prompt, row in zip(prompts, generated, strict=True)]
    tokens = np.array([row + [0] * (32 - len(row)) for row in rows], np.int32)
    for prompt, row, likeliest in zip(
        prompts, generated, logits(model, tokens).argmax(axis=-1), strict=True
    ):
        assert row == likeliest[len(prompt) - 1 :][: len(row)].tolist()


def test_generation_matches_the_full_pass_token_for_token(model):
    generated = models.generate(model, PROMPTS, 12, end_tokens=[])
    assert np.shape(generated) == (2, 12)
    assert_greedy(model, PROMPTS, generated)
    assert len(np.unique(generated)) > 3

    for end in generated[0]:
        cut = [row[: row.index(end)] if end in row else row for row in generated]
        assert models.generate(model, PROMPTS, 12, end_tokens=[end]) == cut
    stopped = models.generate(
        model, PROMPTS, 12, end_tokens=[], stop=lambda row: row == generated[1][:3]
    )
    assert stopped == [generated[0], generated[1][:3]]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["sparse", "dense"])
def test_generation_follows_the_full_pass_on_the_kernels(mode, monkeypatch):
    monkeypatch.undo()
    config = LLAMA | {"hidden_size": 128, "head_dim": 64, "tie_word_embeddings": False}
    model = models.from_config(
        config, dtype="bfloat16", block_size=64, top_k_blocks=8, implementation="cuda"
    )
    prompt = np.random.default_rng(0).integers(256, size=900)
    logits.trace(model, np.zeros((1, 940), np.int32), mode)  # --compile-kernels ends in generate.
    (generated,) = models.generate(model, [prompt], 40, mode=mode)
    full = np.asarray(logits(model, np.int32([[*prompt, *generated]]), mode))[0, 899:-1]
    # Rounding may decide between two tokens or blocks that are nearly tied.
    shortfall = full.max(axis=-1) - full[np.arange(40), generated]
    assert shortfall.mean() < 0.05 * full.std()


def test_prompts_of_other_lengths_compile_nothing(model, caplog):
    models.generate(model, PROMPTS, 12, end_tokens=[])
    for length in range(1, 25):
        prompts = [TOKENS[0, :length], TOKENS[1, : 25 - length]]
        with jax.log_compiles():
            generated = models.generate(model, prompts, 1 + length % 8, end_tokens=[length])
        assert_greedy(model, prompts, generated)
    with jax.log_compiles():
        jax.jit(lambda: 0)()
    assert caplog.text.count("Compiling") == 1  # that of the lambda


def test_capacities_are_few_and_waste_little(monkeypatch):
    monkeypatch.undo()
    assert {cache_capacity(1, n) for n in range(1, 2**15, 61)} == {2**10, 2**12, 2**14, 2**15}
    assert cache_capacity(1, 2**20 + 128) == 2**20 + 2**16
    for rows in (1, 3, 500, 10**5):
        for tokens in (2, 100, 5000, 2**17 + 1, 2**20 + 1, 2**24):
            assert (
                tokens
                <= cache_capacity(rows, tokens)
                <= min(tokens + max(tokens / 4, 2**15 / rows), 2**24)
            )


def test_a_cache_too_long_for_one_array_is_split(model, monkeypatch):
    cache = jax.eval_shape(lambda: model.make_cache(1, 2**24))
    assert (len(cache.parts), cache.capacity) == (2, 2**24)

    monkeypatch.setattr(caches, "MAX_LENGTH", 100)
    decode, cache = jax.jit(models.Decoder.decode), model.make_cache(2, 40)
    assert len(cache.parts) == 2
    _, cache = decode(model, TOKENS[:, :16], np.array([16, 99]), cache)
    cache = cache.roll_back(3).reset([1])
    found, cache = decode(
        model, np.stack([TOKENS[0, 13:29], TOKENS[1, :16]]), np.full(2, 99), cache
    )
    assert cache.lengths.tolist() == [29, 16]
    assert_close(found, np.asarray(logits(model, TOKENS))[[0, 1], [28, 15]], 1e-4)


def test_the_gpu_s_vector_product_is_the_matrix_product(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arrays, cuda, default: cuda(*arrays))
    x, kernels = normal(2, 1, 24), [normal(24, 5), normal(24, 7)]
    products = jax.jit(decoding._vector_products)(x, kernels)
    for product, kernel in zip(products, kernels, strict=True):
        assert_close(product, x @ kernel)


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
        ([[1]], {"top_k": 2.5}, "top_k must be an int"),
        ([[1]], {"end_tokens": ["</s>"]}, "end_tokens must be token ids"),
        ([[1]], {"max_new_tokens": 2**24}, "its answer must be at most 16777216"),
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
