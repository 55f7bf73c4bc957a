"""The files of a model's folder, and readers whose errors name them."""

import functools
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

Source = str | os.PathLike[str]

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
# Kept apart, so that programs which read the dense model meet no unknown weight.
INDEX_BRANCH = "index_branch/model.safetensors"
INDEX_BRANCH_OF_0_2 = "index_branch.safetensors"
SPARSE_INDEX = "sparse.safetensors.index.json"  # lists what transformers reads to run sparse
MODELING = "modeling_msa.py"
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
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"


class CheckpointError(ValueError):
    """A model's file is missing or damaged, or describes what the decoder cannot compute."""


class Tensor(NamedTuple):
    """An array that is in memory only once it is read."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


Tensors = dict[str, Tensor]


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


def open_tensors(paths: Iterable[Path]) -> Tensors:
    """The tensors in these safetensors files."""
    tensors = {}
    for path in paths:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    shape = tuple(file.get_slice(name).get_shape())
                    tensors[name] = Tensor(shape, functools.partial(_read_tensor, path, name))
        except (OSError, safetensors.SafetensorError) as error:
            raise CheckpointError(f"cannot read {path}: {error}") from error
    return tensors


def _read_tensor(path: Path, name: str) -> np.ndarray:
    with safetensors.safe_open(path, "numpy") as file:
        if (dtype := file.get_slice(name).get_dtype()) not in ("BF16", "F16", "F32", "F64"):
            raise CheckpointError(f"{name!r} is stored as {dtype}; dequantise it first")
        tensor = file.get_tensor(name)
    return tensor.astype(jnp.float32) if dtype == "F64" else tensor
