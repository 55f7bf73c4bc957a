"""The decoder's losses and gradients, on one device and on meshes."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import whole_model
from jax_msa import ContextParallel, is_index_parameter, models
from jax_msa.layers.parameters import INDEX_PARTS
from jax_msa.models import chunks
from tests.models.checkpoints import LLAMA, SELECTION, TOKENS, arrays, logits
from tests.support.benchmarks import row_for_absent_gpus
from tests.support.layer_cases import assert_close

SEGMENT_IDS = np.array([[0] * 32, [0] * 11 + [1] * 21])
WEIGHTS = np.float32(TOKENS > 20) * np.float32([[1], [3]])
BATCH = models.Batch(TOKENS, np.roll(TOKENS, -1, axis=1), SEGMENT_IDS, WEIGHTS, WEIGHTS[::-1])
DESCENT = optax.sgd(1.0)


def copy(model):
    return jax.tree.map(lambda array: array.copy(), model)


def step_of_descent(model, batch=BATCH, **keywords):
    """The losses, and the parameters less their gradients."""
    model = copy(model)
    losses = models.train_step(
        model, nnx.Optimizer(model, DESCENT, wrt=nnx.Param), batch, **keywords
    )
    return jax.device_get(losses), arrays(model), model


def assert_same_step(found, expected):
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-4), found[:2], expected[:2])


def changed(model, before):
    """The names of the modules whose parameters differ from `before`."""
    same = jax.tree.map(np.array_equal, arrays(model), before)
    return {path[-2].key for path, is_same in jax.tree.leaves_with_path(same) if not is_same}


def with_entry(array, value, at=(1, 5)):
    array = array.copy()
    array[at] = value
    return array


@pytest.mark.slow
def test_a_step_descends_on_the_two_weighted_means(model):
    def objective(model):
        losses = model.losses(*BATCH[:2], segment_ids=SEGMENT_IDS, mode="sparse")
        means = [(each * w).sum() / w.sum() for each, w in zip(losses, BATCH[3:], strict=True)]
        return sum(means), dict(zip(("loss", "index_loss"), means, strict=True))

    gradients, losses = jax.jit(jax.grad(objective, has_aux=True))(model)
    expected = losses, jax.tree.map(np.subtract, arrays(model), arrays(gradients))
    assert_same_step(step_of_descent(model), expected)
    assert_same_step(step_of_descent(model, microbatches=2), expected)


def test_prompts_teach_the_index_branch_alone(model):
    *_, trained = step_of_descent(model, BATCH._replace(mask=0 * WEIGHTS))
    assert changed(trained, arrays(model)) == set(INDEX_PARTS)


def test_masks_of_every_form_give_the_mean():
    values, batch = np.float32([[1, 2, np.nan], [3, 6, np.nan]]), models.Batch(*[TOKENS[:, :3]] * 2)
    assert batch.mean(np.ones((2, 3))) == 1
    assert batch._replace(mask=[[True, True, False]]).mean(values) == 3
    assert batch._replace(mask=[0.125, 0.375, 0]).mean(values) == 3.5
    assert batch._replace(targets=[[7, -100, -100]] * 2).mean(values) == 2
    assert batch._replace(mask=[0, 0, 0]).mean(values) == 0
    assert batch._replace(mask=[0, 0, 0]).index_weights.all()
    with pytest.raises(ValueError, match=r"mask must be \[2, 3\]"):
        batch._replace(mask=[[1], [1]]).mean(values)


def test_ids_outside_the_vocabulary_have_no_plausible_loss(model):
    losses = jax.jit(
        lambda *arrays: model.losses(*arrays, segment_ids=SEGMENT_IDS, mode="dense")[0]
    )
    clean = np.asarray(losses(TOKENS, TOKENS))
    for target, loss in ((-100, 0), (-1, np.nan), (256, np.nan)):
        np.testing.assert_array_equal(
            losses(TOKENS, with_entry(TOKENS, target)), with_entry(clean, loss)
        )
    for token in (-1, 256):
        found = losses(with_entry(TOKENS, token), TOKENS)
        np.testing.assert_array_equal(found, with_entry(clean, np.nan, np.s_[1, 5:11]))


def test_padding_may_hold_any_id(model):
    at = np.s_[1, 5:11]
    masked = BATCH._replace(mask=with_entry(WEIGHTS, 0, at))
    expected = step_of_descent(
        model, masked._replace(index_mask=with_entry(BATCH.index_mask, 0, at))
    )
    padded = masked._replace(
        tokens=with_entry(TOKENS, 256, at), targets=with_entry(BATCH.targets, 256, at)
    )
    assert_same_step(step_of_descent(model, padded), expected)


@pytest.mark.parametrize(
    ("field", "value"), [("tokens", 256), ("targets", -1), ("index_mask", np.inf)]
)
def test_a_bad_batch_changes_nothing(model, field, value):
    batch = BATCH._replace(**{field: with_entry(getattr(BATCH, field), value)})
    losses, _, trained = step_of_descent(model, batch)
    assert np.isnan(list(losses.values())).all()
    assert not changed(trained, arrays(model))


@pytest.mark.slow
def test_16_bit_parameters_learn_and_decay_as_float32_ones_do():
    def trained(dtype):
        part = nnx.Dict(blocks=nnx.Dict(scale=nnx.Param(jnp.ones((2, 4), dtype))))
        part.embedding = nnx.Param(jnp.ones((2, 4), dtype))
        optimizer = models.make_optimizer(part, 2e-4, 400, weight_decay=1.0)
        gradients = jax.tree.map(lambda array: array * 1e-4, nnx.state(part))
        update = nnx.jit(nnx.Optimizer.update)
        for _ in range(400):
            update(optimizer, part, gradients)
        return 1 - np.float32([part.blocks.scale[0, 0], part.embedding[0, 0]])

    moved = trained(jnp.float32)
    np.testing.assert_allclose(moved, [0.044, 0.087], rtol=0.02)  # The matrix decays too.
    np.testing.assert_allclose(trained(jnp.bfloat16), moved, atol=2**-9)
    np.testing.assert_allclose(trained(jnp.float16), moved, atol=2**-11)


def test_the_optimizer_opens_the_state_that_version_0_2_stored(model):
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(lambda step: 1.0))
    apart = optax.partition(
        {True: adam, False: adam}, lambda tree: jax.tree.map_with_path(is_index_parameter, tree)
    )
    found, stored = (
        nnx.to_pure_dict(nnx.state(nnx.eval_shape(make, model)))
        for make in (
            lambda model: models.make_optimizer(model, 1e-3, 10),
            lambda model: nnx.Optimizer(model, apart, wrt=nnx.Param),
        )
    )
    assert found == stored


@pytest.mark.slow
def test_an_untrained_index_never_selects_unasked(dense_folder):
    model, tokens = models.from_pretrained(dense_folder, **SELECTION), TOKENS[:, :20]
    assert not jax.tree.map(lambda array: array.astype(jnp.bfloat16), model).index_is_trained
    dense, sparse = (logits(model, tokens, mode) for mode in ("dense", "sparse"))
    assert abs(dense - sparse).max() > 0.1
    assert_close(logits(model, tokens, None), dense)
    assert_close(model.last_logits(tokens, 1), dense[:, -1:])
    assert models.generate(model, tokens, 1) == dense[:, -1:].argmax(axis=-1).tolist()

    # A loop of the user's own, which names no mode.
    gradients = jax.jit(jax.grad(lambda model: model(tokens)[1].mean()))(model)
    model = jax.tree.map(jnp.subtract, model, gradients)
    assert model.index_is_trained
    assert_close(logits(model, tokens, None), logits(model, tokens, "sparse"))


def test_dense_steps_leave_the_index_untrained(model):
    (model := copy(model)).mark_index_untrained()
    before = arrays(model)
    optimizer = nnx.Optimizer(model, optax.add_decayed_weights(-0.1), wrt=nnx.Param)
    models.train_step(model, optimizer, BATCH, mode="dense")
    assert "query" in changed(model, before)
    assert changed(model, before).isdisjoint(INDEX_PARTS)
    assert not model.index_is_trained
    optimizer = nnx.Optimizer(model, DESCENT, wrt=is_index_parameter)
    with pytest.raises(ValueError, match="no index loss"):
        models.train_step(model, optimizer, BATCH, mode="dense")


@pytest.mark.slow
def test_lora_trains_the_adapters_and_the_index_and_merges(model):
    tuned = copy(model)
    models.add_lora(tuned, 2, alpha=4)
    assert_close(logits(tuned, TOKENS), logits(model, TOKENS))
    before, optimizer = arrays(tuned), models.make_optimizer(tuned, 1.0, 10, weight_decay=0.1)
    models.train_step(tuned, optimizer, BATCH)
    adapted = {"query", "key", "value", "out", "gate", "up", "down"}
    assert changed(tuned, before) == adapted | set(INDEX_PARTS)  # and no "base_module"
    merged = models.merge_lora(tuned)
    assert jax.tree.structure(merged) == jax.tree.structure(model)
    assert_close(logits(merged, TOKENS), logits(tuned, TOKENS), 1e-4)
    with pytest.raises(ValueError, match="has adapters already"):
        models.add_lora(tuned, 2)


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

    weights = np.full(tokens.shape, 0.5 / tokens.size, np.float32)
    batch = models.Batch(tokens, targets, None, weights, weights)
    keywords = {"mode": "dense", "context_parallel": None, "loss_samples": 1}
    in_a_step = jax.value_and_grad(lambda m: 2 * m.summed_losses(batch, None, False, **keywords)[0])
    traced = jax.jit(in_a_step).trace(model)
    jax.tree.map(assert_close, traced.lower().compile()(model), expected)
    assert "2,27,256]" not in str(traced.jaxpr)


def test_a_frequent_token_s_gradient_is_summed_in_float32():
    """A bfloat16 sum stops growing after a few hundred equal terms."""
    config = LLAMA | {"num_hidden_layers": 1, "tie_word_embeddings": False}
    tokens = np.zeros((1, 1024), np.int32)
    grad = jax.jit(jax.grad(lambda model: model(tokens, mode="dense")[0][..., 0].mean()))
    exact, narrow = (
        models.from_config(config, dtype=dtype, index_branch=False, implementation="xla")
        for dtype in ("float32", "bfloat16")
    )
    expected = grad(exact).embedding.embedding[...]
    for model in narrow, jax.tree.map(lambda array: array.astype(jnp.bfloat16), narrow):
        found = grad(model).embedding.embedding[...]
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
    with jax.set_mesh(jax.make_mesh(shape, ("data", "sequence"), (kind,) * 2)):
        sharded = models.from_pretrained(dense_folder, **SELECTION)
        twice = jax.tree.map(lambda array: np.repeat(array, 2, axis=0), BATCH)
        found = step_of_descent(sharded, twice, context_parallel=parallel, microbatches=2)
        generated = models.generate(sharded, TOKENS[:, :9], 3, mode="sparse")
        models.add_lora(tuned := copy(sharded), 2)
        for array in jax.tree.leaves(
            (sharded, found[2], tuned, models.merge_lora(tuned), models.from_config(LLAMA))
        ):
            assert array.addressable_shards[0].data.size * np.prod(shape) == array.size
    plain = models.from_pretrained(dense_folder, **SELECTION)
    assert_same_step(found, step_of_descent(plain))
    assert generated == models.generate(plain, TOKENS[:, :9], 3, mode="sparse")


def test_wrong_arrays_are_named(model):
    with pytest.raises(ValueError, match=r"tokens must be \[batch, tokens\]"):
        model(TOKENS[0])
    with pytest.raises(ValueError, match=r"targets must be \[2, 32\]"):
        model.losses(TOKENS, TOKENS[:, 1:])
    with pytest.raises(TypeError, match="tokens must be integers"):
        model(TOKENS / 2)
    with pytest.raises(ValueError, match="count must be at least 1"):
        model.last_logits(TOKENS, 0)
    with pytest.raises(ValueError, match="microbatches must divide the batch's 2 rows"):
        step_of_descent(model, microbatches=3)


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


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*kernels")
def test_the_benchmark_times_generation_in_both_modes(monkeypatch, capsys):
    monkeypatch.setitem(whole_model.MODELS, "tiny", LLAMA | {"head_dim": 64})
    whole_model.main(["tiny", "--length=128", "--dense", "--generate=3"])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["attention"] for row in rows] == ["sparse", "dense"]
    assert all(row["prefill_seconds"] > 0 < row["token_ms"] for row in rows)
