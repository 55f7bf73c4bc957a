"""Write a decoder as transformers' files."""

import collections
import contextlib
import functools
import itertools
import json
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.typing import DTypeLike

from jax_msa.models import files, minimax
from jax_msa.models.config import MODEL_TYPES, SECTION, saved_section
from jax_msa.models.decoder import Decoder
from jax_msa.models.files import Tensor, Tensors
from jax_msa.models.lora import merge_lora
from jax_msa.models.names import is_index_tensor, stored_parameters
from jax_msa.models.replacing import replacing_model

SHARD_BYTES = 4 * 2**30

Arrays = Iterator[tuple[str, np.ndarray]]

# The stems of the weights' files, beside "model". Programs that take every safetensors file of a
# folder do not look into its subfolders.
_INDEX_BRANCH = files.INDEX_BRANCH.removesuffix(".safetensors")
_VLLM, _TRANSFORMERS = "model-vllm", "transformers/model"


def save_pretrained(
    model: Decoder,
    folder: files.Source,
    *,
    dtype: DTypeLike | None = None,
    model_type: str | None = None,
) -> None:
    """Write safetensors, the config, the tokenizer and the chat template. Adapters are merged.

    `from_pretrained` opens the folder as the sparse model. So does transformers with
    `trust_remote_code=True`, and otherwise as the dense one. A model that the folder already holds
    is replaced, once the new one is written in full.

    On a mesh that spans processes, all of them must call this. The first one writes.

    Args:
        dtype: Of the stored weights; by default the parameters' own.
        model_type: `"minimax_m3_vl_text"` writes a Qwen3 model in MiniMax-M3's form, for serving.

    Raises:
        ValueError: If a weight is not finite in `dtype`, or the model does not fit `model_type`.
        OSError: If the files cannot be written, or would overwrite one that is no model's.
    """
    dtype = jnp.dtype(model.blocks.attention.param_dtype if dtype is None else dtype)
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise ValueError(f"dtype must be a float of 16 bits or more, but got {dtype.name}")
    sharding = model.embedding.embedding[...].sharding
    mesh: Any = sharding.mesh if isinstance(sharding, jax.NamedSharding) else None
    with contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh):
        config, by_stem = _contents(merge_lora(model), dtype, model_type, mesh)
        arrays = {stem: _read(tensors) for stem, tensors in by_stem.items()}
        write = functools.partial(_write, Path(folder), model, config, arrays)
        if mesh is None or not mesh.is_multi_process:
            write()
            return
        failure = None
        if jax.process_index() == mesh.devices.flat[0].process_index:
            try:
                write()
            except Exception as error:  # The others must hear of it, or they would wait for ever.
                failure = error
        # Every process takes part in gathering every tensor.
        collections.deque(itertools.chain(*arrays.values()), maxlen=0)
        if _on_any_process(failure is not None, mesh):
            raise failure or OSError(f"the first process could not write {folder}")


def _contents(
    model: Decoder, dtype: np.dtype, model_type: str | None, mesh: Any
) -> tuple[dict[str, Any], dict[str, Tensors]]:
    """The config, and the tensors by the stem of their files."""
    config = model.config.to_dict()
    if model_type == minimax.MODEL_TYPE:
        config = minimax.config(model, dtype) | {"transformers_weights": files.SPARSE_INDEX}
        parts = minimax.tensors(_tensors(model, dtype, mesh), model)
        by_stem = dict(zip(("model", _VLLM, _TRANSFORMERS), parts, strict=True))
    elif model_type in (None, config["model_type"]):
        family, by_stem = MODEL_TYPES[config["model_type"]], {"model": {}}
        for name, tensor in _tensors(model, dtype, mesh).items():
            stem = _INDEX_BRANCH if is_index_tensor(name) else "model"
            by_stem.setdefault(stem, {})[name] = tensor
        config["architectures"] = [f"{family}ForCausalLM"]
        if _INDEX_BRANCH in by_stem and model.index_is_trained:
            prefix = f"{Path(files.MODELING).stem}.Msa{family}"
            config["sparse_weights"] = files.SPARSE_INDEX
            config["auto_map"] = {
                "AutoConfig": f"{prefix}Config",
                "AutoModelForCausalLM": f"{prefix}ForCausalLM",
            }
    else:
        raise ValueError(f"model_type must be None or {minimax.MODEL_TYPE!r}, not {model_type!r}")
    if model.blocks.attention.index_branch:
        config[SECTION] = saved_section(model.blocks.attention, model.index_is_trained)
    config |= {name: dtype.name for name in ("dtype", "torch_dtype") if name in {*config, "dtype"}}
    return config, by_stem


