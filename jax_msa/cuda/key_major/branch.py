"""The launches of the key-major kernels, for the main branch or the index branch."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jax_msa.cuda import support, tuning
from jax_msa.cuda.key_major import scaling
from jax_msa.cuda.key_major.plan import Plan, check_rows
from jax_msa.cuda.key_major.work_list import Round, WorkList, selected_ranges
from jax_msa.cuda.runtime.kernel import Argument, Fresh, InPlace, Kernel, Tiled
from jax_msa.kernels.abi import ACCUMULATE_THREADS, COMBINE_CHANNELS, COMBINE_THREADS, ROWS
from jax_msa.primitives import Visibility

LOG2_E = math.log2(math.e)
"""The kernels exponentiate in base 2."""


def work_list(
    query: jax.Array,
    key: jax.Array,
    index_heads: int,
    blocks: jax.Array | None,
    visibility: Visibility,
    block_size: int,
    *,
    backward: bool = False,
) -> WorkList:
    """`index_lse` asks for a `backward` list too, so that XLA can build one for both."""
    selected = None if blocks is None else blocks.shape[-1]
    keys, edges = key.shape[1], tuning.BACKWARD_EDGES if backward else tuning.FORWARD_EDGES
    wanted = None
    if backward and selected and tuning.fills_windows(keys, selected, block_size):
        wanted = tuning.CACHED_INDEX_TOKENS
    plan = Plan.make(query, keys, index_heads, selected, block_size, edges, wanted)
    ranges = None if blocks is None else selected_ranges(plan, blocks, visibility)
    return WorkList(plan, ranges, visibility)


def key_windows(array: jax.Array, window: int) -> Tiled:
    """An array shaped like the keys, to be read a window at a time."""
    batch, keys, heads, size = array.shape
    return Tiled(array, (batch, keys, heads * size), (1, window))


@dataclass(frozen=True)
class Branch:
    """Queries and their keys. An edge brings `group` query heads to each of `parts` key heads."""

    plan: Plan
    query: jax.Array
    key: jax.Array

    def __post_init__(self) -> None:
        check_rows(self.query, self.key)

    @property
    def head_size(self) -> int:
        return self.query.shape[-1]

    @property
    def parts(self) -> int:
        return max(1, self.key.shape[2] // self.plan.index_heads)

    @property
    def group(self) -> int:
        return self.query.shape[2] // (self.plan.index_heads * self.parts)

    def rows(self, array: jax.Array) -> Tiled | jax.Array:
        """An array shaped like the queries, to be gathered."""
        if self.group < tuning.LEAST_BOX_ROWS:
            return array
        return Tiled(array, (array.size // self.head_size, self.head_size), (self.group,))

    def windows(self, array: jax.Array) -> Tiled:
        return key_windows(array, self.plan.block_size)

    def per_edge(self, *shape: int) -> tuple[int, ...]:
        """The shape of a round's scratch array."""
        return self.plan.round_spans, self.parts, self.plan.capacity, *shape

    def partials(self) -> Fresh:
        return Fresh(self.per_edge(self.group, self.head_size), self.query.dtype)

    def teacher(self) -> Fresh:
        return Fresh(self.per_edge(self.plan.block_size), self.query.dtype)

    def stream(
        self,
        name: str,
        work: Round,
        options: dict[str, int] | None = None,
        /,
        **arguments: Argument,
    ) -> dict[str, jax.Array]:
        """Runs a kernel that walks the round's edges."""
        shape = {
            "head_size": self.head_size,
            "block_size": self.plan.block_size,
            "group": self.group,
        }
        kernel = Kernel(name, self.query.dtype, shape | (options or {}))
        return kernel(
            (work.cta_ranges.shape[1] - 1, self.plan.round_spans, self.parts),
            **self._work(work),
            **arguments,
        )

    def combine(
        self, work: Round, partials: jax.Array, out: jax.Array, scales: Argument, **sums: Argument
    ) -> jax.Array:
        """Sums the round's partials into its rows of `out`, times each token's scale."""
        options = {"head_size": self.head_size, "group": self.group, "adds": bool(sums)}
        threads = self.plan.span_length * self.group * self.head_size // COMBINE_CHANNELS
        return Kernel("combine", self.query.dtype, options)(
            (-(-threads // COMBINE_THREADS), self.plan.round_spans, self.parts),
            **self._work(work),
            partials=partials,
            out=InPlace(out),
            accumulator_scales=scales,
            **sums,
        )["out"]

    def accumulate(self, work: Round, totals: jax.Array, **arguments: Argument) -> jax.Array:
        """In a visit of a ring, adds the round's partials to their rows of the float32 `totals`."""
        options = {"head_size": self.head_size, "group": self.group}
        threads = self.group * self.head_size // COMBINE_CHANNELS
        return self._over_buckets("accumulate", options, work, threads, totals, arguments)

    def accumulate_terms(
        self, work: Round, totals: jax.Array, terms: jax.Array, **options: int
    ) -> jax.Array:
        """As `accumulate`, for a few floats of each edge. See `AccumulateTerms` for the options."""
        return self._over_buckets("accumulate_terms", options, work, 1, totals, {"terms": terms})

    def sum_over_kv_heads(self, work: Round, teacher: jax.Array) -> Tiled:
        """A round's teacher as the index branch reads it: summed over an index head's KV heads."""
        spans, parts, capacity, keys = teacher.shape
        if parts > 1 and work.buckets is None:
            teacher = teacher.sum(1, dtype=jnp.float32).astype(teacher.dtype)
        elif parts > 1:  # In a visit of a ring, most of the array is unused.
            teacher = Kernel("sum_teachers", teacher.dtype, {"block_size": keys})(
                (work.cta_ranges.shape[1] - 1, spans, 1),
                **self._work(work),
                teachers=teacher,
                parts=parts,
                teacher=Fresh((spans, capacity, keys), teacher.dtype),
            )["teacher"]
        return Tiled(teacher, (spans * capacity, keys), (ROWS,))

    def _over_buckets(
        self,
        name: str,
        options: dict[str, int],
        work: Round,
        bucket_threads: int,
        totals: jax.Array,
        arguments: dict[str, Argument],
    ) -> jax.Array:
        assert work.buckets is not None
        spans, wanted = self.plan.round_spans, tuning.ACCUMULATING_CTAS * support.multiprocessors()
        most = -(-self.plan.span_length * bucket_threads // ACCUMULATE_THREADS)
        return Kernel(name, self.query.dtype, options)(
            (min(most, -(-wanted // (spans * self.parts))), spans, self.parts),
            **self._work(work),
            **work.buckets._asdict(),
            **arguments,
            totals=InPlace(totals),
        )["totals"]

    def _work(self, work: Round) -> dict[str, Argument]:
        return work.arguments(self.plan.index_heads * self.parts, self.key.shape[2])


def scaled_lse(lse: jax.Array, query: jax.Array) -> jax.Array:
    """The main branch's LSE as the kernels take it, so that they apply `probability_scale`."""
    return lse * LOG2_E - math.log2(scaling.probability_scale(query.dtype))


def teacher_probabilities(main: Branch, work: Round, lse: jax.Array, scale: float) -> jax.Array:
    """The round's teacher, given `scaled_lse`."""
    return main.stream(
        "teacher",
        work,
        query=main.rows(main.query),
        key=main.windows(main.key),
        lse=lse,
        scale=scale * LOG2_E,
        teacher=main.teacher(),
    )["teacher"]
