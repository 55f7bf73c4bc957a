"""What the examples' command lines share."""

import argparse
import contextlib
import io
import json
import logging
import math
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np

import hosts
from jax_msa import ContextParallel, models, save_context, save_selection

REMAT = {"context": save_context, "selection": save_selection}


class InputError(ValueError):
    """Something that the user named cannot be used. The scripts print it without a traceback."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        hosts.stop_all(2, f"error: {message}")
        super().error(message)


def within(kind: type, least: float, most: float, wanted: str) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= kind(text) <= most:
            raise argparse.ArgumentTypeError(f"must be {wanted}, but got {text}")
        return kind(text)

    return number


def at_least(least: int) -> Callable[[str], int]:
    return within(int, least, math.inf, f"at least {least}")


length = within(int, 2, 2**24, "from 2 to 2**24 tokens")
seed = within(int, 0, 2**63 - 1, "at least 0 and under 2**63")
positive = within(float, sys.float_info.min, sys.float_info.max, "a positive number")


def rope_scaling(text: str) -> dict[str, Any]:
    """`yarn:4`, or transformers' `rope_scaling` as JSON."""
    try:
        if text.lstrip().startswith("{"):
            return json.loads(text)
        kind, factor = text.split(":")
        return {"rope_type": kind, "factor": float(factor)}
    except ValueError:
        message = f"must be like yarn:4 or linear:2, or a JSON object, but got {text}"
        raise argparse.ArgumentTypeError(message) from None


def encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return name


def path_or_hub_name(text: str) -> Path | str:
    if os.path.exists(text):
        return Path(text)
    is_name = re.fullmatch(r"[\w-]+/[\w.-]+(:.+)?", text) and not os.path.exists(text.split("/")[0])
    if not is_name or re.search(r"\.(txt|jsonl?|[ct]sv|parquet|arrow|npy|gz|bz2|xz|zst)$", text):
        raise argparse.ArgumentTypeError(f"{text!r} does not exist")
    return text


def add_data_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--data", type=path_or_hub_name, help="a file, folder or hub name; else Python's library")
    add("--text-field", help="of records; else messages, prompt and completion, text or input_ids")
    add("--encoding", type=encoding, default="utf-8-sig", help="of text, JSON and CSV, else UTF-8")
    add("--token-cache", type=Path, help="a folder that keeps the tokenised data for later runs")


def add_layer_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--block-size", type=at_least(1), help="keys in a block")
    add("--top-k-blocks", type=at_least(2), help="blocks that a token reads")
    add("--dtype", choices=("float32", "bfloat16"), help="of the computation")
    add("--rope-scaling", type=rope_scaling, help="such as yarn:4, or transformers' JSON for it")


