"""Sums a visit's teacher over the KV heads of each index head, for that visit's edges alone."""

from dataclasses import dataclass

from cutlass import Float32, Int32, cute

from jax_msa.kernels.abi import ACCUMULATE_THREADS
from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.flow import Registers, run_time_range
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.key_major.span import DeviceWorkList, Span

THREAD_KEYS = 8
"""The probabilities that a thread reads at once: 16 bytes."""


@dataclass(frozen=True)
class SumTeachers(DeviceKernel):
    block_size: int

    @property
    def threads(self) -> int:
        return ACCUMULATE_THREADS

    def trace(
        self,
        shared: SharedMemory,
        work: DeviceWorkList,
        *,
        teachers: Global,
        parts: Int32,
        teacher: Global,
    ) -> None:
        """From `[spans, parts, capacity, block_size]` to `[spans, capacity, block_size]`."""
        span, edge_threads = Span(work), self.block_size // THREAD_KEYS
        begin, end = span.cta_range()
        first_part = cute.arch.block_idx()[1] * parts
        for index in run_time_range(ptx.thread(), (end - begin) * edge_threads, self.threads):
            edge, piece = ptx.divide(index, edge_threads)
            place, key = begin + edge, piece * THREAD_KEYS
            sums = Registers(Float32, THREAD_KEYS, 0.0)
            for part in run_time_range(first_part, first_part + parts):
                source = teachers.row(part * work.capacity + place, self.block_size) + key
                pairs = zip(ptx.unpack(self.dtype, source.load_vector(Int32, 4)), sums, strict=True)
                sums.assign(value + so_far for value, so_far in pairs)
            target = teacher.row(span.scratch_offset + place, self.block_size) + key
            target.store(ptx.pack(self.dtype, list(sums)))
