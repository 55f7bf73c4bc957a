"""Imported layers and whole models against the transformers library, which needs PyTorch."""

import json

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="the comparison with transformers needs PyTorch")
transformers = pytest.importorskip("transformers", minversion="5.13")

import generate  # noqa: E402
import pretrained  # noqa: E402
from data import InputError  # noqa: E402
from jax_msa import SparseAttention  # noqa: E402
from tests.support.layer_cases import (  # noqa: E402
    assert_close,
    call,
    exact_and_quick,  # noqa: F401
)

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 0.01,
}
ROPE = {"rope_type": "default", "rope_theta": 300.0}
TOKENS = np.random.default_rng(0).integers(50, size=(2, 40))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def randomised(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    return model.eval()


def dense_model(family, **options):
    config = transformers.AutoConfig.for_model(
        family, **SIZES, rope_parameters=dict(ROPE), **options
    )
    return randomised(transformers.AutoModelForCausalLM.from_config(config))


def check_first_layer(model, **options):
    attention, seen = model.layers[0].self_attn, {}
    attention.register_forward_hook(
        lambda _, __, inputs, outputs: seen.update(x=inputs["hidden_states"], out=outputs[0]),
        with_kwargs=True,
    )
    model(torch.tensor(TOKENS))
    config = json.loads(model.config.to_json_string(use_diff=False))
    layer = SparseAttention.from_transformers(config, attention.state_dict(), **options)
    assert_close(call(layer, seen["x"].numpy())[0], seen["out"].numpy())


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("qwen3", {"head_dim": 16})])
def test_a_dense_layer_with_every_block_selected(family, options, bias):
    model = dense_model(family, attention_bias=bias, **options)
    check_first_layer(model.model, block_size=8, top_k_blocks=5)


def test_a_minimax_layer():
    config = transformers.MiniMaxM3VLTextConfig(
        **SIZES,
        head_dim=16,
        rope_parameters=ROPE | {"partial_rotary_factor": 0.5},
        index_n_heads=2,
        index_head_dim=12,
        index_block_size=4,
        index_topk_blocks=4,
        index_local_blocks=2,
        layer_types=["indexed_attention"] * 2,
        mlp_layer_types=["dense"] * 2,
        dense_intermediate_size=16,
        bos_token_id=None,
        eos_token_id=None,
    )
    check_first_layer(randomised(transformers.MiniMaxM3VLTextModel(config)))


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {"tie_word_embeddings": True}), ("qwen3", {"head_dim": 16})]
)
def test_a_whole_model_from_sharded_files(family, options, tmp_path):
    original = dense_model(family, **options)
    original.save_pretrained(tmp_path, max_shard_size="30KB")
    model, _ = pretrained.load_dense(tmp_path, block_size=8, top_k_blocks=5)
    assert_close(call(model, TOKENS)[0], original(torch.tensor(TOKENS)).logits.numpy())


def test_smollm2_logits_and_greedy_text():
    try:
        folder = pretrained.locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    except InputError as error:
        pytest.skip(str(error))
    text = "The capital of France is Paris. The capital of Italy is Rome. The capital of Spain is"
    prompt = pretrained.load_tokenizer(folder).encode(text).ids
    original = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model, _ = pretrained.load_dense(folder, block_size=8, top_k_blocks=4)
    tokens = torch.tensor([prompt])
    assert_close(call(model, tokens.numpy())[0], original(tokens).logits.numpy(), 1e-4)
    expected = original.generate(tokens, max_new_tokens=8, do_sample=False)[:, len(prompt) :]
    np.testing.assert_array_equal(generate.generate(model, [prompt], 8), expected.numpy())
