"""The decoder's losses and gradients, on one device and on meshes."""

import json

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import whole_model
from jax_msa import ContextParallel, models
from jax_msa.models import chunks
from tests.models.checkpoints import LLAMA, SELECTION, TOKENS, arrays, logits
from tests.support.benchmarks import row_for_absent_gpus
from tests.support.layer_cases import assert_close

SEGMENT_IDS = np.array([[0] * 32, [0] * 11 + [1] * 21])
BATCH = models.Batch(TOKENS, np.roll(TOKENS, -1, axis=1), SEGMENT_IDS, TOKENS > 20)


def step_of_descent(model, **keywords):
    """The losses, and the parameters less their gradients."""
    model = jax.tree.map(lambda array: array.copy(), model)
    optimizer = nnx.Optimizer(model, DESCENT, wrt=nnx.Param)
    losses = models.train_step(model, optimizer, BATCH, **keywords)
    return jax.device_get(losses), arrays(model), model


DESCENT = optax.sgd(1.0)


def test_the_loss_in_chunks_is_that_of_all_logits(model, monkeypatch):
    tokens, targets = TOKENS[:, :27], BATCH.targets[:, :27]  # The last chunk is padded.

    def of_logits(model):
        found, _ = model(tokens, mode="dense")
        return optax.softmax_cross_entropy_with_integer_labels(found, targets).mean()

    expected = jax.jit(jax.value_and_grad(of_logits))(model)
    monkeypatch.setattr(chunks, "MAX_ELEMENTS", 1000)
    in_chunks = jax.value_and_grad(lambda m: m.losses(tokens, targets, mode="dense")[0].mean())
    traced = jax.jit(in_chunks).trace(model)
    jax.tree.map(assert_close, traced.lower().compile()(model), expected)
    assert "2,27,256]" not in str(traced.jaxpr)
    assert "2,27,24]" not in str(traced.jaxpr)


def test_a_frequent_token_s_gradient_is_summed_in_float32():
    """A bfloat16 sum stops growing after a few hundred equal terms."""
    config = LLAMA | {"num_hidden_layers": 1, "tie_word_embeddings": False}
    tokens = np.zeros((1, 1024), np.int32)

    def gradient(dtype):
        model = models.from_config(config, dtype=dtype, index_branch=False, implementation="xla")
        grad = jax.jit(jax.grad(lambda model: model(tokens, mode="dense")[0][..., 0].mean()))
        return grad(model).embedding.embedding[...]

    found, expected = gradient("bfloat16"), gradient("float32")
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


def test_a_step_computes_the_index_loss_s_value_only_at_its_samples(model):
    def step(model):
        model = nnx.clone(model)
        optimizer = nnx.Optimizer(model, DESCENT, wrt=nnx.Param)
        return models.train_step(model, optimizer, BATCH, loss_samples=7), model

    text = jax.jit(step).lower(model).compile().as_text()
    (loop,) = (line for line in text.splitlines() if " while(" in line and "loss_terms" in line)
    assert "f32[2,7,1]" in loop


def test_a_view_sets_the_mode(model):
    dense = logits(nnx.view(model, mode="dense"), TOKENS, None)
    assert_close(dense, logits(model, TOKENS, "dense"))
    assert abs(dense - logits(model, TOKENS)).max() > 0.1


def test_a_step_takes_the_mode_of_a_view(model):
    def step(model):
        return models.train_step(model, nnx.Optimizer(model, DESCENT, wrt=nnx.Param), BATCH)

    def selects(model):
        return "top_k" in str(jax.make_jaxpr(lambda model: step(nnx.clone(model)))(model))

    assert selects(model)
    assert not selects(nnx.view(model, mode="warmup"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "shape", "parallel"),
    [
        (jax.sharding.AxisType.Explicit, (2, 2), ContextParallel("sequence", layout="zigzag")),
        (jax.sharding.AxisType.Auto, (2, 4), None),  # No token is split over "sequence".
    ],
)
def test_a_mesh_shards_the_model_and_changes_no_result(kind, shape, parallel, model, dense_folder):
    if jax.device_count() < np.prod(shape):
        pytest.skip("too few devices")
    expected = step_of_descent(model)[:2]
    with jax.set_mesh(jax.make_mesh(shape, ("data", "sequence"), (kind,) * 2)):
        sharded = models.from_pretrained(dense_folder, **SELECTION)
        *found, trained = step_of_descent(sharded, context_parallel=parallel)
        for array in jax.tree.leaves((sharded, trained, models.from_config(LLAMA))):
            assert array.addressable_shards[0].data.size * np.prod(shape) == array.size
        generated = models.generate(sharded, TOKENS[:, :9], 3)
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-4), tuple(found), expected)
    assert generated == models.generate(model, TOKENS[:, :9], 3)


def test_wrong_arrays_are_named(model):
    with pytest.raises(ValueError, match=r"tokens must be \[batch, tokens\]"):
        model(TOKENS[0])
    with pytest.raises(ValueError, match=r"targets must be \[2, 32\]"):
        model.losses(TOKENS, TOKENS[:, 1:])
    with pytest.raises(TypeError, match="tokens must be integers"):
        model(TOKENS / 2)
    with pytest.raises(ValueError, match="count must be at least 1"):
        model.last_logits(TOKENS, 0)


@pytest.mark.slow
def test_qwen3_8b_at_128k_fits_eight_devices_of_80_gb(capsys):
    if jax.default_backend() != "cpu":
        pytest.skip("it compiles for eight simulated devices")
    whole_model.main(["qwen3-8b", "--length=128K", "--devices=8", "--memory-only"])
    row = json.loads(capsys.readouterr().out)
    assert 8.19e9 < row["parameters"] < 8.4e9
    assert row["state_gib"] < row["compiled_gib"] < 0.75 * 80e9 / 2**30


@pytest.mark.long
def test_qwen3_8b_at_128k_fits_eight_h100s_on_the_kernels():
    arguments = "qwen3-8b", "--length=128K", "--devices=8", "--h100-memory"
    row = row_for_absent_gpus("whole_model.py", *arguments)
    assert "H100" in row["device"]
    assert row["state_gib"] < row["compiled_gib"] < 0.75 * 80e9 / 2**30


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*kernels")
def test_the_benchmark_times_both_kinds_of_attention(monkeypatch, capsys):
    monkeypatch.setitem(whole_model.MODELS, "tiny", LLAMA | {"head_dim": 64})
    whole_model.main(["tiny", "--length=128", "--dense"])
    sparse, dense = map(json.loads, capsys.readouterr().out.splitlines())
    assert dense["speedup"] == dense["seconds"] / sparse["seconds"]
    assert dense["parameters"] < sparse["parameters"]
    assert dense["index_loss"] == 0 < sparse["index_loss"]
