"""Makes the kernels treat a small problem as they treat a large one."""

import contextlib
from unittest import mock

import jax

from jax_msa.cuda import tuning


@contextlib.contextmanager
def tuned(**thresholds):
    """Programs traced inside get these values in place of `tuning`'s."""
    try:
        with mock.patch.multiple(tuning, **thresholds):
            jax.clear_caches()
            yield
    finally:
        jax.clear_caches()
