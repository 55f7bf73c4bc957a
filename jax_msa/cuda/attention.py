"""The forward pass of attention: which family of kernels serves a call."""

import jax

from jax_msa.cuda import decode, query_major
from jax_msa.cuda.key_major.plan import check_rows
from jax_msa.primitives import Visibility


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    blocks: jax.Array | None,
    visibility: Visibility,
    *,
    block_size: int,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    check_rows(query, key)
    if blocks is None:
        return query_major.attend_densely(query, key, value, visibility, scale)
    run = decode.attend if decode.serves(query, blocks) else query_major.attend_sparsely
    return run(query, key, value, blocks, visibility, block_size, scale)
