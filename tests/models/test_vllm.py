"""The MiniMax-M3 form in vLLM's own model class and loader, on a CPU. No kernel runs."""

import numpy as np
import pytest
import safetensors.numpy

from jax_msa import models
from jax_msa.layers.rotary import rotate
from tests.models.checkpoints import LLAMA

pytestmark = pytest.mark.slow


def test_vllm_takes_every_tensor_and_leaves_no_parameter_unset(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    pytest.importorskip("vllm", minversion="0.36")
    import torch
    from vllm import config, distributed
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms.cpu import CpuPlatform

    # It would prepare, and ask for, the kernels of a CPU.
    monkeypatch.setattr(CpuPlatform, "check_and_update_config", lambda *_: None)
    sizes = {"model_type": "qwen3", "head_dim": 128, "max_position_embeddings": 512}
    model = models.from_config(LLAMA | sizes, rope_scaling={"rope_type": "yarn", "factor": 2.0})
    models.save_pretrained(model, tmp_path, model_type="minimax_m3_vl_text")

    settings = config.VllmConfig(
        model_config=config.ModelConfig(str(tmp_path), skip_tokenizer_init=True, dtype="float32"),
        device_config=config.DeviceConfig("cpu"),
    )
    with config.set_current_vllm_config(settings):
        distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/group", 0, "gloo")
        distributed.initialize_model_parallel()
        theirs = initialize_model(settings)
        for parameter in theirs.parameters():
            parameter.data.fill_(torch.nan)
        DefaultModelLoader(settings.load_config).load_weights(theirs, settings.model_config)

    assert type(theirs).__name__ == "MiniMaxM3SparseForCausalLM"
    assert [name for name, each in theirs.named_parameters() if each.isnan().any()] == []
    saved = [safetensors.numpy.load_file(path) for path in tmp_path.glob("*.safetensors")]
    written = np.concatenate([each.ravel() for file in saved for each in file.values()])
    held = torch.cat([each.data.ravel() for each in theirs.parameters()]).numpy()
    np.testing.assert_array_equal(np.sort(held), np.sort(written))
    layer = theirs.model.layers[1].self_attn
    assert type(layer).__name__ == "MiniMaxM3SparseAttention"
    index_key = layer.qkv_proj.weight.data[-128:].numpy()
    np.testing.assert_array_equal(index_key, model.blocks.attention.index_key.kernel[1].T)

    ours, positions = model.blocks.attention, np.arange(1024)[None]
    unit = np.broadcast_to(np.repeat(np.float32([1, 0]), 64), (1, 1024, 1, 128))
    cos_and_sin = rotate(unit, positions, 128, ours.rope_theta, ours.rope_scaling)[0, :, 0]
    np.testing.assert_allclose(layer.rotary_emb.cos_sin_cache[:1024], cos_and_sin, atol=1e-3)
