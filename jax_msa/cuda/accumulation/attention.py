"""Attention round a ring. As on one device, `split` divides the edges between two kernels.

It runs once, on the whole sequence's blocks. In each visit, the key-major kernel's partials and the
query-major kernel's tiles are then added to the totals in turn.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_msa.cuda import query_major, support, tuning
from jax_msa.cuda.accumulation.buckets import RingBuckets, locate, sort_into_buckets
from jax_msa.cuda.accumulation.work_list import RingWork, by_head, flattened, ring_plan
from jax_msa.cuda.key_major.branch import Branch
from jax_msa.cuda.key_major.plan import Plan
from jax_msa.cuda.key_major.work_list import Round
from jax_msa.cuda.runtime.kernel import InPlace, Kernel
from jax_msa.kernels import abi
from jax_msa.primitives import Route, Visibility

_Arrays = tuple[jax.Array, jax.Array, jax.Array]


class _Lists(NamedTuple):
    edges: RingWork
    shared_windows: RingBuckets


@dataclasses.dataclass(frozen=True)
class AttentionAccumulator:
    """Totals are `[B, T, Hq, D + LSE_CHANNELS]` float32."""

    block_size: int
    scale: float

    def start(
        self, operands: _Arrays, blocks: jax.Array, visibility: Visibility, route: Route
    ) -> tuple[_Lists, jax.Array]:
        query, key, _ = operands
        plan = ring_plan(
            query, key, blocks.shape, self.block_size, tuning.FORWARD_EDGES, route.visits
        )
        whole = Branch(dataclasses.replace(plan, keys=route.keys), query, key)
        split = query_major.split_selection(whole, blocks, visibility, visibility.position)
        edges = RingWork.of_ranges(query, plan, split["ranges"], route, tuning.FORWARD_EDGES)
        windows = sort_shared_windows(plan, split["tiles"], split["shared_windows"], route)

        size = query.shape[3]
        row = jnp.zeros(size + abi.LSE_CHANNELS, jnp.float32).at[size].set(-jnp.inf)
        totals = jnp.broadcast_to(row, (*query.shape[:3], len(row)))
        return _Lists(edges, by_head(windows, plan)), totals

    def visit(
        self,
        operands: _Arrays,
        visibility: Visibility,
        lists: _Lists,
        totals: jax.Array,
        number: jax.Array,
    ) -> tuple[jax.Array, None]:
        query, key, value = operands
        edges = lists.edges.visit(query, key, number)
        main = Branch(edges.plan, query, key)

        def run(work: Round, totals: jax.Array) -> jax.Array:
            partials = query_major.partial_outputs(main, work, value, self.scale)
            return main.accumulate(work, totals, **partials)

        totals = edges.fold(run, totals, operands, lists)
        windows = flattened(lists.shared_windows).of_visit(number[0])
        return self._add_shared_windows(main, value, windows, visibility, totals), None

    def finish(self, operands: _Arrays, totals: jax.Array) -> tuple[jax.Array, jax.Array]:
        query, size = operands[0], operands[0].shape[3]
        return totals[..., :size].astype(query.dtype), totals[..., size] * math.log(2)

    def _add_shared_windows(
        self,
        main: Branch,
        value: jax.Array,
        windows: abi.Buckets[jax.Array],
        visibility: Visibility,
        totals: jax.Array,
    ) -> jax.Array:
        plan, (lists, list_size, _) = main.plan, windows.items.shape
        tiles = -(-plan.queries // abi.tile_tokens(main.group))
        ctas = min(tiles * main.parts, -(-tuning.WAVES * support.multiprocessors() // lists))
        options = {"head_size": main.head_size, "window": plan.block_size, "group": main.group}
        operands = main.query, main.key, value
        return Kernel("shared_windows", main.query.dtype, options)(
            (ctas, plan.index_heads, plan.batch),
            **query_major.tile_operands(operands, self.scale, plan.block_size, main.group),
            start=visibility.start,
            last=visibility.position,
            parts=main.parts,
            list_size=list_size,
            totals=InPlace(totals),
            **windows._asdict(),
        )["totals"]


def sort_shared_windows(
    plan: Plan, tiles: jax.Array, windows: jax.Array, route: Route
) -> RingBuckets:
    """From `split`'s arrays, a list for each batch row and index head."""
    lists, count = plan.batch * plan.index_heads, len(tiles) // plan.padded_spans * plan.spans
    tile = abi.TileRecord(*jnp.unstack(tiles[:count].reshape(lists, -1, 1, tiles.shape[1]), axis=3))
    windows = windows[:count].reshape(lists, -1, *windows.shape[1:])
    first_keys = windows[..., 0]
    used = jnp.arange(windows.shape[2], dtype=jnp.int32) < tile.windows
    visit, shift = locate(route, first_keys, used)
    buckets, _ = sort_into_buckets(visit, route.visits)

    place = abi.SharedWindowPlace(first_keys + shift, tile.token, tile.tokens)
    items = jnp.concatenate([jnp.stack(jnp.broadcast_arrays(*place), axis=3), windows], axis=3)
    items, order = items.reshape(lists, -1, items.shape[3]), buckets.items[..., None]
    return buckets._replace(items=jnp.take_along_axis(items, order, 1, mode="promise_in_bounds"))
