"""How closely the index branch's selection follows the main attention, on sampled queries."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_msa import core
from jax_msa.checks import check_size
from jax_msa.core.operands import INDEX, MAIN, check
from jax_msa.core.options import BLOCK_SIZE, TOP_K_BLOCKS
from jax_msa.core.promotion import usual_promotion
from jax_msa.core.sharding.explicit_mesh import with_replicated_results

_ORACLE_LOGITS = 2**27  # held at a time


class Recall(NamedTuple):
    """Float32 scalars from 0 to 1: means over the sampled queries and the index heads.

    A block's mass is the dense attention that it gets, averaged over the index head's group. The
    best blocks are the `top_k_blocks` of greatest mass.
    """

    blocks: jax.Array  # the fraction of the best blocks that are selected
    mass: jax.Array  # the fraction of the best blocks' mass that is selected
    coverage: jax.Array  # the mass of all selected blocks


def measure_recall(
    query: jax.Array,
    key: jax.Array,
    index_query: jax.Array,
    index_key: jax.Array,
    *,
    top_k_blocks: int = TOP_K_BLOCKS,
    block_size: int = BLOCK_SIZE,
    local_blocks: int = 1,
    init_blocks: int = 0,
    scale: float | None = None,
    segment_ids: jax.Array | None = None,
    selection_dtype: DTypeLike | None = None,
    samples: int = 64,
) -> Recall:
    """Compare the blocks that `sparse_attention` selects with those that dense attention favours.

    The arguments are those of `sparse_attention`, with as many queries as keys. Time and memory
    are linear in length, since only `samples` queries of each row are scored. They are the same
    on every call, and are spread over the queries that see more than `top_k_blocks` blocks. If no
    query does, nothing can be missed, and every figure is 1.
    """
    options = core.Options(
        top_k_blocks=top_k_blocks,
        block_size=block_size,
        local_blocks=local_blocks,
        init_blocks=init_blocks,
        scale=scale,
        selection_dtype=selection_dtype,
        implementation="xla",
    )
    given = core.Operands(query, key, key, index_query, index_key, segment_ids=segment_ids)
    given = jax.lax.stop_gradient(check(given, MAIN + INDEX))
    if (keys := given.key.shape[1]) != (length := given.query.shape[1]):
        raise ValueError(f"query must have key's {keys} tokens, but got {length}")
    samples = check_size("samples", samples)
    if length <= options.top_k_blocks * options.block_size:
        return Recall(*jnp.ones(3, jnp.float32))
    return _compiled(options, samples, given)


def oracle_blocks(
    query: jax.Array, key: jax.Array, index_heads: int, options: core.Options
) -> jax.Array:
    """The forced blocks and those of greatest mass, `[B, T, Hi, K]`, in rows of one document.

    No index can select better. It takes the time of dense attention, and several times more.
    """
    batch, length, heads, head_dim = query.shape

    def select(token_and_query: tuple[jax.Array, jax.Array]) -> jax.Array:
        token, query = token_and_query
        logits = head_dim**-0.5 * _products(query, key, index_heads)
        mass = _block_mass(logits, token[None], options.block_size)
        blocks, own = jnp.arange(mass.shape[-1]), token // options.block_size
        is_forced = (blocks < options.init_blocks) | (blocks > own - options.local_blocks)
        ranks = jnp.where(blocks > own, -1, jnp.where(is_forced, 2, mass))
        return jax.lax.top_k(ranks, min(options.top_k_blocks, len(blocks)))[1]

    at_once = max(_ORACLE_LOGITS // (batch * heads * length), 1)
    by_token = jnp.arange(length), query.swapaxes(0, 1)
    return jax.lax.map(select, by_token, batch_size=at_once).swapaxes(0, 1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(options: core.Options, samples: int, given: core.Operands) -> Recall:
    return with_replicated_results(functools.partial(_measure, options, samples), given)


@usual_promotion()
def _measure(options: core.Options, samples: int, given: core.Operands) -> Recall:
    query, key, _, index_query, index_key, _, segment_ids, *_ = given
    batch, _, _, head_dim = query.shape
    top_k_blocks, block_size = options.top_k_blocks, options.block_size
    positions = core.token_positions(query, segment_ids)
    has_choice = positions >= top_k_blocks * block_size
    rows = jnp.arange(batch)
    scale = head_dim**-0.5 if options.scale is None else options.scale

    def measure(tokens: jax.Array) -> jax.Array:
        """The three figures, `[3, B]`, for one token of each row."""
        operands = core.Operands(
            index_query=index_query[rows, tokens][:, None],
            index_key=index_key,
            segment_ids=segment_ids,
            query_offset=tokens,
        )
        selected = core.select(operands, options)[:, 0]
        logits = scale * _products(query[rows, tokens], key, index_heads=selected.shape[1])
        in_document = positions[rows, tokens]
        logits = jax.vmap(functools.partial(jnp.roll, axis=-1))(logits, in_document - tokens)
        mass = _block_mass(logits, in_document, block_size)
        return _compare(mass, selected, top_k_blocks).mean(axis=-1)

    figures = jax.lax.map(measure, _spread(has_choice, samples)).mean(axis=0)
    weights = has_choice.sum(axis=1).astype(jnp.float32)
    total = jnp.where(weights > 0, figures * weights, 0).sum(axis=1)
    return Recall(*jnp.where(weights.any(), total / jnp.maximum(weights.sum(), 1), 1))


def _spread(allowed: jax.Array, samples: int) -> jax.Array:
    """`[samples, B]` tokens among those that `allowed`, `[B, T]`, marks."""
    # Multiples of the golden ratio cover the range evenly, and never fall into step with blocks.
    fractions = (np.arange(1, samples + 1) * (5**0.5 - 1) / 2 % 1).astype(np.float32)
    counts = jnp.cumsum(allowed, axis=1, dtype=jnp.int32)
    ranks = jnp.ceil(fractions * counts[:, -1:]).astype(jnp.int32)
    return jax.vmap(jnp.searchsorted)(counts, ranks).T


def _products(query: jax.Array, key: jax.Array, index_heads: int) -> jax.Array:
    """`[B, Hi, G, S]`, for one query a row, `[B, Hq, D]`."""
    batch, length, kv_heads, head_dim = key.shape
    grouped = query.reshape(batch, kv_heads, -1, head_dim)
    products = jnp.einsum("bhgd,bshd->bhgs", grouped, key, preferred_element_type=jnp.float32)
    return products.reshape(batch, index_heads, -1, length)


def _block_mass(logits: jax.Array, positions: jax.Array, block_size: int) -> jax.Array:
    """The attention that each block gets, `[B, Hi, blocks]`, in a document that starts at key 0."""
    batch, index_heads, _, length = logits.shape
    visible = jnp.arange(length) <= positions[:, None, None, None]
    teacher = jax.nn.softmax(jnp.where(visible, logits, -jnp.inf)).mean(axis=2)
    teacher = jnp.pad(teacher, ((0, 0), (0, 0), (0, -length % block_size)))
    return teacher.reshape(batch, index_heads, -1, block_size).sum(axis=-1)


def _compare(mass: jax.Array, selected: jax.Array, count: int) -> jax.Array:
    """`Recall`'s figures, `[3, B, Hi]`, from each block's mass and the selected ids."""
    best_mass, best = jax.lax.top_k(mass, count)
    is_selected = (jnp.arange(mass.shape[-1])[:, None] == selected[..., None, :]).any(axis=-1)
    found = jnp.take_along_axis(is_selected, best, axis=-1)
    return jnp.stack(
        [
            found.astype(jnp.float32).mean(axis=-1),
            (best_mass * found).sum(axis=-1) / best_mass.sum(axis=-1),
            (mass * is_selected).sum(axis=-1),
        ]
    )
