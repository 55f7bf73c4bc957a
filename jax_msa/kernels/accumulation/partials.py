"""Adds a visit's partial outputs, or partial dQ, to their rows' totals, in a fixed order."""

from collections.abc import Iterator
from dataclasses import dataclass

from cutlass import Boolean, Float32, Int32

from jax_msa.kernels.abi import ACCUMULATE_THREADS, COMBINE_CHANNELS, LSE_CHANNELS, Buckets
from jax_msa.kernels.accumulation.buckets import BucketList, grid_stride_range, softmax_weights
from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device import fragments, ptx
from jax_msa.kernels.device.flow import Registers, Variable, run_time_range
from jax_msa.kernels.device.memory import Global, SharedMemory, load_scale
from jax_msa.kernels.key_major.span import DeviceWorkList, Span

BATCH = 4
"""Edges that a thread reads at once."""

Batches = Iterator[list[tuple[Int32, Boolean]]]
"""A loop over a row's partials, `BATCH` at a time: each one's scratch row, and if it exists."""


@dataclass(frozen=True)
class Accumulate(DeviceKernel):
    head_size: int
    group: int

    @property
    def threads(self) -> int:
        return ACCUMULATE_THREADS

    def trace(
        self,
        shared: SharedMemory,
        work: DeviceWorkList,
        *,
        partials: Global,
        totals: Global,
        accumulator_scales: Global | Float32 | None = None,
        partial_lse: Global | None = None,
        **buckets: Global,
    ) -> None:
        """Gradients come with a factor for each token, and outputs with their `partial_lse`."""
        span, width = Span(work), self.head_size + (LSE_CHANNELS if partial_lse else 0)
        edges = BucketList(Buckets(**buckets), span.number, work.capacity)
        row_threads = self.head_size // COMBINE_CHANNELS
        for index, present in grid_stride_range(edges.count * (self.group * row_threads)):
            row, part = ptx.divide(index, row_threads)
            bucket, head = ptx.divide(row, self.group)
            begin, end = edges.item_range(bucket, present)
            token = (edges.items + begin).load(Int32, present) & (work.span_length - 1)
            total = totals.row(span.first_row(token, self.group) + head, width)
            own_total, own_partials = (each + part * COMBINE_CHANNELS for each in (total, partials))
            old = [
                value
                for first in (0, 4)
                for value in (own_total + first).load_vector(Float32, 4, present, coherent=True)
            ]
            batches = self._batches(span, edges, head, begin, end)
            if partial_lse:
                lse_place = total + self.head_size
                (old_lse,) = lse_place.load_vector(Float32, 1, present, coherent=True)
                new, new_lse = self._weighted_mean(own_partials, partial_lse, batches)
                old_weight, new_weight, lse = softmax_weights(old_lse, new_lse)
                old = [value * old_weight for value in old]
            else:
                assert accumulator_scales is not None
                new_weight = load_scale(accumulator_scales, span.first_token + token)
                new = self._sum(own_partials, batches)

            pairs = zip(_in_natural_order(new), old, strict=True)
            values = [ptx.fma(value, new_weight, so_far) for value, so_far in pairs]
            for first in (0, 4):
                (own_total + first).store(values[first : first + 4], present)
            if partial_lse:
                ptx.sync_warp()  # All of the row's threads have read its old LSE.
                lse_place.store([lse], present & (part == 0))

    def _batches(
        self, span: Span, edges: BucketList, head: Int32, begin: Int32, end: Int32
    ) -> Batches:
        for first in run_time_range(begin, end, BATCH):
            exists = [first + i < end for i in range(BATCH)]
            numbers = [(edges.items + (first + i)).load(Int32, exists[i]) for i in range(BATCH)]
            rows = [(span.scratch_offset + edge) * self.group + head for edge in numbers]
            yield list(zip(rows, exists, strict=True))

    def _sum(self, partials: Global, batches: Batches) -> list[Float32]:
        sums = Registers(Float32, COMBINE_CHANNELS, 0.0)
        for batch in batches:
            for words in self._load(partials, batch):
                pairs = zip(ptx.unpack(self.dtype, words), sums, strict=True)
                sums.assign(value + so_far for value, so_far in pairs)
        return list(sums)

    def _weighted_mean(
        self, partials: Global, partial_lse: Global, batches: Batches
    ) -> tuple[list[Float32], Float32]:
        """The output over all the partials' keys, and its LSE."""
        mean, lse = Registers(Float32, COMBINE_CHANNELS, 0.0), Variable(-ptx.INFINITY, Float32)
        for batch in batches:
            batch_lse = [(partial_lse + i).load(Float32, read, -ptx.INFINITY) for i, read in batch]
            for words, own_lse in zip(self._load(partials, batch), batch_lse, strict=True):
                old_weight, weight, lse.value = softmax_weights(lse.value, own_lse)
                # A partial whose scores are all -inf holds NaN, and counts for nothing.
                words = [ptx.where(own_lse != -ptx.INFINITY, word, 0) for word in words]
                pairs = zip(ptx.unpack(self.dtype, words), mean, strict=True)
                mean.assign(ptx.fma(value, weight, so_far * old_weight) for value, so_far in pairs)
        return list(mean), lse.value

    def _load(self, partials: Global, batch: list[tuple[Int32, Boolean]]) -> list[list[Int32]]:
        return [partials.row(i, self.head_size).load_vector(Int32, 4, read) for i, read in batch]


def _in_natural_order(values: list[Float32]) -> list[Float32]:
    """Undoes the order of `fragments.store_partial`, whose words are pairs of channels."""
    even, odd = (fragments.transpose_in_quad(values[first::2]) for first in range(2))
    return [value for pair in zip(even, odd, strict=True) for value in pair]
