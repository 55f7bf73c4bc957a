"""A coarse comparison of whole programs' results, which finds misplaced buffers and shards."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.configurations import GROUP4, Configuration

# On the kernels, a configuration whose cubins other tests need anyway.
CONFIGURATIONS = {
    "cuda": GROUP4,
    "xla": Configuration("tiny", jnp.bfloat16, 16, 16, 8, 8, 2, 4, 1, 4),
}
# Rounding to bfloat16 gives about a third of this. A misplaced buffer or shard gives about 1.
LARGEST_ERROR = 0.02


def in_quarters(x):
    """Rounds to quarters. Index scores are then exact, so that every program selects alike."""
    return (np.round(4 * x.astype(np.float32)) / 4).astype(x.dtype)


def faults(actual, expected):
    """A line for each array of a tree that is further from its twin than rounding explains."""
    lines = []
    for (path, x), y in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        x, y = np.asarray(x, np.float32), np.asarray(y, np.float32)
        assert x.shape == y.shape, f"{jax.tree_util.keystr(path)}: {x.shape}, expected {y.shape}"
        error, size = np.linalg.norm(x - y), np.linalg.norm(y)
        if not error <= LARGEST_ERROR * size:
            lines.append(f"{jax.tree_util.keystr(path)} is off by {error:.3g} in {size:.3g}")
    return lines
