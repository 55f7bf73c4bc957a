"""Find a model's folder, and read its files with errors that name them."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors

Source = str | os.PathLike[str]

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
SHARDS = "model-*-of-*.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
# Kept apart, so that programs which read the dense model meet no unknown weight.
INDEX_BRANCH = "index_branch.safetensors"
GENERATION_CONFIG = "generation_config.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (
    *VOCABULARIES,
    "merges.txt",
    "added_tokens.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
TEMPLATES = "additional_chat_templates/*.jinja"


class CheckpointError(ValueError):
    """A model's file is missing or damaged, or describes what the decoder cannot compute."""


def locate(source: Source) -> Path:
    """The folder that `source` names, or else a download of that model from the hub."""
    name = os.fspath(source)
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists():
        raise CheckpointError(f"{name!r} is a file; give the folder that holds the model")
    if not isinstance(source, str):
        raise CheckpointError(f"{name!r} is no folder")
    wanted = [CONFIG, "model*.safetensors", SHARD_INDEX, INDEX_BRANCH, *TOKENIZER_FILES]
    wanted += [GENERATION_CONFIG, TEMPLATES]
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"{name!r} is no folder, and the hub did not serve it: {error}"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"cannot read {path}: it holds no JSON object")
    return content


def listed_end_tokens(config: dict[str, Any]) -> list[int]:
    """The `eos_token_id` of a model's or a generation config, which is none, one or a list."""
    listed = config.get("eos_token_id")
    tokens = [] if listed is None else listed if isinstance(listed, list) else [listed]
    if not all(type(token) is int for token in tokens):
        raise CheckpointError(f"eos_token_id must be a token id or a list of them: {listed!r}")
    return tokens


class TensorFiles:
    """The tensors in a folder's safetensors files. Only the one asked for is held in memory."""

    def __init__(self, folder: Path, *, with_index_branch: bool) -> None:
        names = {WEIGHTS}
        # As in transformers, a single file counts for more than an index left by an earlier save.
        if (folder / SHARD_INDEX).exists() and not (folder / WEIGHTS).exists():
            names = set(read_json(folder / SHARD_INDEX).get("weight_map", {}).values())
        if with_index_branch:
            names.add(INDEX_BRANCH)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        for path in (folder / name for name in sorted(names)):
            try:
                with safetensors.safe_open(path, "numpy") as file:
                    for name in file.keys():  # noqa: SIM118
                        self.shapes[name] = tuple(file.get_slice(name).get_shape())
                        self._paths[name] = path
            except (OSError, safetensors.SafetensorError) as error:
                raise CheckpointError(f"cannot read {path}: {error}") from error

    def read(self, name: str) -> np.ndarray:
        with safetensors.safe_open(self._paths[name], "numpy") as file:
            if (dtype := file.get_slice(name).get_dtype()) not in ("BF16", "F16", "F32", "F64"):
                raise CheckpointError(f"{name!r} is stored as {dtype}; dequantise it first")
            tensor = file.get_tensor(name)
        return tensor.astype(jnp.float32) if dtype == "F64" else tensor
