"""What the examples' command lines share."""

import argparse
import contextlib
import io
import json
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from jax_msa import ContextParallel, models, save_context, save_selection

REMAT = {"context": save_context, "selection": save_selection}


class InputError(ValueError):
    """Something that the user named cannot be used. The scripts print it without a traceback."""


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, but got {text}")
        return int(text)

    return integer


def length(text: str) -> int:
    if not 2 <= int(text) <= 2**24:
        raise argparse.ArgumentTypeError(f"must be from 2 to 2**24 tokens, but got {text}")
    return int(text)


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**63:
        raise argparse.ArgumentTypeError(f"must be at least 0 and under 2**63, but got {text}")
    return int(text)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, but got {text}")
    return float(text)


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


def existing_path(text: str) -> Path:
    if not os.path.exists(text):
        raise argparse.ArgumentTypeError(f"must be a file or a folder, and {text!r} does not exist")
    return Path(text)


def add_data_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add(
        "--data",
        type=existing_path,
        help="a file or a folder of text, JSONL, Parquet or .npy tokens, gzipped or not "
        "(default: Python's standard library)",
    )
    add("--text-field", default="text", help="of JSONL and Parquet (default: %(default)s)")
    add("--encoding", type=encoding, default="utf-8-sig", help="of text and JSONL (default: UTF-8)")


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


def add_training_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("training").add_argument
    add("--seed", type=seed, default=0, help="for new parameters and the batches")
    add("--checkpoint-seconds", type=at_least(0), default=120, help="default: %(default)s")
    add("--remat", choices=REMAT, default="context", help="what layers keep; selection is smaller")
    add("--data-shards", type=at_least(1), default=1, help="devices that split the batch")
    add("--sequence-shards", type=at_least(1), default=1, help="devices that split each sequence")
    add("--strategy", choices=["all_gather", "ring"], default="all_gather")
    add("--layout", choices=["contiguous", "zigzag"], default="zigzag")


@contextlib.contextmanager
def devices(arguments: argparse.Namespace) -> Iterator[ContextParallel | None]:
    """Set the mesh that the options ask for, and give the way to split sequences over it."""
    shape = arguments.data_shards, arguments.sequence_shards
    if (needed := math.prod(shape)) > jax.device_count():
        raise InputError(f"the mesh needs {needed} devices, and there are {jax.device_count()}")
    pieces = shape[1] * (2 if arguments.layout == "zigzag" and shape[1] > 1 else 1)
    for name, multiple in (("batch", shape[0]), ("length", pieces)):
        if (size := getattr(arguments, name)) % multiple:
            raise InputError(f"--{name} must be a multiple of {multiple} here, and is {size}")
    if needed == 1:
        yield None
        return
    parallel = ContextParallel("sequence", arguments.strategy, arguments.layout)
    with jax.set_mesh(jax.make_mesh(shape, ("data", "sequence"), devices=jax.devices()[:needed])):
        yield parallel if shape[1] > 1 else None


def tokenizer_of(model: models.Decoder) -> models.Tokenizer:
    if model.tokenizer is None:
        raise InputError("the model's folder has no tokenizer.json")
    return model.tokenizer


def context_of(model: models.Decoder) -> float:
    """The longest text that the model's config claims it can read."""
    scaling = model.blocks.attention.rope_scaling or {}
    # The other scalings have their factor in `max_position_embeddings` already.
    factor = scaling["factor"] if scaling.get("rope_type") == "linear" else 1
    return factor * (model.config.to_dict().get("max_position_embeddings") or math.inf)


def warn_past_context(model: models.Decoder, length: int) -> None:
    if length > (context := context_of(model)):
        print(
            f"{length:,} tokens are more than the model's context of {context:,.0f}, so dense "
            "attention may fail too. --rope-scaling extends it.",
            file=sys.stderr,
        )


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
    try:
        main()
    except (InputError, models.CheckpointError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
