"""Sums each row's slots, in a fixed order: partial outputs by their LSE, or partial gradients."""

import math
from dataclasses import dataclass

from cutlass import Boolean, Float32, Int32, cute

from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device import fragments, ptx
from jax_msa.kernels.device.flow import Registers, Variable, run_time_range
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.key_major.span import DeviceWorkList, Span

CHANNELS = 8
"""A thread's share of a row: 16 bytes."""
BATCH = 8
"""Slots that a thread reads at once."""


@dataclass(frozen=True)
class Combine(DeviceKernel):
    head_size: int
    group: int
    block_threads: int

    @property
    def threads(self) -> int:
        return self.block_threads

    def trace(
        self,
        shared: SharedMemory,
        work: DeviceWorkList,
        *,
        partials: Global,
        out: Global,
        partial_lse: Global | None = None,
        lse: Global | None = None,
        accumulator_scales: Global | None = None,
    ) -> None:
        """Takes `partial_lse` and `lse` for outputs, or a factor a batch row for gradients."""
        span = Span(work)
        index = cute.arch.block_idx()[0] * self.threads + ptx.thread()
        row, part = ptx.divide(index, self.head_size // CHANNELS)
        token, head = ptx.divide(row, self.group)
        present = token < span.tokens
        sums = Registers(Float32, CHANNELS, 0.0)
        peak, total = Variable(ptx.LEAST_FINITE, Float32), Variable(0.0, Float32)

        def weigh(rows: list[Int32], used: list[Boolean]) -> list[Float32]:
            """Raises the running peak to cover these slots, and returns their weights under it."""
            assert partial_lse is not None
            logs = [
                (partial_lse + r).load(Float32, u, -ptx.INFINITY)
                for r, u in zip(rows, used, strict=True)
            ]
            higher = ptx.reduce(ptx.maximum, [peak.value, *logs])
            decay = ptx.exp2(peak.value - higher)
            weights = [ptx.exp2(log - higher) for log in logs]
            sums.assign(value * decay for value in sums)
            peak.value, total.value = higher, total.value * decay + ptx.reduce(ptx.add, weights)
            return weights

        for first in run_time_range(span.first_slot, span.end_slot, BATCH):
            edges = [(first + i) * work.span_length + token for i in range(BATCH)]
            wanted = [present & (first + i < span.end_slot) for i in range(BATCH)]
            used = [span.read(work.ranges, *pair) >= 0 for pair in zip(edges, wanted, strict=True)]
            rows = [(span.scratch_offset + edge) * self.group + head for edge in edges]
            loaded = [
                (partials.row(r, self.head_size) + part * CHANNELS).load_vector(Int32, 4, u)
                for r, u in zip(rows, used, strict=True)
            ]
            weights = weigh(rows, used) if partial_lse else [Float32(1.0)] * BATCH
            for weight, words in zip(weights, loaded, strict=True):
                pairs = zip(ptx.unpack(self.dtype, words), sums, strict=True)
                sums.assign(ptx.fma(value, weight, so_far) for value, so_far in pairs)

        target = span.first_row(token, self.group) + head
        if accumulator_scales is not None:
            accumulator_scale = (accumulator_scales + span.batch).load(Float32)
        else:
            assert lse is not None
            accumulator_scale = ptx.where(total.value != 0.0, ptx.reciprocal(total.value), 0.0)
            natural = (peak.value + ptx.log2(total.value)) * math.log(2)
            (lse + span.row_in_round(token, self.group) + head).store(
                [natural], present & (part == 0)
            )
        words = fragments.transpose_in_quad(
            ptx.pack(self.dtype, [value * accumulator_scale for value in sums])
        )
        (out.row(target, self.head_size) + part * CHANNELS).store(words, present)
