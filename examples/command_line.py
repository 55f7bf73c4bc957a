"""What the examples' command lines share."""

import argparse
import math
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from data import InputError


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, but got {text}")
        return int(text)

    return integer


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**63:
        raise argparse.ArgumentTypeError(f"must be at least 0 and under 2**63, but got {text}")
    return int(text)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, but got {text}")
    return float(text)


def make_folder(folder: Path) -> None:
    """Called before any training, so that a bad `--output` costs none."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to the folder {str(folder)!r}: {error.strerror}") from error


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {error}")
