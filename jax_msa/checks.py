"""Checks on static arguments. Each error names the argument and its value."""

import math
import numbers
from typing import Any

import numpy as np


def check_size(name: str, size: Any, least: int = 1, most: float = math.inf) -> int:
    """`size` as an int, if it is an integer from `least` to `most`."""
    if isinstance(size, bool) or not isinstance(size, numbers.Integral):
        raise TypeError(f"{name} must be an int, but got {size!r}; pass a static Python int")
    if int(size) < least:
        raise ValueError(f"{name} must be at least {least}, but got {size}")
    if int(size) > most:
        raise ValueError(f"{name} must be at most {most}, but got {size}")
    return int(size)


def check_number(name: str, number: Any, least: float) -> None:
    if isinstance(number, bool) or not hasattr(number, "__float__"):
        raise TypeError(f"{name} must be a number, but got {number!r}")
    if not least <= number < math.inf:
        raise ValueError(f"{name} must be finite and at least {least}, but got {number}")


def check_flag(name: str, flag: Any) -> bool:
    """`flag` as a bool, if it is one."""
    if not isinstance(flag, bool | np.bool_):
        raise TypeError(f"{name} must be a static True or False, but got {flag!r}")
    return bool(flag)
