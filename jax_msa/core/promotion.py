"""Lets a program forbid implicit promotion in its own code, while this package relies on it."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax


@contextmanager
def usual_promotion() -> Iterator[None]:
    """NumPy's broadcasting and JAX's standard dtype promotion. Also a decorator.

    A rule that JAX calls later, such as a backward pass, needs it anew.
    """
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
