"""The training, conversion and generation scripts, from end to end on tiny models."""

import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import convert
import data
import generate
import pretrained
import train
from jax_msa import is_index_parameter
from tests.support.layer_cases import (
    assert_close,
    call,
    exact_and_quick,  # noqa: F401
    normal,
    parameters,
)

LLAMA = {
    "model_type": "llama",
    "vocab_size": 128,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "tie_word_embeddings": True,
    "quantization_config": None,
}
LAYER_SHAPES = {
    "input_layernorm": (16,),
    "post_attention_layernorm": (16,),
    "self_attn.q_proj": (16, 16),
    "self_attn.k_proj": (8, 16),
    "self_attn.v_proj": (8, 16),
    "self_attn.o_proj": (16, 16),
    "mlp.gate_proj": (24, 16),
    "mlp.up_proj": (24, 16),
    "mlp.down_proj": (16, 24),
}
SOURCES = Path(train.__file__).parent


def write_checkpoint(folder, config=LLAMA, **changed_shapes):
    shapes = {"embed_tokens": (128, 16), "norm": (16,)}
    shapes |= {
        f"layers.{n}.{name}": shape for n in range(2) for name, shape in LAYER_SHAPES.items()
    }
    weights = {
        f"model.{name}.weight": normal(*shape, seed=n) / 2
        for n, (name, shape) in enumerate((shapes | changed_shapes).items())
        if shape
    }
    characters = {"type": "BPE", "vocab": {chr(n): n for n in range(128)}, "merges": []}
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": characters}))
    return folder


