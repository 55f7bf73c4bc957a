"""The shapes at which tests run the kernels.

Each configuration needs cubins of its own, so the list is short and most tests use the first two.
Lengths, batch, offsets and scales are run-time values, and tests choose them freely.
"""

from typing import NamedTuple

import jax.numpy as jnp


class Configuration(NamedTuple):
    name: str
    dtype: type
    head_size: int
    index_size: int
    block_size: int
    query_heads: int
    kv_heads: int
    index_heads: int
    index_key_heads: int
    top_k_blocks: int
    local_blocks: int = 1
    init_blocks: int = 0

    @property
    def selection(self):
        """The keywords that `select_blocks` and `sparse_attention` share."""
        names = ("block_size", "top_k_blocks", "local_blocks", "init_blocks")
        return {name: getattr(self, name) for name in names}

    def shapes(self, batch, queries, keys):
        """The shapes of the query, key, value, index query and index key."""
        return (
            (batch, queries, self.query_heads, self.head_size),
            (batch, keys, self.kv_heads, self.head_size),
            (batch, keys, self.kv_heads, self.head_size),
            (batch, queries, self.index_heads, self.index_size),
            (batch, keys, self.index_key_heads, self.index_size),
        )


# fmt: off
CONFIGURATIONS = (
    #                                             D   Di block  Hq Hkv Hi Hik top_k local init
    Configuration("group16",      jnp.bfloat16, 128, 128, 128,  32,  2, 2,  1,   4),
    Configuration("group4",       jnp.bfloat16, 128, 128, 128,  16,  2, 4,  1,   4),
    Configuration("group1",       jnp.float16,   64,  64,  64,   3,  3, 3,  3,   4),
    Configuration("group1_wide",  jnp.bfloat16, 128, 128, 128,   2,  2, 2,  1,   4),
    Configuration("group2",       jnp.bfloat16, 128, 128, 128,   4,  2, 2,  1,   4),
    Configuration("group2_top64", jnp.bfloat16,  64,  64,  64,   8,  2, 4,  2,  64),
    Configuration("group3",       jnp.bfloat16,  64, 128, 128,   9,  3, 3,  1,   5,    2,   1),
    Configuration("group3_wide",  jnp.float16,  128, 128, 128,   6,  2, 2,  1,   4),
    Configuration("group6",       jnp.float16,  128, 128, 128,  12,  2, 2,  1,   4),
    Configuration("group7",       jnp.bfloat16, 128, 128,  64,  14,  1, 2,  1,   8,    3,   2),
    Configuration("group32",      jnp.bfloat16, 128,  64, 128,  32,  1, 1,  1,   4),
    Configuration("shared_index", jnp.bfloat16, 128, 128, 128,  16,  4, 2,  1,   4),
    Configuration("head256",      jnp.bfloat16, 256, 256, 128,  16,  2, 2,  1,   4),
    Configuration("head256_few",  jnp.float16,  256, 128,  64,   6,  2, 2,  1,   4),
)

# The benchmark's shapes, for the tests of long sequences.
M3    = Configuration("m3",       jnp.bfloat16, 128, 128, 128,  64,  4, 4,  1,  16)
SMALL = Configuration("small",    jnp.bfloat16, 128, 128, 128,  16,  2, 4,  1,  16)
# fmt: on

BY_NAME = {configuration.name: configuration for configuration in CONFIGURATIONS}
GROUP16, GROUP4 = CONFIGURATIONS[:2]
