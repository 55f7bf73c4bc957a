"""Load a Llama or Qwen3 model from transformers' files, and save and restore a converted one."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
from flax import nnx
from tokenizers import Tokenizer

from data import InputError
from jax_msa import SparseAttention
from jax_msa.layers.checkpoints import read_config
from jax_msa.layers.options import as_keywords
from model import Decoder, ModelConfig

# A block's other parameters, and their names in transformers.
BLOCK_WEIGHTS = {
    ("attention_norm", "scale"): "input_layernorm.weight",
    ("feed_forward_norm", "scale"): "post_attention_layernorm.weight",
    ("gate", "kernel"): "mlp.gate_proj.weight",
    ("up", "kernel"): "mlp.up_proj.weight",
    ("down", "kernel"): "mlp.down_proj.weight",
}


def locate(source: str) -> Path:
    """The folder that `source` names, or else a download of that model from the hub."""
    if Path(source).is_dir():
        return Path(source)
    if Path(source).exists():
        raise InputError(f"{source!r} is a file; give the folder that holds the model")
    files = ["config.json", "tokenizer.json", "model*.safetensors", "model.safetensors.index.json"]
    try:
        return Path(huggingface_hub.snapshot_download(source, allow_patterns=files))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{source!r} is no folder, and the hub did not serve it: {error}"
        ) from error


def load_tokenizer(folder: Path) -> Any:
    """An object with `encode(text).ids` and `decode(ids)`."""
    saved = _read_json(folder / "tokenizer.json")
    try:
        # A saved truncation or padding would cut or stuff whole documents.
        tokenizer = Tokenizer.from_str(json.dumps(saved | {"truncation": None, "padding": None}))
        # From tokenizers 1.0 on, only a compiled tokenizer encodes.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(f"cannot read {folder / 'tokenizer.json'}: {error}") from error


def encode(tokenizer: Any, text: str, model: Decoder) -> np.ndarray:
    """The text's tokens, each of which the model has an embedding for."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{text!r} is not valid UTF-8") from None
    tokens, known = np.array(tokenizer.encode(text).ids, np.int32), model.embedding.num_embeddings
    if tokens.max(initial=0) >= known:
        raise InputError(f"the tokenizer gives token {tokens.max()}, and the model has {known}")
    return tokens


def load_dense(
    folder: Path, *, seed: int = 0, dtype: str = "float32", **options: Any
) -> tuple[Decoder, ModelConfig]:
    """A dense checkpoint with a fresh index branch. `options` go to each `SparseAttention`."""
    config = _read_json(folder / "config.json")
    for name, default, supported in (
        ("model_type", None, ("llama", "qwen3")),
        ("hidden_act", "silu", ("silu",)),
    ):
        if config.get(name, default) not in supported:
            raise InputError(f"config's {name} must be in {supported}, but is {config.get(name)!r}")
    for name in ("num_hidden_layers", "intermediate_size", "vocab_size"):
        if not config.get(name):
            raise InputError(f"config lacks {name!r}")
    try:
        read_config(config, **options)  # refuses what the layer lacks before any weight is read
    except ValueError as error:
        raise InputError(str(error)) from error
    weights = _read_weights(folder)
    layers = _take_attention(config, weights, nnx.Rngs(seed), options)
    attention = as_keywords(layers[0])
    del attention["dtype"]
    model_config = ModelConfig(
        attention,
        layers=len(layers),
        features=layers[0].in_features,
        hidden_features=config["intermediate_size"],
        vocabulary=config["vocab_size"],
        tied_embedding=config.get("tie_word_embeddings", False),
        norm_epsilon=layers[0].norm_epsilon,
        dtype=dtype,
    )

    def take(name: str, shape: tuple[int, ...], is_kernel: bool = False) -> np.ndarray:
        if name not in weights:
            raise InputError(f"the checkpoint lacks {name!r}")
        weight, stored = weights.pop(name), shape[::-1] if is_kernel else shape
        if weight.shape != stored:
            raise InputError(f"{name!r} must be {list(stored)}, but is {list(weight.shape)}")
        return weight.T if is_kernel else weight

    def fill(path: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
        match path:
            case ("embedding", _):
                return take("model.embed_tokens.weight", shape)
            case ("norm", _):
                return take("model.norm.weight", shape)
            case ("head", _):
                return take("lm_head.weight", shape, is_kernel=True)
            case ("blocks", "attention", part, name):
                return np.stack([getattr(getattr(each, part), name)[...] for each in layers])
        names = (f"model.layers.{n}.{BLOCK_WEIGHTS[path[1], path[2]]}" for n in range(len(layers)))
        return np.stack([take(name, shape[1:], path[2] == "kernel") for name in names])

    if model_config.tied_embedding and np.array_equal(
        weights.get("lm_head.weight", ()), weights.get("model.embed_tokens.weight", ())
    ):
        weights.pop("lm_head.weight", None)
    model = _abstract(model_config)
    for path, parameter in nnx.to_flat_state(nnx.state(model)):
        parameter.set_value(jnp.asarray(fill(path, parameter.shape), jnp.float32))
    if weights:
        raise InputError(f"the model has no place for the checkpoint's {sorted(weights)[:5]}")
    return model, model_config


def save(folder: Path, model: Decoder, config: ModelConfig, tokenizer_folder: Path) -> None:
    with ocp.StandardCheckpointer() as checkpointer:
        parameters = nnx.to_pure_dict(nnx.state(model, nnx.Param))
        checkpointer.save(folder.absolute() / "parameters", parameters)
    (folder / "model.json").write_text(json.dumps(dataclasses.asdict(config), indent=2))
    (folder / "tokenizer.json").write_bytes((tokenizer_folder / "tokenizer.json").read_bytes())


def restore(folder: Path) -> Decoder:
    """The model that `save` wrote, on the default device."""
    try:
        model = _abstract(ModelConfig(**_read_json(folder / "model.json")))
    except (TypeError, ValueError) as error:
        raise InputError(f"{folder / 'model.json'} describes no model: {error}") from error
    here = jnp.zeros(()).sharding
    shapes = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=here),
        nnx.to_pure_dict(nnx.state(model)),
    )
    with ocp.StandardCheckpointer() as checkpointer:
        try:
            nnx.update(model, checkpointer.restore(folder.absolute() / "parameters", shapes))
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {folder / 'parameters'}: {error}") from error
    return model


def _abstract(config: ModelConfig) -> Decoder:
    return nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0)))


def _take_attention(
    config: dict[str, Any], weights: dict[str, np.ndarray], rngs: nnx.Rngs, options: dict[str, Any]
) -> list[SparseAttention]:
    layers = []
    for number in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{number}.self_attn."
        names = [name for name in weights if name.startswith(prefix)]
        own = {name.removeprefix(prefix): weights.pop(name) for name in names}
        try:
            layers.append(SparseAttention.from_transformers(config, own, rngs=rngs, **options))
        except ValueError as error:
            raise InputError(f"layer {number}: {error}") from error
    return layers


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _read_weights(folder: Path) -> dict[str, np.ndarray]:
    index = folder / "model.safetensors.index.json"
    names = _read_json(index)["weight_map"].values() if index.exists() else ["model.safetensors"]
    weights: dict[str, np.ndarray] = {}
    for name in sorted(set(names)):
        try:
            weights |= safetensors.numpy.load_file(folder / name)
        # A dtype that NumPy lacks, such as FP8, gives one of the last two.
        except (OSError, safetensors.SafetensorError, AttributeError, TypeError) as error:
            raise InputError(f"cannot read {folder / name}: {error}") from error
    return weights
