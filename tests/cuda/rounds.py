"""Makes the kernels take a small problem in several rounds, as they take a large one."""

import contextlib
from unittest import mock

import jax

from jax_msa.cuda import tuning


@contextlib.contextmanager
def rounds_of(size):
    """Programs traced inside get `size` bytes for a round's partial results."""
    try:
        with mock.patch.object(tuning, "ROUND_BYTES", size):
            jax.clear_caches()
            yield
    finally:
        jax.clear_caches()
