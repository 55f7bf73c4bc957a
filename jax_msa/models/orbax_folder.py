"""Open the folders of version 0.1's `convert.py`: `model.json`, and Orbax's `parameters`."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_msa.models.config import SAVED_OPTIONS, SECTION
from jax_msa.models.decoder import Decoder
from jax_msa.models.files import CONFIG, CheckpointError, read_json
from jax_msa.models.sharding import mesh_axes, parameter_spec

NAMES = ("model.json", "parameters")


def matches(folder: Path) -> bool:
    return (folder / "model.json").exists() and not (folder / CONFIG).exists()


def is_whole(folder: Path) -> bool:
    """Whether the files with these names are a model, and not a user's own."""
    try:
        return matches(folder) and bool(config(folder)) and (folder / "parameters").is_dir()
    except CheckpointError:
        return False


def config(folder: Path) -> dict[str, Any]:
    """The `config.json` that says what the folder's `model.json` does."""
    saved = read_json(folder / "model.json")
    try:
        attention = saved["attention"] | {"dtype": saved["dtype"]}
        return {
            "model_type": "qwen3" if attention["qk_norm"] else "llama",
            "num_hidden_layers": saved["layers"],
            "hidden_size": saved["features"],
            "intermediate_size": saved["hidden_features"],
            "vocab_size": saved["vocabulary"],
            "tie_word_embeddings": saved["tied_embedding"],
            "rms_norm_eps": saved["norm_epsilon"],
            "num_attention_heads": attention["num_heads"],
            "num_key_value_heads": attention["num_kv_heads"],
            "head_dim": attention["head_dim"],
            "attention_bias": attention["use_bias"],
            "rope_theta": attention["rope_theta"],
            # The folder does not say, and transformers' own defaults would be another model's.
            "bos_token_id": None,
            "eos_token_id": None,
            SECTION: {name: attention[name] for name in SAVED_OPTIONS},
        }
    except (KeyError, TypeError) as error:
        raise CheckpointError(f"{folder / 'model.json'} describes no model: {error!r}") from error


def restore(folder: Path, model: Decoder) -> None:
    """Fill an abstract model with the folder's parameters."""
    import orbax.checkpoint as ocp  # It takes seconds to import, and only these folders need it.

    def target(array: Any) -> jax.ShapeDtypeStruct:
        sharding = jnp.zeros(()).sharding
        if mesh_axes():
            sharding = jax.NamedSharding(jax.sharding.get_mesh(), parameter_spec(array.shape))
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    targets = jax.tree.map(target, nnx.to_pure_dict(nnx.state(model)))
    wanted = ocp.args.PyTreeRestore(
        targets,
        restore_args=ocp.checkpoint_utils.construct_restore_args(targets),
        partial_restore=not model.blocks.attention.index_branch,
    )
    with ocp.PyTreeCheckpointer() as checkpointer:
        try:
            nnx.update(model, checkpointer.restore(folder.absolute() / "parameters", args=wanted))
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {folder / 'parameters'}: {error}") from error
