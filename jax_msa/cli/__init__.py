"""The command line, `python -m jax_msa`."""

import argparse
import sys
from collections.abc import Sequence

from jax_msa.cli import bench, check, compile
from jax_msa.cuda.runtime.cache import CacheWarning, MissingKernelError

COMMANDS = {"bench": bench, "check": check, "compile": compile}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    parser = argparse.ArgumentParser(prog="python -m jax_msa")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        text = module.__doc__ or ""
        module.add_arguments(
            commands.add_parser(
                name,
                help=text.partition("\n")[0],
                description=text,
                formatter_class=argparse.RawDescriptionHelpFormatter,
            )
        )
    arguments = parser.parse_args(argv)
    try:
        return COMMANDS[arguments.command].run(arguments)
    except (ValueError, OSError, CacheWarning, MissingKernelError) as error:
        print(f"{parser.prog} {arguments.command}: error: {error}", file=sys.stderr)
        return 2
