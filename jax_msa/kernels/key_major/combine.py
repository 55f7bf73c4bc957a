"""Sums each row's partial gradients, slot by slot, and so in a fixed order."""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from jax_msa.kernels.abi import COMBINE_CHANNELS, COMBINE_THREADS
from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device import fragments, ptx
from jax_msa.kernels.device.flow import Registers, run_time_range, when
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.key_major.span import DeviceWorkList, Span

BATCH = 8
"""Slots that a thread reads at once."""


@dataclass(frozen=True)
class Combine(DeviceKernel):
    head_size: int
    group: int

    @property
    def threads(self) -> int:
        return COMBINE_THREADS

    def trace(
        self,
        shared: SharedMemory,
        work: DeviceWorkList,
        *,
        partials: Global,
        out: Global,
        accumulator_scales: Global,
    ) -> None:
        """`accumulator_scales` has a factor for each token, `[B, T]`."""
        span = Span(work)
        index = cute.arch.block_idx()[0] * self.threads + ptx.thread()
        row, part = ptx.divide(index, self.head_size // COMBINE_CHANNELS)
        token, head = ptx.divide(row, self.group)
        present, channel = token < span.tokens, part * COMBINE_CHANNELS
        scale = (accumulator_scales + (span.first_token + token)).load(Float32, present)
        sums = Registers(Float32, COMBINE_CHANNELS, 0.0)

        for first in run_time_range(span.first_slot, span.end_slot, BATCH):
            edges = [(first + i) * work.span_length + token for i in range(BATCH)]
            wanted = [present & (first + i < span.end_slot) for i in range(BATCH)]
            ranges = [span.read(work.ranges, *pair) for pair in zip(edges, wanted, strict=True)]
            # A shard of a long sequence leaves most slots empty.
            with when(ptx.reduce(cutlass.max, ranges) >= 0):
                rows = [(span.scratch_offset + edge) * self.group + head for edge in edges]
                loaded = [
                    (partials.row(r, self.head_size) + channel).load_vector(Int32, 4, keys >= 0)
                    for r, keys in zip(rows, ranges, strict=True)
                ]
                for words in loaded:
                    pairs = zip(ptx.unpack(self.dtype, words), sums, strict=True)
                    sums.assign(value + so_far for value, so_far in pairs)

        words = fragments.transpose_in_quad(ptx.pack(self.dtype, [value * scale for value in sums]))
        target = span.first_row(token, self.group) + head
        (out.row(target, self.head_size) + channel).store(words, present)
