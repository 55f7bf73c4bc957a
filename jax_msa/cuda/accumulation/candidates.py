"""Merges the best blocks of two runs of keys."""

import jax.numpy as jnp

from jax_msa.cuda.runtime.kernel import Fresh, Kernel
from jax_msa.kernels.abi import ACCUMULATE_THREADS
from jax_msa.primitives import Candidates


def merge_candidates(old: Candidates, new: Candidates) -> Candidates:
    """The best of both lists. A block that is in both keeps the better of its scores."""
    shape = old.blocks.shape
    rows = old.blocks.size // shape[-1]
    best = Kernel("merge_candidates", jnp.bfloat16, {"count": shape[-1]})(  # The dtype is unused.
        (-(-rows // ACCUMULATE_THREADS), 1, 1),
        old_scores=old.scores,
        old_blocks=old.blocks,
        new_scores=new.scores,
        new_blocks=new.blocks,
        rows=rows,
        scores=Fresh(shape, jnp.float32),
        blocks=Fresh(shape, jnp.int32),
    )
    return Candidates(best["scores"], best["blocks"])