def test_training_lowers_both_losses(tmp_path, monkeypatch, capsys):
    attention = {"num_heads": 2, "head_dim": 8, "block_size": 8, "top_k_blocks": 2}
    model = train.ModelConfig(attention | {"implementation": "xla"}, 1, 32, 32)
    for name in ("CPU", "GPU"):
        monkeypatch.setattr(train, name, dataclasses.replace(train.CPU, model=model, length=64))
    train.main(["--steps=60", f"--data={SOURCES}", f"--output={tmp_path}", "--compare-dense"])

    sparse, dense = json.loads((tmp_path / "curves.json").read_text())["runs"].values()
    for run in (sparse, dense):
        assert run["held_out"][-1]["step"] == 60
        assert run["held_out"][-1]["loss"] < run["held_out"][0]["loss"] - 1
    assert sparse["training"][-1]["index_loss"] < sparse["training"][0]["index_loss"] / 2
    assert sparse["held_out"][0]["mass_recall"] < sparse["held_out"][-1]["mass_recall"] < 1

    # Same seed, same tokens: until the warm-up ends, the two runs train the same model.
    assert_close(
        *([record["loss"] for record in run["training"][:12]] for run in (sparse, dense)), 1e-3
    )
    assert "tokens/s" in capsys.readouterr().err
    for name in ("curves.png", "selection.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


def test_a_frequent_token_s_gradient_is_summed_in_float32():
    """A bfloat16 sum stops growing after a few hundred equal terms."""
    attention = {"num_heads": 1, "head_dim": 8, "implementation": "xla"}
    tokens = np.zeros((1, 2048), np.int32)

    def gradient(dtype):
        config = train.ModelConfig(attention, 1, 16, 16, dtype=dtype)
        grad = nnx.jit(nnx.grad(lambda model: model(tokens, mode="dense")[0][..., 0].mean()))
        return grad(train.Decoder(config, rngs=nnx.Rngs(0))).embedding.embedding[...]

    found, expected = gradient("bfloat16"), gradient("float32")
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


def test_an_empty_folder_gets_one_line(tmp_path):
    command = [sys.executable, train.__file__, "--data", str(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: found no text in")
    assert "Traceback" not in result.stderr


@pytest.mark.filterwarnings("ignore:.*kernels")
@pytest.mark.parametrize("fine_tune_steps", [0, 3])
def test_conversion_saves_a_model_that_generates(fine_tune_steps, tmp_path, capsys):
    source, output = write_checkpoint(tmp_path / "dense"), tmp_path / "converted model"
    arguments = [f"--model={source}", f"--data={SOURCES}", f"--output={output}", "--dtype=float32"]
    arguments += ["--length=32", "--block-size=4", "--top-k-blocks=2", "--held-out=4"]
    convert.main([*arguments, "--warmup-steps=40", f"--fine-tune-steps={fine_tune_steps}"])
    results = json.loads((output / "report.json").read_text())["held_out"]
    assert results["trained index"]["mass_recall"] > results["untrained index"]["mass_recall"]
    assert ("fine-tuned" in results) == bool(fine_tune_steps)

    model, before = pretrained.restore(output), parameters(pretrained.load_dense(source)[0])
    changed = jax.tree.map(lambda a, b: bool((a != b).any()), before, parameters(model))
    for path, is_changed in jax.tree.leaves_with_path(changed):
        assert is_changed == (is_index_parameter(path) or fine_tune_steps > 0), path

    with pytest.raises(data.InputError, match="already holds a model"):
        convert.main(arguments)
    capsys.readouterr()
    generate.main([str(output), "import", "--tokens=3"])
    assert len(capsys.readouterr().out) > len("import\n")


@pytest.mark.filterwarnings("ignore:.*kernels")
def test_generation_matches_the_full_pass_token_for_token(tmp_path):
    model, _ = pretrained.load_dense(write_checkpoint(tmp_path), block_size=4, top_k_blocks=2)
    prompts = [list(range(15)), [7, 8]]
    generated = generate.generate(model, prompts, 12)
    tokens = [
        [*prompt, *row, *[0] * (15 - len(prompt))]
        for prompt, row in zip(prompts, generated, strict=True)
    ]
    likeliest = call(model, np.array(tokens))[0].argmax(axis=-1)
    np.testing.assert_array_equal(generated, [likeliest[0, 14:26], likeliest[1, 1:13]])
    assert len(np.unique(generated)) > 3
    assert not nnx.state(model, nnx.Cache)


@pytest.mark.parametrize(
    ("config", "shapes", "message"),
    [
        ({"model_type": "gpt2"}, {}, "model_type .* 'gpt2'"),
        ({"hidden_act": "gelu"}, {}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "llama3"}}, {}, "rope_scaling"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "quantization_config"),
        ({"tie_word_embeddings": False}, {}, "lacks 'lm_head.weight'"),
        ({}, {"layers.1.self_attn.k_proj": None}, "layer 1: weights lacks 'k_proj.weight'"),
        ({}, {"layers.0.mlp.up_proj": (24, 8)}, r"up_proj.weight' must be \[24, 16\]"),
        ({}, {"layers.0.mlp.router": (4,)}, "no place for .*router"),
    ],
)
def test_a_checkpoint_that_cannot_be_loaded_is_named(config, shapes, message, tmp_path):
    with pytest.raises(data.InputError, match=message):
        pretrained.load_dense(write_checkpoint(tmp_path, LLAMA | config, **shapes))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_file_is_named(name, tmp_path):
    path = write_checkpoint(tmp_path / "dense") / name
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(data.InputError, match=f"cannot read .*{name}"):
        convert.main([f"--model={path.parent}", f"--data={SOURCES}", f"--output={tmp_path}"])


def test_a_file_is_not_taken_for_a_hub_name(tmp_path):
    with pytest.raises(data.InputError, match="is a file"):
        pretrained.locate(str(write_checkpoint(tmp_path) / "model.safetensors"))


def test_a_saved_truncation_or_padding_is_ignored(tmp_path):
    path = write_checkpoint(tmp_path) / "tokenizer.json"
    truncation = {"max_length": 4, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    padding = {"strategy": {"Fixed": 20}, "direction": "Right", "pad_token": "a"}
    saved = {"truncation": truncation, "padding": padding | {"pad_id": 97, "pad_type_id": 0}}
    path.write_text(json.dumps(json.loads(path.read_text()) | saved))
    assert pretrained.load_tokenizer(tmp_path).encode("import").ids == list(b"import")


def test_tokens_that_the_model_lacks_are_refused(tmp_path):
    source = write_checkpoint(tmp_path, LLAMA | {"vocab_size": 100}, embed_tokens=(100, 16))
    with pytest.raises(data.InputError, match=r"gives token 1\d\d, and the model has 100"):
        convert.main([f"--model={source}", f"--data={SOURCES}", f"--output={tmp_path / 'new'}"])


def test_a_model_that_gives_nan_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(convert.steps, "evaluate_dense", lambda *_: {"loss": np.nan})
    source, output = write_checkpoint(tmp_path / "dense"), tmp_path / "converted"
    with pytest.raises(data.InputError, match="perplexity is nan for 'dense'"):
        convert.main([f"--model={source}", f"--data={SOURCES}", f"--output={output}"])
    assert not any(output.iterdir())


def test_generation_names_what_it_cannot_use(tmp_path):
    def fails_with(message, *arguments):
        with pytest.raises(data.InputError, match=message):
            generate.main([str(tmp_path), *arguments])

    source = write_checkpoint(tmp_path / "dense")
    pretrained.save(tmp_path, *pretrained.load_dense(source), source)
    fails_with("not valid UTF-8", "a\udcff")
    fails_with("16,777,216 tokens at most", "a", f"--tokens={2**24}")
    shutil.rmtree(tmp_path / "parameters")
    fails_with("cannot read .*parameters", "a")
    (tmp_path / "model.json").write_text("{}")
    fails_with("model.json describes no model", "a")