def layer_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those of `add_layer_options` that have a value."""
    names = ("block_size", "top_k_blocks", "dtype", "rope_scaling")
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def training_parser(description: str | None, argv: Sequence[str] | None) -> argparse.ArgumentParser:
    """The options that the training scripts share. This joins any other hosts, as `argv` asks."""
    cluster = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    add = cluster.add_argument_group("hosts (Slurm and Open MPI need none of these)").add_argument
    add("--coordinator", help="the host:port at which the first process listens")
    add("--processes", type=at_least(1), help="in all")
    add("--process-id", type=at_least(0), help="of this one, from 0")
    try:
        hosts.join(**vars(cluster.parse_known_args(argv)[0]))
    except (ValueError, IndexError, RuntimeError) as error:
        remedy = "give --coordinator host:port, --processes and --process-id"
        raise InputError(f"cannot join the other hosts: {error}; {remedy}") from error

    parser = _Parser(description=description, parents=[cluster], allow_abbrev=False)
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    add_data_options(parser)
    add_layer_options(parser)
    add = parser.add_argument_group("training").add_argument
    add("--length", type=length, help="tokens in a sequence")
    add("--batch", type=at_least(1), help="sequences in a step, on all devices together")
    add("--microbatches", type=at_least(1), default=1, help="parts of --batch, run one at a time")
    add("--weight-decay", type=within(float, 0, 1, "from 0 to 1"), default=0.0, help="AdamW's")
    add("--lora-rank", type=at_least(1), help="train adapters and the index, and freeze the rest")
    add("--seed", type=seed, default=0, help="for new parameters and the batches")
    add("--checkpoint-seconds", type=at_least(0), default=120, help="between checkpoints")
    add("--remat", choices=REMAT, default="context", help="what layers keep; selection is smaller")
    add("--data-shards", type=at_least(1), default=1, help="devices that split the batch")
    add("--sequence-shards", type=at_least(1), default=1, help="devices that split each sequence")
    add("--strategy", choices=["all_gather", "ring"], default="all_gather")
    add("--layout", choices=["contiguous", "zigzag"], default="zigzag")
    return parser


@contextlib.contextmanager
def devices(arguments: argparse.Namespace) -> Iterator[ContextParallel | None]:
    """Set the mesh that the options ask for, and give the way to split sequences over it."""
    count, several_hosts = jax.device_count(), jax.process_count() > 1
    if several_hosts and arguments.data_shards == 1:
        arguments.data_shards = max(count // arguments.sequence_shards, 1)
    shape = arguments.data_shards, arguments.sequence_shards
    if (needed := math.prod(shape)) > count or (several_hosts and needed < count):
        raise InputError(f"the mesh needs {needed} devices, and there are {count}")
    pieces = shape[1] * (2 if arguments.layout == "zigzag" and shape[1] > 1 else 1)
    arguments.batch = arguments.batch or shape[0] * arguments.microbatches
    for name, multiple in (("batch", shape[0] * arguments.microbatches), ("length", pieces)):
        if (size := getattr(arguments, name)) % multiple:
            raise InputError(f"--{name} must be a multiple of {multiple} here, and is {size}")
    if needed == 1:
        yield None
        return
    parallel = ContextParallel("sequence", arguments.strategy, arguments.layout)
    grid = np.array(jax.devices()[:needed]).reshape(shape)  # `make_mesh` refuses several nodes.
    kinds = (jax.sharding.AxisType.Explicit,) * 2
    with jax.set_mesh(jax.sharding.Mesh(grid, ("data", "sequence"), kinds)):
        yield parallel if shape[1] > 1 else None


def tokenizer_of(model: models.Decoder) -> models.Tokenizer:
    if model.tokenizer is None:
        raise InputError("the model's folder has no tokenizer")
    return model.tokenizer


def context_of(model: models.Decoder) -> float:
    """The longest text that the model's config claims it can read."""
    scaling = model.blocks.attention.rope_scaling or {}
    # The other scalings have their factor in `max_position_embeddings` already.
    factor = scaling["factor"] if scaling.get("rope_type") == "linear" else 1
    return factor * (model.config.to_dict().get("max_position_embeddings") or math.inf)


def warn_past_context(model: models.Decoder, length: int) -> None:
    if length > (context := context_of(model)):
        fact = f"{length:,} tokens are more than the model's context of {context:,.0f}"
        print(f"{fact}, so even dense attention may fail. Use --rope-scaling.", file=sys.stderr)


def make_folder(folder: Path) -> None:
    """Called before any training, so that a bad `--output` costs none."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to the folder {str(folder)!r}: {error.strerror}") from error


def run(main: Callable[[], None]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    # A failed save raises one error. Orbax's threads would bury it under dozens of tracebacks.
    logging.getLogger("absl").addFilter(lambda record: not record.exc_info)
    shown = sys.unraisablehook
    sys.unraisablehook = lambda at: None if "loop is closed" in str(at.exc_value) else shown(at)
    try:
        main()
    except (InputError, models.CheckpointError, OSError) as error:
        sys.exit(hosts.stop_all(1, f"error: {error}"))
    except KeyboardInterrupt:
        hosts.stop_all(130, "Stopped.")
        sys.exit(130)
    except Exception:
        sys.exit(hosts.stop_all(1, traceback.format_exc()))
    finally:
        hosts.stop_all(0, "")
