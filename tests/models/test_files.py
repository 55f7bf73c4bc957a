"""Loading and saving whole models."""

import itertools
import json
import shutil
import types
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import nnx

import jax_msa
from jax_msa import models
from jax_msa.models import saving
from tests.models.checkpoints import (
    LLAMA,
    SELECTION,
    TOKENS,
    arrays,
    assert_same_parameters,
    logits,
    write_checkpoint,
)
from tests.support.layer_cases import assert_close, normal

M3 = "minimax_m3_vl_text"


def rewrite(folder, change):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(path)), path)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def saved_config(folder):
    return json.loads((folder / "config.json").read_text())


def test_a_saved_model_reopens_as_sparse_with_its_dense_files_unchanged(
    model, dense_folder, tmp_path
):
    models.save_pretrained(model, tmp_path)
    reopened = models.from_pretrained(tmp_path, top_k_blocks=3)
    assert_same_parameters(reopened, model)
    attention = reopened.blocks.attention
    assert (attention.block_size, attention.top_k_blocks) == (4, 3)
    assert models.is_converted(str(tmp_path))
    assert not models.is_converted(dense_folder)
    assert len({path.stat().st_mode for path in tmp_path.rglob("*.*")}) == 1
    assert reopened.tokenizer == model.tokenizer == models.Tokenizer.from_folder(str(tmp_path))
    assert "chat_template.jinja" in dict(reopened.tokenizer.files)
    saved, original = (
        safetensors.numpy.load_file(each / "model.safetensors") for each in (tmp_path, dense_folder)
    )
    jax.tree.map(np.testing.assert_array_equal, saved, original)
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["model.safetensors"]

    # as version 0.2 saved it
    (tmp_path / "index_branch/model.safetensors").rename(tmp_path / "index_branch.safetensors")
    assert_same_parameters(models.from_pretrained(tmp_path), model)


def test_an_untrained_index_stays_untrained(model, tmp_path):
    untrained = nnx.clone(model)
    untrained.mark_index_untrained()
    models.save_pretrained(untrained, tmp_path)
    assert not models.from_pretrained(tmp_path).index_is_trained
    assert not models.is_converted(tmp_path)
    assert "auto_map" not in saved_config(tmp_path)


def test_adapters_are_merged(model, tmp_path):
    adapted = nnx.clone(model)
    models.add_lora(adapted, 2)
    for part in (adapted.blocks.up, adapted.blocks.attention.query):
        part.lora_b[...] += normal(*part.lora_b.shape)
    models.save_pretrained(adapted, tmp_path)
    expected = logits(adapted, TOKENS)
    assert_close(logits(models.from_pretrained(tmp_path), TOKENS), expected)
    assert abs(expected - logits(model, TOKENS)).max() > 0.1


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [(7e4, "float16", "float16, .* pass dtype='bfloat16'"), (np.nan, None, "float32")],
)
def test_a_weight_that_is_not_finite_is_never_written(value, dtype, message, model, tmp_path):
    broken = nnx.clone(model)
    broken.blocks.up.kernel[1, 2, 3] = value
    with pytest.raises(ValueError, match=f"up_proj.weight is not finite in {message}"):
        models.save_pretrained(broken, tmp_path, dtype=dtype)
    assert not any(tmp_path.iterdir())


def test_saving_over_a_folder_keeps_nothing_of_the_old_model(model, tmp_path):
    models.save_pretrained(model, tmp_path)
    old = "generation_config.json", "tokenizer.model", "adapter_config.json", "pytorch_model.bin"
    for name in (*old, "notes.txt"):
        (tmp_path / name).write_text("{}")
    bare = models.from_pretrained(write_checkpoint(tmp_path / "mine"), index_branch=False)
    bare.tokenizer = None
    models.save_pretrained(bare, tmp_path)
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"config.json", "model.safetensors", "notes.txt", "mine"}


@pytest.mark.parametrize("has_model", [False, True])
def test_a_users_own_files_survive_a_save(has_model, model, tmp_path):
    if has_model:
        models.save_pretrained(model, tmp_path)
    mine = ["pytorch_model_best.bin", "adapter_model.py", "model-best-of-run.safetensors"]
    mine += ["model.json", "parameters/rates.txt", "transformers/model.safetensors"]
    for path in (tmp_path / name for name in mine):
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    models.save_pretrained(model, tmp_path)
    assert [name for name in mine if not (tmp_path / name).exists()] == []


@pytest.mark.filterwarnings("ignore:vLLM needs")
@pytest.mark.parametrize("name", ["config.json", "transformers/model.safetensors"])
def test_a_file_that_is_no_models_is_not_overwritten(name, tmp_path):
    model = models.from_config(LLAMA | {"model_type": "qwen3", "head_dim": 8}, **SELECTION)
    (write_checkpoint(tmp_path) / "transformers").mkdir()
    (tmp_path / name).write_text('{"rate": 1}')
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=name):
        models.save_pretrained(model, tmp_path, model_type=M3)
    assert contents(tmp_path) == before


