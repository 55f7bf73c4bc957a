"""Adds a visit's sums for the index loss to their tokens' totals. A thread serves a bucket."""

from dataclasses import dataclass

from cutlass import Float32, Int32

from jax_msa.kernels.abi import ACCUMULATE_THREADS, Buckets
from jax_msa.kernels.accumulation.buckets import BucketList, grid_stride_range, softmax_weights
from jax_msa.kernels.base import DeviceKernel
from jax_msa.kernels.device.flow import Registers, run_time_range, when
from jax_msa.kernels.device.memory import Global, SharedMemory
from jax_msa.kernels.key_major.span import DeviceWorkList, Span


@dataclass(frozen=True)
class AccumulateTerms(DeviceKernel):
    width: int
    """The floats of an edge, and of a token's total."""
    sums: int
    """How many of them add up. The next is an LSE in base 2, and any after that are padding."""

    @property
    def threads(self) -> int:
        return ACCUMULATE_THREADS

    def trace(
        self,
        shared: SharedMemory,
        work: DeviceWorkList,
        *,
        terms: Global,
        totals: Global,
        **buckets: Global,
    ) -> None:
        span = Span(work)
        edges = BucketList(Buckets(**buckets), span.number, work.capacity)
        for bucket, present in grid_stride_range(edges.count):
            with when(present):
                begin, end = edges.item_range(bucket)
                token = (edges.items + begin).load(Int32) & (work.span_length - 1)
                total = totals.row(span.first_row(token, 1), self.width)
                values = Registers(Float32, self.width)
                values.assign(total.load_vector(Float32, self.width, coherent=True))
                for place in run_time_range(begin, end):
                    row = span.scratch_offset + (edges.items + place).load(Int32)
                    new = terms.row(row, self.width).load_vector(Float32, self.width)
                    for index in range(self.sums):
                        values[index] += new[index]
                    _, _, values[self.sums] = softmax_weights(values[self.sums], new[self.sums])
                total.store(list(values))