def _tensors(model: Decoder, dtype: np.dtype, mesh: Any) -> Tensors:
    """The model's tensors, layer by layer. Each is gathered when it is read."""
    take = _take if mesh is None else _take_on_mesh

    def read(*arguments: Any) -> np.ndarray:
        return np.ascontiguousarray(take(*arguments, dtype))

    by_layer = collections.defaultdict[int, Tensors](dict)
    for stored in stored_parameters(model):
        array = stored.parameter[...]
        if not _is_finite(array, dtype):
            advice = "; pass dtype='bfloat16'" if _is_finite(array, array.dtype) else ""
            name = stored.names[0].replace(".0.", ".*.")
            raise ValueError(f"{name} is not finite in {dtype.name}, so nothing was saved{advice}")
        for layer, name in enumerate(stored.names):
            which = layer if stored.is_stacked else None
            reader = functools.partial(read, array, which, stored.is_transposed)
            by_layer[layer][name] = Tensor(stored.shape, reader)
    return {name: tensor for each in by_layer.values() for name, tensor in each.items()}


def _slice(array: jax.Array, layer: int | None, transpose: bool, dtype: np.dtype) -> jax.Array:
    if layer is not None:
        array = jax.lax.dynamic_index_in_dim(array, layer, keepdims=False)
    return (array.T if transpose else array).astype(dtype)


_take = jax.jit(_slice, static_argnums=(2, 3))
_take_on_mesh = jax.jit(_slice, static_argnums=(2, 3), out_shardings=jax.P())


def _is_finite(array: jax.Array, dtype: np.dtype) -> bool:
    with np.errstate(over="ignore"):
        return bool(np.isfinite(np.asarray(_largest(array)).astype(dtype)))


@jax.jit
def _largest(array: jax.Array) -> jax.Array:
    """The largest magnitude. NaN counts as infinite, since not every backend's maximum keeps it."""
    return jnp.where(jnp.isnan(array), jnp.inf, jnp.abs(array)).max()


def _on_any_process(flag: bool, mesh: Any) -> bool:
    by_device = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
    flags = jax.make_array_from_callback((mesh.size,), by_device, lambda _: np.array([flag]))
    return bool(flags.any())


def _read(tensors: Tensors) -> Arrays:
    return ((name, tensor.read()) for name, tensor in tensors.items())


def _write(folder: Path, model: Decoder, config: dict[str, Any], arrays: dict[str, Arrays]) -> None:
    with replacing_model(folder) as staging:
        shards = {stem: _write_shards(staging, stem, each) for stem, each in arrays.items()}
        usual = shards["model"] | shards.get(_VLLM, {})
        if len(set(usual.values())) > 1:
            _write_index(staging / files.SHARD_INDEX, usual)
        if sparse := shards.get(_TRANSFORMERS) or shards.get(_INDEX_BRANCH):
            _write_index(staging / files.SPARSE_INDEX, shards["model"] | sparse)
        if "auto_map" in config:
            source = resources.files("jax_msa.models") / files.MODELING
            (staging / files.MODELING).write_bytes(source.read_bytes())
        if model.tokenizer:
            model.tokenizer.save(staging, config["model_type"])
        if model.config.generation is not None:
            _write_json(staging / files.GENERATION_CONFIG, json.loads(model.config.generation))
        _write_json(staging / files.CONFIG, dict(sorted(config.items())))


def _write_shards(folder: Path, stem: str, arrays: Arrays) -> dict[str, str]:
    """Write as many files as the arrays need, holding one at a time. Gives each array's file."""
    names_by_shard: list[list[str]] = []
    held: dict[str, np.ndarray] = {}

    def flush() -> None:
        _write_tensors(folder / str(len(names_by_shard)), held)
        names_by_shard.append(list(held))
        held.clear()

    for name, array in arrays:
        # The index branch is a small part of a model, and `from_pretrained` expects one file.
        size = sum(each.nbytes for each in held.values()) + array.nbytes
        if held and size > SHARD_BYTES and stem != _INDEX_BRANCH:
            flush()
        held[name] = array
    flush()

    (folder / stem).parent.mkdir(exist_ok=True)
    weight_map, count = {}, len(names_by_shard)
    for number, names in enumerate(names_by_shard):
        shard = stem + (f"-{number + 1:05}-of-{count:05}" if count > 1 else "") + ".safetensors"
        (folder / str(number)).rename(folder / shard)
        weight_map.update(dict.fromkeys(names, shard))
    return weight_map


def _write_tensors(path: Path, arrays: dict[str, np.ndarray]) -> None:
    path.touch()
    usual_mode = path.stat().st_mode  # The library's own files are for their owner alone.
    try:
        safetensors.numpy.save_file(arrays, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write the weights in {path.parent}: {error}") from error
    path.chmod(usual_mode)


def _write_index(path: Path, weight_map: dict[str, str]) -> None:
    size = sum((path.parent / shard).stat().st_size for shard in set(weight_map.values()))
    _write_json(path, {"metadata": {"total_size": size}, "weight_map": weight_map})


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
