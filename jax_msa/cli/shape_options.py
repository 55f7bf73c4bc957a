"""The options with which a command is told a layer's shape."""

import argparse

from jax_msa.cli.programs import SHAPES, Shape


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
