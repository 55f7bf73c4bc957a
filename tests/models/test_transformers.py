"""Whole models against the transformers library, in both directions. They need PyTorch."""

import shutil
import sys

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="the comparison with transformers needs PyTorch")
transformers = pytest.importorskip("transformers", minversion="5.13")

from flax import nnx  # noqa: E402

from jax_msa import is_index_parameter, models  # noqa: E402
from jax_msa.models.names import stored_parameters  # noqa: E402
from tests.models.checkpoints import SELECTION, TOKENS, logits  # noqa: E402
from tests.support.layer_cases import assert_close, normal  # noqa: E402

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


def reopened(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def converted(folder, **options):
    """A model with a random index, which stands for a trained one."""
    model = models.from_pretrained(folder, **SELECTION | {"top_k_blocks": 3} | options)
    for seed, (_, each) in enumerate(nnx.to_flat_state(nnx.state(model, is_index_parameter))):
        each[...] = normal(*each.shape, seed=seed)
    return model


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """A saved Llama whose index heads are wider than the attention's, and the model."""
    folder = tmp_path_factory.mktemp("shipped")
    with torch.no_grad():
        save_dense(folder, "llama", tie_word_embeddings=True)
    model = converted(folder, index_head_dim=16, index_rotary_dim=4, rope_scaling=YARN)
    models.save_pretrained(model, folder)
    return folder, model


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("llama", {"attention_bias": True}, {"num_index_heads": 4, "num_index_key_heads": 2}),
        ("mistral", {"sliding_window": None}, {"index_norm": False, "index_rotary_dim": 0}),
        pytest.param(
            *("qwen2", {}, {"num_index_heads": 1, "selection_dtype": "float8_e4m3fn"}),
            marks=pytest.mark.skipif(
                jax.__version__ == "0.10.0",
                reason="under conftest.py's XLA flags, it rounds to FP8 by way of float16",
            ),
        ),
        ("qwen3", {"head_dim": 16}, {"init_blocks": 1, "local_blocks": 2, "top_k_blocks": 4}),
    ],
)
def test_a_saved_model_is_the_dense_one_and_with_our_file_the_sparse_one(
    family, settings, options, tmp_path
):
    dense = their_logits(save_dense(tmp_path / "dense", family, **settings))
    model = converted(tmp_path / "dense", **options)
    assert_close(logits(model, TOKENS, "dense"), dense)
    models.save_pretrained(model, tmp_path / "saved")
    sparse = their_logits(reopened(tmp_path / "saved", trust_remote_code=True))
    assert_close(sparse, logits(model, TOKENS))
    assert abs(sparse - dense).max() > 0.01
    np.testing.assert_array_equal(their_logits(reopened(tmp_path / "saved")), dense)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_padding_packing_and_caches_move_no_block(attention, shipped, monkeypatch):
    folder, model = shipped
    theirs = reopened(folder, trust_remote_code=True, attn_implementation=attention)
    monkeypatch.setattr(sys.modules[type(theirs).__module__], "SCORES_PER_CHUNK", 2000)
    tokens, expected = torch.tensor(TOKENS).long(), logits(model, TOKENS)
    packed = torch.cat([tokens[1:, :7], tokens[:1]], dim=1)
    positions = torch.cat([torch.arange(7), torch.arange(32)])[None]
    found = theirs(packed, position_ids=positions, use_cache=False).logits
    assert_close(found[0, 7:].numpy(), expected[0])

    mask = torch.ones(2, 24, dtype=torch.long)
    mask[1, :3] = 0
    prompts = torch.stack([tokens[0, :24], tokens[1, :24].roll(3)])
    options = {"max_new_tokens": 6, "eos_token_id": None, "pad_token_id": 0}
    wanted = models.generate(model, [TOKENS[0, :24], TOKENS[1, :21]], 6, end_tokens=[])
    for cache in ("dynamic", "static"):
        found = theirs.generate(prompts, attention_mask=mask, cache_implementation=cache, **options)
        assert found[:, 24:].tolist() == wanted


def test_a_model_is_fine_tuned_with_our_gradients_and_comes_back(shipped, tmp_path):
    folder, model = shipped
    theirs = reopened(folder, trust_remote_code=True).train()
    theirs.gradient_checkpointing_enable()
    tokens = torch.tensor(TOKENS).long()
    with torch.enable_grad():
        theirs(tokens, labels=tokens, use_cache=False).loss.backward()

    def loss(model):
        language, index = model.losses(TOKENS, np.roll(TOKENS, -1, axis=1))
        return language[:, :-1].mean() + index.mean()

    gradients = nnx.merge(nnx.graphdef(model), nnx.jit(nnx.grad(loss))(model))
    for stored in stored_parameters(gradients):
        found = np.stack([theirs.get_parameter(name).grad.numpy() for name in stored.names])
        found = found.swapaxes(1, 2) if stored.is_transposed else found
        assert_close(found if stored.is_stacked else found[0], stored.parameter[...], 1e-4)

    before = theirs(tokens, labels=tokens).loss
    torch.optim.AdamW(theirs.parameters(), 1e-3).step()
    assert theirs.eval()(tokens, labels=tokens).loss < before
    # The earlier index branch stays in the folder, and must not be read.
    theirs.save_pretrained(shutil.copytree(folder, tmp_path / "tuned"))
    tuned = their_logits(theirs)
    again = their_logits(reopened(tmp_path / "tuned", trust_remote_code=True))
    np.testing.assert_array_equal(again, tuned)
    assert_close(logits(models.from_pretrained(tmp_path / "tuned"), TOKENS), tuned)


def test_a_config_that_transformers_saves_alone_still_finds_the_index(shipped, tmp_path):
    folder, model = shipped
    copy = shutil.copytree(folder, tmp_path / "copy")
    transformers.AutoConfig.from_pretrained(copy, trust_remote_code=True).save_pretrained(copy)
    assert_close(their_logits(reopened(copy, trust_remote_code=True)), logits(model, TOKENS))


@pytest.mark.filterwarnings("ignore:vLLM needs")
def test_qwen3_with_yarn_runs_sparse_as_minimax_m3(tmp_path):
    save_dense(tmp_path, "qwen3", head_dim=16, tie_word_embeddings=True)
    model = converted(tmp_path, rope_scaling=YARN)
    models.save_pretrained(model, tmp_path / "m3", model_type="minimax_m3_vl_text")
    assert_close(their_logits(reopened(tmp_path / "m3")), logits(model, TOKENS))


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
    assert models.generate(model, [prompt], 20, mode="sparse") == [[int(token) for token in answer]]
