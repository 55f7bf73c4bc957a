"""How a warpgroup's matrix of 64 rows is spread over its threads' registers.

Warp `w` holds rows `16 w` to `16 w + 15`. A thread has two rows, eight apart, and in each run of
eight columns two neighbouring ones: its value `i` lies in row `own_row(i // 2 % 2)` and column
`own_column(i)`. Accumulators are laid out so for both matrix instructions, and so is a left operand
in registers, with each pair of values packed in one word. A *quad* is the four lanes of one row.
"""

from collections.abc import Sequence
from typing import TypeVar

from cutlass import Int32

from jax_msa.kernels.abi import PANEL_BYTES
from jax_msa.kernels.device import ptx
from jax_msa.kernels.device.memory import Global, SmemTile

STEP_BYTES = 32
"""One matrix instruction consumes this much of the contracted axis."""

Value = TypeVar("Value")


def own_row(half: Int32 | int) -> Int32:
    return 16 * ptx.warp() + (ptx.lane() >> 2) + 8 * half


def own_column(index: int) -> Int32:
    return 2 * (ptx.lane() & 3) + (index // 4 * 8 + index % 2)


def half_of(index: int) -> int:
    """Which of the thread's two rows holds value `index`."""
    return index // 2 % 2


def row_values(values: Sequence[Value], half: int) -> list[Value]:
    return [value for index, value in enumerate(values) if half_of(index) == half]


class Loader:
    """Reads fragments from tiles. Make one for each use, so that its addresses are not hoisted."""

    def __init__(self) -> None:
        self._lane = ptx.fresh_lane()

    def ldmatrix(
        self, tile: SmemTile, row: Int32 | int, step: Int32 | int, *, by_rows: bool
    ) -> list[Int32]:
        """16 stored rows by 32 bytes as four 8 x 8 matrices, transposed if the tile is.

        They come in the order upper left, upper right, lower left, lower right of the storage if
        `by_rows`, and otherwise with the middle two swapped.
        """
        low, high = (self._lane >> 3) & 1, self._lane >> 4
        down, right = (high, low) if by_rows else (low, high)
        steps = PANEL_BYTES // STEP_BYTES
        panel = tile.panel(step // steps)
        address = panel.chunk(8 * down + (self._lane & 7), step % steps * 2 + right)
        trans = ".trans" if tile.transposed else ""
        text = f"ldmatrix.sync.aligned.m8n8.x4{trans}.shared.b16 {ptx.vector(0, 4)}, [$4];"
        return ptx.asm(text, [Int32] * 4, [address + row * PANEL_BYTES])

    def step(self, tile: SmemTile, step: int) -> list[Int32]:
        """The thread's four words of one step of a left operand."""
        if tile.transposed:
            return self.ldmatrix(tile, 16 * step, ptx.warp(), by_rows=True)
        return self.ldmatrix(tile, 16 * ptx.warp(), step, by_rows=False)


def load(tile: SmemTile) -> list[Int32]:
    """The thread's words of a matrix of 64 rows."""
    steps, loader = tile.rows // 16 if tile.transposed else tile.row_bytes // STEP_BYTES, Loader()
    return [word for step in range(steps) for word in loader.step(tile, step)]


def load_global(
    rows: Sequence[Global], row_bytes: int, present: Sequence[ptx.Boolean]
) -> list[Int32]:
    """A left operand from global memory, given the thread's two rows. An absent row is zero."""
    own = [row + 4 * (ptx.lane() & 3) // row.itemsize for row in rows]
    return [
        (row + offset // row.itemsize).load(Int32, only_if)
        for offset in range(0, row_bytes, STEP_BYTES // 2)
        for row, only_if in zip(own, present, strict=True)
    ]


def store(tile: SmemTile, words: Sequence[Int32]) -> None:
    """Writes a 64 x 64 matrix of 16-bit floats."""
    lane = ptx.fresh_lane()
    row = 16 * ptx.warp() + (lane & 15)
    for step in range(4):
        ptx.asm(
            f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {ptx.vector(1, 4)};",
            inputs=[tile.chunk(row, 2 * step + (lane >> 4)), *words[4 * step : 4 * step + 4]],
        )


def store_partial(row: Global, words: Sequence[Int32], only_if: ptx.Boolean) -> None:
    """Writes the thread's part of one row of a partial result, 16 bytes at a time.

    This needs no shuffles, but leaves the 4 x 4 words of each 64 bytes transposed. A reader either
    wants the same fragments, or calls `transpose_in_quad`.
    """
    row += 8 * (ptx.lane() & 3)
    for first in range(0, len(words), 4):
        (row + 8 * first).store(words[first : first + 4], only_if, streaming=True)


def transpose_in_quad(words: Sequence[Int32]) -> list[Int32]:
    """Transposes the four words of each of a quad's four lanes."""
    a, b = ptx.transpose_pair(words[0], words[1], 1)
    c, d = ptx.transpose_pair(words[2], words[3], 1)
    (a, c), (b, d) = ptx.transpose_pair(a, c, 2), ptx.transpose_pair(b, d, 2)
    return [a, b, c, d]


def store_row(row: Global, words: Sequence[Int32], only_if: ptx.Boolean) -> None:
    """Writes one row of 16-bit floats in its natural order."""
    quads = [transpose_in_quad(words[first : first + 4]) for first in range(0, len(words), 4)]
    store_partial(row, [word for quad in quads for word in quad], only_if)


def widen(
    left: Sequence[Value], right: Sequence[Value], fresh: bool = False
) -> tuple[list[Value], Int32]:
    """Swaps a thread's two columns in each of two runs of eight for four neighbouring columns.

    That allows stores twice as wide. Returns them, and the first one's column among the sixteen.
    With `fresh` it reads the lane anew, so that no register holds it from one call to the next.
    """
    pairs = [ptx.transpose_pair(a, b, 1, fresh) for a, b in zip(left, right, strict=True)]
    own, other = zip(*pairs, strict=True)
    lane = ptx.fresh_lane()
    return [*own, *other], 8 * (lane & 1) + 2 * (lane & 2)
