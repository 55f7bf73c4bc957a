"""A run of MaxText's trainer that starts with an index branch, and can end as a decoder."""

import contextlib
import functools
import importlib.metadata
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from flax import nnx
from flax.traverse_util import flatten_dict
from maxtext.common import checkpointing
from maxtext.configs import pyconfig
from maxtext.trainers.pre_train import train
from maxtext.utils import maxtext_utils, model_creation_utils
from maxtext.utils.globals import DEFAULT_TOKENIZER_PATH as DEFAULT_TOKENIZER

from jax_msa import models
from jax_msa.layers.options import layer_options
from jax_msa.models.maxtext import settings, weights
from jax_msa.models.maxtext.weights import INDEXER

MAXTEXT_VERSION = "0.2.7"  # A run replaces parts of MaxText, so it needs this release.

Load = Callable[..., tuple[Any, Any]]  # gives a resumed run's state, or else starting parameters


class Trainer:
    """MaxText's trainer, for attention layers that have an `Indexer` as their `indexer`.

    Those layers find their `settings.Layer` in MaxText's config, as `config.msa`.

    Args:
        argv: MaxText's command line, with the program's name first.
        model: What `from_pretrained` takes. It decides the architecture, the starting weights and
            the tokenizer. Without it, `argv` does.
        save: A folder for `save_pretrained`, which gets the last step's weights. It needs `model`.
        **options: Options of `SparseAttention`, such as `top_k_blocks`.
    """

    def __init__(
        self, argv: Sequence[str], model: str | None, save: str | None, **options: Any
    ) -> None:
        if (installed := importlib.metadata.version("maxtext")) != MAXTEXT_VERSION:
            raise ValueError(f"maxtext must be {MAXTEXT_VERSION}, but is {installed}")
        if save and not model:
            raise ValueError("--save needs --model, which gives the config and the tokenizer")
        self._save, self._model, changes = save, None, dict[str, Any]()
        if model:
            self._model = _load(model, argv, options)
            decided = settings.of_model(self._model)
            if self._model.tokenizer:  # MaxText would expand a `${...}` in its command line.
                folder = str(models.locate(model).resolve())
                changes = {"tokenizer_path": folder, "tokenizer_type": "huggingface"}
            given = {argument.partition("=")[0] for argument in argv[1:]}
            if twice := sorted(given & {*decided, *changes}):
                raise ValueError(f"--model decides {twice}, so leave them out")
            argv = [*argv, *(f"{name}={json.dumps(value)}" for name, value in decided.items())]
        config, self._recorder = train.initialize(argv)
        settings.check(config)
        needs_tokenizer = config.tokenize_train_data and config.dataset_type != "synthetic"
        if model and needs_tokenizer and not changes and config.tokenizer_path == DEFAULT_TOKENIZER:
            raise ValueError(f"{model} has no tokenizer; set tokenizer_path and tokenizer_type")
        if save:
            _check_saving(config, save)

        stored = {} if model else _stored_index_sizes(config)
        self._options = settings.layer_options(config) | stored | options
        layer = self._model.blocks.attention if self._model else layer_options(**self._options)
        changes["msa"] = settings.layer_of(layer, config, own_rope=bool(model))
        # With this the trainer adds and logs the index loss. Its validation allows it only for MLA.
        changes["use_indexer"] = True
        if not config.indexer_sparse_training and not config.trainable_parameters_mask:
            # The warm-up has no language loss, so weight decay alone would act on the others.
            changes["trainable_parameters_mask"] = [f".*{INDEXER}.*"]
        config.get_keys().update(changes)
        self.config = config

    def train(self) -> None:
        """Train or resume, and save the model if there is a folder for it."""
        load = checkpointing.load_state_if_possible
        start = self._start_from_model if self._model else self._start_from_checkpoint
        with _replacing("load_state_if_possible", functools.partial(start, load)):
            train.run(self.config, self._recorder)
        if not self._save:
            return
        if (step := self._latest_step()) != self.config.steps - 1:
            raise RuntimeError(
                f"the run stopped early, so no model was saved; resume it, or save its checkpoint "
                f"of step {step} with --save_only"
            )
        self.save()

    def save(self) -> None:
        """Save the run's latest checkpoint as a model."""
        if not self._save:
            raise ValueError("--save_only needs --save")
        with jax.set_mesh(maxtext_utils.get_mesh_from_config(self.config)):
            models.save_pretrained(self._trained_model(), self._save)

    def _latest_step(self) -> int:
        if (step := _latest_step(self.config)) is None:
            raise ValueError(f"{self.config.checkpoint_dir} holds no checkpoint")
        return step

    def _start_from_model(self, load: Load, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        model, self._model = self._model, _abstract(self._model)  # Training needs its memory.
        resumed, parameters = load(*arguments, **keywords)
        if resumed is None:
            convert = functools.partial(weights.to_maxtext, scan_axis=self.config.param_scan_axis)
            wanted = nnx.to_pure_dict(self._abstract_parameters())
            parameters = jax.jit(convert, out_shardings=_shardings(wanted))(model)
        return resumed, parameters

    def _start_from_checkpoint(self, load: Load, *arguments: Any, **keywords: Any) -> Any:
        """MaxText refuses a checkpoint that lacks a weight. Let the warm-up add the index."""
        config, refuse = self.config, checkpointing._raise_weight_problems
        lacking: list[tuple[str, str]] = []
        if config.indexer_sparse_training:
            return load(*arguments, **keywords)

        def refuse_others(problems: list[tuple[str, str]]) -> None:
            lacking.extend(p for p in problems if f"/{INDEXER}/" in p[0] and "missing" in p[1])
            refuse([problem for problem in problems if problem not in lacking])

        with _replacing("_raise_weight_problems", refuse_others):
            resumed, parameters = load(*arguments, **keywords)
        if resumed is not None or not lacking:
            refuse(lacking)
            return resumed, parameters
        if config.fused_qkv:
            raise ValueError("a dense checkpoint needs fused_qkv=false, for its starting index")

        start = functools.partial(
            weights.starting_index,
            options=self._options,
            scan_axis=config.param_scan_axis,
            is_interleaved=settings.is_interleaved(config),
            has_scaled_query=config.decoder_block.value == "llama2",
        )
        parameters, start_one = nnx.to_pure_dict(parameters), jax.jit(start)
        layers = {
            path[: path.index(INDEXER)] for path in flatten_dict(parameters) if INDEXER in path
        }
        for path in sorted(layers):  # Every host must compute them in the same order.
            attention = functools.reduce(dict.__getitem__, path, parameters)
            del attention[INDEXER]
            attention[INDEXER] = start_one(attention)
        return None, parameters

    def _abstract_parameters(self) -> Any:
        mesh = maxtext_utils.get_mesh_from_config(self.config)
        _, model = model_creation_utils.create_nnx_abstract_model(self.config, mesh)
        return nnx.state(model, nnx.Param)

    def _trained_model(self) -> models.Decoder:
        config, like = self.config, _abstract(self._model)
        self._model = like
        trained = checkpointing.load_params_from_path(
            f"{config.checkpoint_dir.rstrip('/')}/{self._latest_step()}/items",
            self._abstract_parameters(),
            config.checkpoint_storage_concurrent_gb,
            use_ocdbt=config.checkpoint_storage_use_ocdbt,
            use_zarr3=config.checkpoint_storage_use_zarr3,
        )
        convert = functools.partial(
            weights.from_maxtext, like=like, scan_axis=config.param_scan_axis
        )
        return jax.jit(convert, out_shardings=_shardings(like))(nnx.to_pure_dict(trained))


def _load(name: str, argv: Sequence[str], options: Mapping[str, Any]) -> models.Decoder:
    """The model, sharded over the run's mesh, with any RoPE scaling that `argv` asks for."""
    config = pyconfig.initialize([*argv, "log_config=false"])  # It also connects the hosts.
    settings.check(config)
    if config.model_name != "default" or config.load_parameters_path or config.load_full_state_path:
        # Another model's checkpoint may have the same shapes, and yet another meaning.
        raise ValueError(
            "--model replaces model_name, load_parameters_path and load_full_state_path"
        )
    if config.indexer_sparse_training and not models.is_converted(name):
        raise ValueError(f"{name} is dense; warm it up first, with indexer_sparse_training=false")
    if scaling := settings.rope_scaling(config):
        options = {**options, "rope_scaling": scaling}
    with jax.set_mesh(maxtext_utils.get_mesh_from_config(config)):
        return models.from_pretrained(name, param_dtype=config.weight_dtype, **options)


def _stored_index_sizes(config: settings.Config) -> dict[str, int]:
    """Those of the checkpoint that the run resumes or starts from, if it has an index branch."""
    path = config.load_parameters_path or config.load_full_state_path
    if config.enable_checkpointing and (step := _latest_step(config)) is not None:
        path = f"{config.checkpoint_dir.rstrip('/')}/{step}"
    elif not path or config.source_checkpoint_layout != "orbax":
        return {}
    root = epath.Path(checkpointing._normalize_checkpoint_root(path))
    name = "items" if (root / "items").exists() else None
    arrays = flatten_dict(checkpointing.ocp.metadata(root, checkpointable_name=name).metadata)
    widths = {
        keys[-2]: array.shape[-1]
        for keys, array in arrays.items()
        if keys[0] == "params" and keys[-1] == "kernel" and INDEXER in keys
    }
    if not widths:
        return {}
    size = widths["index_query"] // config.num_kv_heads
    return {"index_head_dim": size, "num_index_key_heads": widths["index_key"] // size}


def _latest_step(config: settings.Config) -> int | None:
    return max(ocp.utils.checkpoint_steps(config.checkpoint_dir), default=None)


def _check_saving(config: settings.Config, folder: str) -> None:
    if not (config.enable_checkpointing and config.save_checkpoint_on_completion):
        raise ValueError("--save needs enable_checkpointing and save_checkpoint_on_completion")
    if "://" in folder:
        raise ValueError(f"--save must be a folder that every host has mounted, but got {folder}")
    Path(folder).mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def _replacing(name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Replace a function of MaxText's `checkpointing`."""
    original = getattr(checkpointing, name)
    setattr(checkpointing, name, function)
    try:
        yield
    finally:
        setattr(checkpointing, name, original)


def _abstract(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)


def _shardings(tree: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, tree)