def test_old_shards_of_any_name_go_but_nothing_outside_the_folder(model, tmp_path):
    models.save_pretrained(model, original := tmp_path / "original")
    before = contents(original)
    (linked := tmp_path / "linked").mkdir()
    for path in original.iterdir():
        (linked / path.name).symlink_to(path)
    (linked / "part_1.safetensors").touch()
    shards = {"a": "part_1.safetensors", "b": "../original/model.safetensors"}
    (linked / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    models.save_pretrained(model, linked, dtype="bfloat16")
    assert contents(original) == before
    assert {path.name for path in linked.iterdir()} == {path.name for path in original.iterdir()}


def test_the_generation_config_belongs_to_the_model(tmp_path):
    (write_checkpoint(tmp_path) / "tokenizer.json").unlink()
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    models.save_pretrained(models.from_pretrained(tmp_path, index_branch=False), tmp_path / "new")
    assert models.from_pretrained(tmp_path / "new", index_branch=False).config.end_tokens == [5, 6]


@pytest.mark.parametrize(("old", "new"), [("model.embed_tokens", "lm_head"), ("model.", "")])
def test_a_tied_model_loads_under_the_names_that_transformers_takes(old, new, model, tmp_path):
    write_checkpoint(tmp_path)
    rewrite(tmp_path, lambda tensors: {n.replace(old, new): each for n, each in tensors.items()})
    found = models.from_pretrained(tmp_path, index_branch=False)
    np.testing.assert_array_equal(found.embedding.embedding[...], model.embedding.embedding[...])


def test_a_window_that_spans_the_context_stays_off_when_the_context_grows(tmp_path):
    window = {"model_type": "mistral", "sliding_window": 64, "max_position_embeddings": 64}
    write_checkpoint(tmp_path, LLAMA | window | {"attention_dropout": 0.1})
    scaling = {"rope_type": "yarn", "factor": 2.0}
    model = models.from_pretrained(tmp_path, index_branch=False, rope_scaling=scaling)
    assert model.config.to_dict()["sliding_window"] is None


def test_rival_rope_settings_are_read_as_in_transformers_and_saved_as_one(tmp_path):
    length = "original_max_position_embeddings"
    rope = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, length: 1024}, length: 8}
    write_checkpoint(tmp_path, LLAMA | rope | {"rope_parameters": {"rope_theta": 1e6}})
    with pytest.warns(UserWarning, match="rope_theta is 10000"):
        config = models.from_pretrained(tmp_path, index_branch=False).config.to_dict()
    assert (config["rope_theta"], config["rope_scaling"][length]) == (10_000, 8)
    assert not {"rope_parameters", length} & config.keys()


