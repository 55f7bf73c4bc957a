"""A layer's sizes, the named ones, and how a command is told sizes and lengths."""

import argparse
import re
from typing import NamedTuple

_UNITS = {"": 1, "K": 2**10, "M": 2**20}


class Shape(NamedTuple):
    """A layer's sizes and selection."""

    query_heads: int
    kv_heads: int
    index_heads: int
    index_key_heads: int = 1
    head_size: int = 128
    index_size: int = 128
    block_size: int = 128
    top_k_blocks: int = 16
    local_blocks: int = 1
    init_blocks: int = 0
    dtype: str = "bfloat16"


SHAPES = {
    "m3": Shape(64, 4, 4),
    "small": Shape(16, 2, 4),
    "qwen-0.6b": Shape(16, 8, 8),
    "qwen-8b": Shape(32, 8, 8),
    "head256": Shape(16, 2, 2, head_size=256, index_size=256),
}


def length(text: str) -> int:
    """Reads a number of tokens: 1000, 32K or 1M."""
    if not (match := re.fullmatch(r"([0-9]+)([KM]?)", text.upper())):
        raise ValueError(f"{text!r} is not a length such as 1000, 32K or 1M")
    return int(match[1]) * _UNITS[match[2]]


def length_text(tokens: int) -> str:
    """The inverse of `length`."""
    unit = [unit for unit, size in _UNITS.items() if tokens % size == 0][-1]
    return f"{tokens // _UNITS[unit]}{unit}"


def add_shape_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("shape", "Sizes that are not given are those of --shape.")
    group.add_argument("--shape", choices=SHAPES, default="m3", help="default: m3")
    for field in Shape._fields:
        flag = "--" + field.replace("_", "-")
        presets = ", ".join(f"{name}: {getattr(shape, field)}" for name, shape in SHAPES.items())
        if field == "dtype":
            group.add_argument(flag, choices=["bfloat16", "float16"], help=presets)
        else:
            group.add_argument(flag, type=count, metavar="N", help=presets)


def chosen_shape(arguments: argparse.Namespace) -> Shape:
    given = {name: getattr(arguments, name) for name in Shape._fields}
    return SHAPES[arguments.shape]._replace(
        **{name: value for name, value in given.items() if value is not None}
    )


def count(text: str) -> int:
    if (number := int(text)) < 0:
        raise ValueError(f"{number} is negative")
    return number
