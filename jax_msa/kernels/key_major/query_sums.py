"""The device's view of the sums to which the gradient kernels add dQ. `abi` declares the format."""

from typing import Any

from cutlass import Boolean, Float32, Int32

from jax_msa.kernels.abi import SUMMED_SLOTS, QuerySumsArguments
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.memory import Global, SmemTile, store_shared
from jax_msa.kernels.device.pipeline import add_contiguous
from jax_msa.kernels.key_major.span import DeviceWorkList, Span


class QuerySums:
    def __init__(
        self,
        work: DeviceWorkList,
        head_size: int,
        group: int,
        key_sums: Global,
        **fields: Any,
    ):
        """Takes the fields of `QuerySumsArguments`."""
        self.factors, first_row, self._planes = QuerySumsArguments(**fields)
        self._array = Global(key_sums.row(first_row, head_size).address, itemsize=2)
        self._work, self._head_size, self._group = work, head_size, group

    def _row(self, span: Span, plane_and_token: Int32, head: Int32 | int) -> Global:
        first = span.scratch_number * self._planes * self._work.span_length
        return self._array.row((first + plane_and_token) * self._group + head, self._head_size)

    def leave(self, tile: SmemTile, row: Int32, partial_row: Int32, values: list[Float32]) -> None:
        """Writes the thread's part of one row to `tile`, unswizzled, for `add` to take."""
        words = ptx.pack("f16", values)
        own = row * (2 * self._head_size) + 16 * (ptx.fresh_lane() & 3) + 64 * (partial_row & 1)
        for run in range(len(words) // 4):
            place = tile.address + (own ^ (64 * (run & 1))) + 64 * (run & ~1)
            store_shared(place, words[4 * run : 4 * run + 4])

    def add(self, span: Span, tile: SmemTile, row: Int32, partial_row: Int32) -> None:
        """Starts adding an edge's rows, from `row` on in `tile`, to their token's sums."""
        edge, length = ptx.divide(partial_row, self._group)[0], self._work.span_length
        # From `slot * length + token` to `plane * length + token`.
        place = (ptx.divide(edge, SUMMED_SLOTS)[0] & -length) + (edge & (length - 1))
        row_bytes = 2 * self._head_size
        source = tile.address + row * row_bytes
        add_contiguous(self._row(span, place, 0), source, self._group * row_bytes)

    def read(
        self, span: Span, plane: Int32, row: Int32, part: Int32, only_if: Boolean
    ) -> list[Float32]:
        """Eight channels of one of a row's sums: those that chunk `part` of a partial holds."""
        source = self._row(span, plane * self._work.span_length, row) + 8 * (part ^ (4 * (row & 1)))
        return ptx.unpack("f16", source.load_vector(Int32, 4, only_if))
