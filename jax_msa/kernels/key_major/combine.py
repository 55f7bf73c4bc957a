"""Finishes dQ: from sums that were added in place, or from partials in a fixed order."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from jax_msa.kernels.abi import COMBINE_CHANNELS, COMBINE_THREADS, SUMMED_SLOTS
from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device import fragments, ptx
from jax_msa.kernels.device.flow import Registers, run_time_range, when
from jax_msa.kernels.device.memory import Global, SharedMemory, load_scale
from jax_msa.kernels.key_major.query_sums import QuerySums
from jax_msa.kernels.key_major.span import DeviceWorkList, Span

BATCH = 8
"""Slots that a thread reads at once."""


@dataclass(frozen=True)
class Combine(DeviceKernel):
    head_size: int
    group: int
    adds: bool
    """Whether it is given `QuerySumsArguments`."""

    @property
    def threads(self) -> int:
        return COMBINE_THREADS

    @property
    def ctas_per_sm(self) -> int:
        """A thread that reads a sum has one load in flight, so it takes many threads."""
        return 6 if self.adds else 1

    def trace(
        self,
        shared: SharedMemory,
        work: DeviceWorkList,
        *,
        partials: Global,
        out: Global,
        accumulator_scales: Global | Float32,
        **adding: Any,
    ) -> None:
        """`accumulator_scales` has a factor for each token, `[B, T]`.

        With `key_sums` and the fields of `QuerySumsArguments`, it reads the sums that were added in
        place, and partials only for a row whose factor is zero.
        """
        span = Span(work)
        index = cute.arch.block_idx()[0] * self.threads + ptx.thread()
        row, part = ptx.divide(index, self.head_size // COMBINE_CHANNELS)
        token, head = ptx.divide(row, self.group)
        present, channel = token < span.tokens, part * COMBINE_CHANNELS
        scale = load_scale(accumulator_scales, span.first_token + token, present)
        sums, target = Registers(Float32, COMBINE_CHANNELS, 0.0), span.first_row(token, self.group)

        if self.adds:
            added = QuerySums(work, self.head_size, self.group, **adding)
            factor = (added.factors + (target + head)).load(Float32, present, 1.0)
            first, end = span.first_slot, span.end_slot + (SUMMED_SLOTS - 1)
            for plane in run_time_range(*(ptx.divide(n, SUMMED_SLOTS)[0] for n in (first, end))):
                sums.assign(map(ptx.add, sums, added.read(span, plane, row, part, present)))
            inverse = ptx.reciprocal(factor)
            sums.assign(ptx.where(factor == 0.0, value, value * inverse) for value in sums)
            with when(factor == 0.0):  # Rare, so it should not take registers from the rest.
                self._add_partials(work, span, partials + channel, row, present, sums, batch=1)
            ptx.sync_warp()
        else:
            self._add_partials(work, span, partials + channel, row, present, sums, BATCH)

        words = fragments.transpose_in_quad(ptx.pack(self.dtype, [value * scale for value in sums]))
        (out.row(target + head, self.head_size) + channel).store(words, present)

    def _add_partials(
        self,
        work: DeviceWorkList,
        span: Span,
        partials: Global,
        row: Int32,
        present: Boolean,
        sums: Registers,
        batch: int,
    ) -> None:
        token, head = ptx.divide(row, self.group)
        for first in run_time_range(span.first_slot, span.end_slot, batch):
            edges = [(first + i) * work.span_length + token for i in range(batch)]
            wanted = [present & (first + i < span.end_slot) for i in range(batch)]
            ranges = [span.read(work.ranges, *pair) for pair in zip(edges, wanted, strict=True)]
            # A shard of a long sequence leaves most slots empty.
            with when(ptx.reduce(cutlass.max, ranges) >= 0):
                rows = [(span.scratch_offset + edge) * self.group + head for edge in edges]
                loaded = [
                    partials.row(r, self.head_size).load_vector(Int32, 4, keys >= 0)
                    for r, keys in zip(rows, ranges, strict=True)
                ]
                for words in loaded:
                    sums.assign(map(ptx.add, ptx.unpack(self.dtype, words), sums))
