"""Write a decoder as transformers' files."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.typing import DTypeLike

from jax_msa.models import files, minimax
from jax_msa.models.config import SECTION, saved_options
from jax_msa.models.decoder import Decoder
from jax_msa.models.names import Stored, stored_parameters

SHARD_BYTES = 4 * 2**30

Tensors = Iterable[tuple[str, np.ndarray]]


def save_pretrained(
    model: Decoder,
    folder: files.Source,
    *,
    dtype: DTypeLike | None = None,
    model_type: str | None = None,
) -> None:
    """Write safetensors, the config, the tokenizer and the chat template.

    `from_pretrained` opens the folder as the sparse model, and transformers as the dense one. A
    model that the folder already holds is replaced, once the new one is written in full.

    Args:
        dtype: Of the stored weights; by default the parameters' own.
        model_type: `"minimax_m3_vl_text"` writes a Qwen3 model in MiniMax-M3's form, which
            transformers runs sparse. `from_pretrained` does not read that form.
    """
    attention, config = model.blocks.attention, model.config.to_dict()
    dtype = jnp.dtype(attention.param_dtype if dtype is None else dtype)
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise ValueError(f"dtype must be a float of 16 bits or more, but got {dtype.name}")
    stored = list(stored_parameters(model))
    main = _tensors([each for each in stored if not each.is_index], dtype)
    if model_type == minimax.MODEL_TYPE:
        config, main = minimax.config(model, dtype), minimax.tensors(_tensors(stored, dtype))
    elif model_type not in (None, config["model_type"]):
        raise ValueError(f"model_type must be None or {minimax.MODEL_TYPE!r}, not {model_type!r}")
    elif attention.index_branch:
        config[SECTION] = saved_options(attention)
    config |= {name: dtype.name for name in ("dtype", "torch_dtype") if name in {*config, "dtype"}}

    folder = Path(folder)
    staging = folder / ".saving"
    shutil.rmtree(staging, ignore_errors=True)  # left by a process that was killed
    staging.mkdir(parents=True)
    try:
        _write_shards(staging, main)
        if SECTION in config:
            index = _tensors([each for each in stored if each.is_index], dtype)
            _write_tensors(staging / files.INDEX_BRANCH, dict(index))
        if model.tokenizer:
            model.tokenizer.save(staging, config["model_type"])
        _write_json(staging / files.CONFIG, config)
    except BaseException:
        shutil.rmtree(staging)
        raise
    _replace(folder, staging)


def _tensors(parameters: list[Stored], dtype: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
    """The parameters' tensors, layer by layer, each copied to the host when it is asked for."""
    for layer in range(max(len(stored.names) for stored in parameters)):
        for stored in parameters:
            if layer < len(stored.names):
                array = stored.parameter[layer] if stored.is_stacked else stored.parameter[...]
                array = (array.T if stored.is_transposed else array).astype(dtype)
                yield stored.names[layer], np.ascontiguousarray(array)


def _write_shards(folder: Path, tensors: Tensors) -> None:
    names_by_shard: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        _write_tensors(folder / str(len(names_by_shard)), held)
        names_by_shard.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and sum(each.nbytes for each in held.values()) + tensor.nbytes > SHARD_BYTES:
            flush()
        held[name] = tensor
        total += tensor.nbytes
    flush()

    if (count := len(names_by_shard)) == 1:
        (folder / "0").rename(folder / files.WEIGHTS)
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(names_by_shard):
        shard = f"model-{number + 1:05}-of-{count:05}.safetensors"
        (folder / str(number)).rename(folder / shard)
        weight_map |= dict.fromkeys(names, shard)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    _write_json(folder / files.SHARD_INDEX, index)


def _write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    path.touch()
    usual_mode = path.stat().st_mode  # The library's own files are for their owner alone.
    safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(usual_mode)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _replace(folder: Path, staging: Path) -> None:
    """The config goes first and comes last, so a mixture of two models never opens."""
    outdated = [files.CONFIG, files.WEIGHTS, files.SHARDS, files.SHARD_INDEX, files.INDEX_BRANCH]
    if (staging / "tokenizer.json").exists():
        outdated += files.TOKENIZER_FILES
    for pattern in outdated:
        for path in folder.glob(pattern):
            path.unlink()
    for path in sorted(staging.iterdir(), key=lambda path: path.name == files.CONFIG):
        path.replace(folder / path.name)
    staging.rmdir()
