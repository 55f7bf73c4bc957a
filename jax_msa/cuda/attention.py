"""The forward pass of attention: which family of kernels serves a call."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_msa.cuda import decode, query_major, tuning
from jax_msa.cuda.key_major.branch import Branch
from jax_msa.cuda.key_major.plan import Plan, check_rows
from jax_msa.cuda.key_major.work_list import Round, WorkList
from jax_msa.cuda.runtime.kernel import InPlace
from jax_msa.primitives import FEW_QUERIES, Visibility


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
    run = decode.attend if query.shape[1] <= FEW_QUERIES else _attend_sparsely
    return run(query, key, value, blocks, visibility, block_size, scale)


def _attend_sparsely(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    blocks: jax.Array,
    visibility: Visibility,
    block_size: int,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    """Each round runs the key-major kernel, then the query-major one on the same tokens."""
    _, _, index_heads, selected = blocks.shape
    plan = Plan.make(query, key.shape[1], index_heads, selected, block_size, tuning.FORWARD_EDGES)
    main = Branch(plan, query, key)
    last = jnp.minimum(visibility.position, plan.keys - 1)
    split = query_major.split_selection(main, blocks, visibility, last)
    round_tiles = len(split["tiles"]) // plan.rounds

    def run(work: Round, so_far: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        partials = query_major.partial_outputs(main, work, value, scale)
        results = query_major.attend_tiles(
            (query, key, value),
            scale,
            window=block_size,
            group=main.group,
            parts=main.parts,
            round_tiles=round_tiles,
            start=visibility.start,
            last=last,
            tiles=split["tiles"],
            round=work.index,
            out=InPlace(so_far[0]),
            shared_windows=split["shared_windows"],
            partial_counts=split["partial_counts"],
            most_windows=split["shared_windows"].shape[1],
            span_length=plan.span_length,
            capacity=plan.capacity,
            **partials,
        )
        lse = query_major.rows_by_token(results["lse"], main.group, plan.round_spans)
        lse = lse[:, : plan.span_length]
        return results["out"], lax.dynamic_update_index_in_dim(so_far[1], lse, work.index, 0)

    lse_shape = plan.rounds, plan.round_spans, plan.span_length, main.parts * main.group
    # The output is flat, since an array updated in place may not be shaped like another operand.
    initial = lax.empty((query.size,), query.dtype), jnp.zeros(lse_shape, jnp.float32)
    out, lse = WorkList(plan, split["ranges"], visibility).fold(run, initial, query, key, value)
    return out.reshape(query.shape), plan.by_token(lse).reshape(query.shape[:3])
