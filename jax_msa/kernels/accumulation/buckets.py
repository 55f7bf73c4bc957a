"""The device's view of `abi.Buckets`, and the rule by which totals take in a new softmax."""

from collections.abc import Iterator
from typing import TypeAlias

from cutlass import Boolean, Float32, Int32, cute

from jax_msa.kernels.abi import ACCUMULATE_THREADS, Buckets
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.flow import run_time_range
from jax_msa.kernels.device.memory import Global

DeviceBuckets: TypeAlias = Buckets[Global]


class BucketList:
    """One list's buckets in this visit. The list has `size` items of `item_words` each."""

    def __init__(self, buckets: DeviceBuckets, number: Int32, size: Int32, item_words: int = 1):
        bounds = buckets.bounds.row(number, 2)
        first, end = (ptx.broadcast((bounds + i).load(Int32)) for i in range(2))
        self.count = end - first
        self.items = buckets.items.row(number, size * item_words)
        self._starts = buckets.starts.row(number, size + 1) + first

    def item_range(self, bucket: Int32, only_if: Boolean | bool = True) -> tuple[Int32, Int32]:
        """Where a bucket's items begin and end; 0 and 0 where `only_if` is false."""
        begin, end = ((self._starts + (bucket + i)).load(Int32, only_if) for i in range(2))
        return begin, end


def grid_stride_range(count: Int32) -> Iterator[tuple[Int32, Boolean]]:
    """The thread's indices, and whether each is below `count`. Whole warps loop together."""
    first, stride = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    for base in run_time_range(first * ACCUMULATE_THREADS, count, stride * ACCUMULATE_THREADS):
        yield base + ptx.thread(), base + ptx.thread() < count


def softmax_weights(old_lse: Float32, new_lse: Float32) -> tuple[Float32, Float32, Float32]:
    """The weights of two outputs over different keys, and their joint LSE, all in base 2."""
    shift = ptx.maximum(ptx.maximum(old_lse, new_lse), ptx.LEAST_FINITE)
    old, new = ptx.exp2(old_lse - shift), ptx.exp2(new_lse - shift)
    total = old + new
    inverse = ptx.where(total != 0.0, ptx.reciprocal(total), 0.0)
    return old * inverse, new * inverse, shift + ptx.log2(total)