@pytest.mark.filterwarnings("ignore:vLLM needs")
def test_the_m3_form_keeps_small_gains_in_bfloat16_and_is_read_back(tmp_path):
    model = models.from_config(LLAMA | {"model_type": "qwen3", "head_dim": 8}, **SELECTION)
    attention, small = model.blocks.attention, np.abs(normal(2, 16)) / 1000
    model.blocks.attention_norm.scale[...] = small
    attention.value.kernel[...] *= 1000
    attention.query_norm.scale[...], attention.key_norm.scale[...] = small[:, :8], 1 / small[:, :8]
    nnx.update(model, jax.tree.map(lambda x: x.astype("bfloat16").astype("f"), nnx.state(model)))
    models.save_pretrained(model, tmp_path, dtype="bfloat16", model_type=M3)
    rewrite(tmp_path, lambda tensors: {n: each.astype("bfloat16") for n, each in tensors.items()})
    assert_close(logits(models.from_pretrained(tmp_path), TOKENS), logits(model, TOKENS), 2**-8)

    assert saved_config(tmp_path)["layer_types"] == ["minimax_m3_sparse"] * 2
    served = {n for p in tmp_path.glob("*.safetensors") for n in safetensors.numpy.load_file(p)}
    parts = [
        f"self_attn.{n}_{kind}"
        for n in ("q", "k", "index_q", "index_k")
        for kind in ("proj", "norm")
    ]
    parts += ["self_attn.v_proj", "self_attn.o_proj", "input_layernorm", "post_attention_layernorm"]
    parts += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    names = [f"model.layers.{n}.{part}" for n in range(2) for part in parts]
    assert served == {
        f"{n}.weight" for n in (*names, "model.embed_tokens", "model.norm", "lm_head")
    }

    # Version 0.2 wrote one file, under transformers' names.
    theirs = safetensors.numpy.load_file(tmp_path / "transformers/model.safetensors")
    expected = models.from_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: tensors | theirs)
    config = saved_config(tmp_path)
    del config["transformers_weights"], config["jax_msa"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_parameters(models.from_pretrained(tmp_path), expected)


def test_a_converted_model_opens_as_the_dense_one(model, tmp_path):
    models.save_pretrained(model, tmp_path)
    dense = models.from_pretrained(tmp_path, index_branch=False)
    assert dense.blocks.attention.mode == "dense"
    models.save_pretrained(dense, tmp_path)
    assert not models.is_converted(tmp_path)
    assert not (tmp_path / "index_branch").exists()


def test_shards_replace_a_single_file_and_the_reverse(model, tmp_path, monkeypatch):
    (write_checkpoint(tmp_path) / "notes.txt").write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(saving, "SHARD_BYTES", 8000)
        models.save_pretrained(model, tmp_path)
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 2
    assert not (tmp_path / "model.safetensors").exists()
    assert_same_parameters(models.from_pretrained(tmp_path), model)
    index = (tmp_path / "model.safetensors.index.json").read_bytes()
    models.save_pretrained(model, tmp_path)
    assert [path.name for path in tmp_path.glob("model[.-]*")] == ["model.safetensors"]
    assert (tmp_path / "notes.txt").read_text() == "mine"
    (tmp_path / "model.safetensors.index.json").write_bytes(index)  # as transformers may leave it
    assert_same_parameters(models.from_pretrained(tmp_path), model)


def test_a_failed_save_leaves_the_folder_as_it_was(model, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    before = contents(write_checkpoint(tmp_path))
    monkeypatch.setattr(saving, "_write_json", full_disk)
    with pytest.raises(OSError, match="No space"):
        models.save_pretrained(model, tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("moves", [1, 6, 12])
def test_a_save_that_is_interrupted_among_its_last_moves_is_undone(
    moves, model, tmp_path, monkeypatch
):
    count = itertools.count()

    def rename(source, target):
        if source.name.isdigit() or next(count) != moves:  # A shard is first named by its number.
            return source.replace(target)
        raise KeyboardInterrupt

    before = contents(write_checkpoint(tmp_path))
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        models.save_pretrained(model, tmp_path)
    assert contents(tmp_path) == before


def test_a_base_inside_a_given_rope_scaling_counts(dense_folder):
    scaling = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    model = models.from_pretrained(dense_folder, index_branch=False, rope_scaling=scaling)
    assert model.blocks.attention.rope_theta == model.config.to_dict()["rope_theta"] == 500


def test_a_rope_scaling_is_saved_where_transformers_reads_it(tmp_path):
    write_checkpoint(tmp_path, LLAMA | {"max_position_embeddings": 64})
    scaled = models.from_pretrained(tmp_path, rope_scaling={"rope_type": "yarn", "factor": 4.0})
    models.save_pretrained(scaled, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["rope_scaling"]["original_max_position_embeddings"] == 64
    assert config["max_position_embeddings"] == 256
    found = models.from_pretrained(tmp_path).blocks.attention.rope_scaling
    assert found == scaled.blocks.attention.rope_scaling
    for key in ("rope_type", "type"):
        further = models.from_pretrained(tmp_path, rope_scaling={key: "yarn", "factor": 8.0})
        assert further.blocks.attention.rope_scaling == found | {"factor": 8.0}


def test_a_folder_of_version_0_1_opens_whole(dense_folder, tmp_path):
    """The folder is written as that version's convert.py wrote it."""

    def layers(kind, **shapes):
        return {name: {kind: normal(2, *shape, seed=len(name))} for name, shape in shapes.items()}

    attention = layers("kernel", query=(16, 16), key=(16, 8), value=(16, 8), out=(16, 16))
    attention |= layers("kernel", index_query=(16, 8), index_key=(16, 8))
    attention |= layers("scale", index_query_norm=(8,), index_key_norm=(8,))
    blocks = layers("kernel", gate=(16, 24), up=(16, 24), down=(24, 16))
    blocks |= layers("scale", attention_norm=(16,), feed_forward_norm=(16,))
    parameters = {
        "blocks": blocks | {"attention": attention},
        "embedding": {"embedding": normal(256, 16)},
        "head": {"kernel": normal(16, 256)},
        "norm": {"scale": normal(16)},
    }
    description = """{"attention": {"num_heads": 2, "num_kv_heads": 1, "head_dim": 8,
        "out_features": null, "index_branch": true, "num_index_heads": 1, "num_index_key_heads": 1,
        "index_head_dim": 8, "top_k_blocks": 2, "block_size": 4, "local_blocks": 1,
        "init_blocks": 0, "selection_dtype": null, "qk_norm": false, "index_norm": true,
        "norm_epsilon": 1e-05, "rotary_dim": 8, "index_rotary_dim": 8, "rope_theta": 300.0,
        "use_bias": false, "use_sinks": false, "param_dtype": "float32",
        "deterministic_gradients": false, "implementation": null, "decode": false},
        "layers": 2, "features": 16, "hidden_features": 24, "vocabulary": 256,
        "tied_embedding": false, "norm_epsilon": 1e-05, "dtype": "bfloat16"}"""
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "parameters", jax.device_put(parameters))
    (tmp_path / "model.json").write_text(description)
    shutil.copy(dense_folder / "tokenizer.json", tmp_path)

    opened = models.from_pretrained(tmp_path)
    models.save_pretrained(opened, tmp_path / "new")
    options = json.loads(description)["attention"] | {"dtype": "bfloat16"}
    for model in (opened, models.from_pretrained(tmp_path / "new")):
        jax.tree.map(np.testing.assert_array_equal, arrays(model), parameters)
        assert {name: getattr(model.blocks.attention, name) for name in options} == options
        assert model.norm.epsilon == 1e-5
        assert model.tokenizer.encode("ab").tolist() == [97, 98]
    dense = arrays(models.from_pretrained(tmp_path, index_branch=False))
    assert dense["blocks"]["attention"].keys() == {"query", "key", "value", "out"}

    models.save_pretrained(opened, replaced := shutil.copytree(tmp_path, tmp_path / "replaced"))
    assert not any((replaced / name).exists() for name in ("model.json", "parameters"))

    shutil.rmtree(tmp_path / "parameters")
    with pytest.raises(models.CheckpointError, match=r"cannot read .*parameters"):
        models.from_pretrained(tmp_path)
    (tmp_path / "model.json").write_text("{}")
    with pytest.raises(models.CheckpointError, match=r"model\.json describes no model"):
        models.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("config", "shapes", "message"),
    [
        ({"model_type": "gpt2"}, {}, "model_type .* 'gpt2'"),
        ({"model_type": M3}, {}, "only if save_pretrained wrote it"),
        ({"transformers_weights": "../model.safetensors"}, {}, "not inside"),
        ({"hidden_act": "gelu"}, {}, "hidden_act"),
        ({"vocab_size": "256"}, {}, "vocab_size must be an int"),
        ({"num_hidden_layers": True}, {}, "num_hidden_layers must be an int"),
        ({"rope_scaling": {"rope_type": "longrope"}}, {}, "longrope"),
        ({"model_type": "mistral", "sliding_window": 8}, {}, "sliding"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "quantization_config"),
        ({"tie_word_embeddings": False}, {}, "lacks 'lm_head.weight'"),
        ({"num_key_value_heads": 3}, {}, "must divide num_heads=2"),
        ({"jax_msa": {}}, {}, "lacks index_branch/model.safetensors; copy it there, or delete"),
        ({"jax_msa": {"top_k": 4}}, {}, "jax_msa may hold .* but is {'top_k': 4}"),
        ({}, {"layers.1.self_attn.k_proj": None}, "lacks 'model.layers.1.self_attn.k_proj.weight'"),
        ({}, {"layers.0.mlp.up_proj": (24, 8)}, r"up_proj.weight' must be \[24, 16\]"),
        ({}, {"layers.0.mlp.router": (4,)}, "no place for .*router"),
    ],
)
def test_a_checkpoint_that_cannot_be_loaded_is_named(config, shapes, message, tmp_path):
    with pytest.raises(models.CheckpointError, match=message):
        models.from_pretrained(write_checkpoint(tmp_path, LLAMA | config, **shapes))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_file_is_named(name, tmp_path):
    path = write_checkpoint(tmp_path) / name
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(models.CheckpointError, match=f"cannot read .*{name}"):
        models.from_pretrained(tmp_path)


def test_a_file_is_not_taken_for_a_hub_name(dense_folder):
    with pytest.raises(models.CheckpointError, match="is a file"):
        models.from_pretrained(str(dense_folder / "model.safetensors"))


def test_what_transformers_could_not_reproduce_is_refused(model, dense_folder, tmp_path):
    with pytest.raises(TypeError, match=r"decides \['use_sinks'\]"):
        models.from_pretrained(dense_folder, use_sinks=True, **SELECTION)
    with pytest.raises(ValueError, match="needs model_type='qwen3'"):
        models.save_pretrained(model, tmp_path, model_type="minimax_m3_vl_text")
    with pytest.raises(ValueError, match="but got int8"):
        models.save_pretrained(model, tmp_path, dtype="int8")
    assert not any(tmp_path.iterdir())


def test_a_failure_inside_flax_shows_its_cause(monkeypatch):
    def import_module(name):
        raise AttributeError("jax.core has no Effect")

    monkeypatch.setattr(jax_msa, "importlib", types.SimpleNamespace(import_module=import_module))
    with pytest.raises(ImportError, match="has no Effect"):
        from jax_msa import SparseAttention  # noqa: F401
