"""Each row's output from its slots' partial outputs, weighted by their LSE."""

import math
from dataclasses import dataclass

from cutlass import Float32, Int32, cute

from jax_msa.kernels.abi import COMBINE_CHANNELS, DECODE_COMBINE_THREADS
from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device import fragments, ptx
from jax_msa.kernels.device.flow import Registers, Variable, run_time_range
from jax_msa.kernels.device.memory import Global, SharedMemory

BATCH = 16
"""Slots that a thread reads at once."""


@dataclass(frozen=True)
class DecodeCombine(DeviceKernel):
    head_size: int

    @property
    def threads(self) -> int:
        return DECODE_COMBINE_THREADS

    def trace(
        self,
        shared: SharedMemory,
        *,
        partials: Global,
        partial_lse: Global,
        rows: Int32,
        slots: Int32,
        out: Global,
        lse: Global,
    ) -> None:
        index = cute.arch.block_idx()[0] * self.threads + ptx.thread()
        row, part = ptx.divide(index, self.head_size // COMBINE_CHANNELS)
        present, channel = row < rows, part * COMBINE_CHANNELS
        sums = Registers(Float32, COMBINE_CHANNELS, 0.0)
        maximum, total = Variable(ptx.LEAST_FINITE, Float32), Variable(0.0, Float32)

        for first in run_time_range(0, slots, BATCH):
            places = [
                (row * slots + first + i, present & (first + i < slots)) for i in range(BATCH)
            ]
            slot_lse = [
                (partial_lse + i).load(Float32, wanted, -ptx.INFINITY) for i, wanted in places
            ]
            # Unwritten slots are read too: waiting for the LSE first would double the latency.
            loaded = [
                (partials.row(i, self.head_size) + channel).load_vector(Int32, 4, wanted)
                for i, wanted in places
            ]
            higher = ptx.reduce(ptx.maximum, [maximum.value, *slot_lse])
            correction, maximum.value = ptx.exp2(maximum.value - higher), higher
            sums.assign(value * correction for value in sums)
            total.value *= correction
            for each_lse, words in zip(slot_lse, loaded, strict=True):
                weight, written = ptx.exp2(each_lse - higher), each_lse != -ptx.INFINITY
                values = ptx.unpack(self.dtype, [ptx.where(written, word, 0) for word in words])
                sums.assign(
                    ptx.fma(x, weight, so_far) for x, so_far in zip(values, sums, strict=True)
                )
                total.value += weight

        inverse = ptx.where(total.value != 0.0, ptx.reciprocal(total.value), 0.0)
        words = fragments.transpose_in_quad(ptx.pack(self.dtype, [x * inverse for x in sums]))
        (out.row(row, self.head_size) + channel).store(words, present)
        natural = (maximum.value + ptx.log2(total.value)) * math.log(2)
        (lse + row).store([natural], present & (part == 0))
