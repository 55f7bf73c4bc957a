"""A tiny Llama checkpoint in transformers' format."""

import json

import jax
import numpy as np
import safetensors.numpy
from flax import nnx

from jax_msa import models
from tests.support.layer_cases import normal

LLAMA = {
    "model_type": "llama",
    "vocab_size": 256,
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
SELECTION = {"block_size": 4, "top_k_blocks": 2, "implementation": "xla"}
TOKENS = np.random.default_rng(0).integers(256, size=(2, 32), dtype=np.int32)
TEMPLATE = (
    "{% for m in messages %}\n[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}\n"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def write_checkpoint(folder, config=LLAMA, **changed_shapes):
    shapes = {"embed_tokens": (256, 16), "norm": (16,)}
    shapes |= {
        f"layers.{n}.{name}": shape for n in range(2) for name, shape in LAYER_SHAPES.items()
    }
    weights = {
        f"model.{name}.weight": normal(*shape, seed=n) / 2
        for n, (name, shape) in enumerate((shapes | changed_shapes).items())
        if shape
    }
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_bytes(
        dict(models.Tokenizer.of_bytes().files)["tokenizer.json"]
    )
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "$"}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def arrays(model):
    return jax.device_get(nnx.to_pure_dict(nnx.state(model)))


def assert_same_parameters(found, expected):
    jax.tree.map(np.testing.assert_array_equal, arrays(found), arrays(expected))


@nnx.jit(static_argnames="mode")
def logits(model, tokens, mode="sparse"):
    return model(tokens, mode=mode)[0]
