"""Whole models against the transformers library, in both directions. They need PyTorch."""

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="the comparison with transformers needs PyTorch")
transformers = pytest.importorskip("transformers", minversion="5.13")

from jax_msa import models  # noqa: E402
from tests.models.checkpoints import SELECTION, TOKENS, logits  # noqa: E402
from tests.support.layer_cases import assert_close  # noqa: E402

SIZES = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 0.01,
    "max_position_embeddings": 16,
}
YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def save_dense(folder, family, **options):
    rope = {"rope_type": "default", "rope_theta": 300.0}
    config = transformers.AutoConfig.for_model(family, **SIZES, rope_parameters=rope, **options)
    original = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    for parameter in original.parameters():
        parameter.normal_(std=0.3)
    original.save_pretrained(folder, max_shard_size="30KB")
    return original.eval()


def their_logits(model):
    return model(torch.tensor(TOKENS).long()).logits.numpy()


def reopened(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 16}),
    ],
)
def test_sharded_files_load_and_are_saved_as_the_dense_model(family, options, tmp_path):
    expected = their_logits(save_dense(tmp_path / "dense", family, **options))
    model = models.from_pretrained(tmp_path / "dense", **SELECTION)
    assert_close(logits(model, TOKENS, "dense"), expected)
    models.save_pretrained(model, tmp_path / "saved")
    np.testing.assert_array_equal(their_logits(reopened(tmp_path / "saved")), expected)


@pytest.mark.parametrize("tied", [False, True])
def test_qwen3_with_yarn_runs_sparse_as_minimax_m3(tied, tmp_path):
    save_dense(tmp_path, "qwen3", head_dim=16, tie_word_embeddings=tied)
    options = {"block_size": 4, "top_k_blocks": 3, "rope_scaling": YARN}
    model = models.from_pretrained(tmp_path, **SELECTION | options)
    models.save_pretrained(model, tmp_path / "m3", model_type="minimax_m3_vl_text")
    models.save_pretrained(model, tmp_path / "qwen3")
    sparse, dense = logits(model, TOKENS), logits(model, TOKENS, "dense")
    assert_close(their_logits(reopened(tmp_path / "m3")), sparse)
    assert_close(their_logits(reopened(tmp_path / "qwen3")), dense)
    assert abs(sparse - dense).max() > 0.01


@pytest.mark.slow
def test_smollm2_chats_as_in_transformers():
    try:
        folder = models.locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    except models.CheckpointError as error:
        pytest.skip(str(error))
    chat = [{"role": "user", "content": "What is the capital of Spain?"}]
    model = models.from_pretrained(folder, block_size=8, top_k_blocks=8, implementation="xla")
    prompt = model.tokenizer.encode_chat(chat)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = theirs.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    np.testing.assert_array_equal(prompt[None], tokens["input_ids"].numpy())
    original = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_close(logits(model, prompt[None]), original(**tokens).logits.numpy(), 1e-4)
    *answer, end = original.generate(**tokens, max_new_tokens=20, do_sample=False)[0, len(prompt) :]
    assert end == theirs.eos_token_id
    assert models.generate(model, [prompt], 20) == [[int(token) for token in answer]]
