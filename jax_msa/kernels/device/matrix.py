"""Matrix products by a warpgroup, on either of two instructions.

`start` begins `left @ right` and `finish` waits for it. `left` has 64 rows and is a tile or packed
registers; `right` is a tile. Only 16-bit tiles may be contracted along their stored rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from cutlass import Float32, Int32

from jax_msa.kernels.abi import PANEL_BYTES
from jax_msa.kernels.device import fragments
from jax_msa.kernels.device.flow import Registers
from jax_msa.kernels.device.fragments import STEP_BYTES
from jax_msa.kernels.device.memory import SmemTile
from jax_msa.kernels.device.ptx import asm, scheduling_fence, vector

Left = SmemTile | Sequence[Int32]


class Matrix(Protocol):
    def start(self, left: Left, right: SmemTile, into: Registers | None = None) -> Registers:
        """Begins a product, or adds one to `into`. The result is unreadable until `finish`."""

    def start_each(self, lefts: Sequence[Left], right: SmemTile) -> list[Registers]:
        """Begins a product for each left operand. `mma.sync` reads `right` once for them all."""

    def finish(self, *results: Registers, pending: int = 0) -> None:
        """Waits for all products but the last `pending`, so that `results` can be read."""


def _extents(right: SmemTile) -> tuple[int, int]:
    """A product's columns, and its steps along the contracted axis."""
    if right.transposed:
        return right.rows, right.row_bytes // STEP_BYTES
    return right.row_bytes // 2, right.rows // 16


def _depth(dtype: str) -> int:
    return STEP_BYTES if dtype in ("e4m3", "s8") else STEP_BYTES // 2


@dataclass(frozen=True)
class Wgmma:
    """Hopper's asynchronous instruction, which reads tiles straight from shared memory."""

    dtype: str

    def start(self, left: Left, right: SmemTile, into: Registers | None = None) -> Registers:
        columns, steps = _extents(right)
        size = columns // 2
        sum_type, name = (Int32, "s32") if self.dtype == "s8" else (Float32, "f32")
        lines = ["{.reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
        for step in range(steps):
            lines.append(self._describe("b", size, right, step, along_rows=not right.transposed))
            layouts = [not right.transposed]
            if isinstance(left, SmemTile):
                lines.append(self._describe("a", size + 1, left, step, along_rows=left.transposed))
                layouts.insert(0, left.transposed)
            flags = {"s8": [], "e4m3": [1, 1]}.get(self.dtype, [1, 1, *layouts])
            flags.insert(0, into is not None or step > 0)
            lines.append(
                f"wgmma.mma_async.sync.aligned.m64n{columns}k{_depth(self.dtype)}"
                f".{name}.{self.dtype}.{self.dtype} {vector(0, size)},"
                f" {'a' if isinstance(left, SmemTile) else vector(size + 1 + 4 * step, 4)}, b,"
                f" {', '.join(str(int(flag)) for flag in flags)};"
            )
        text = "\n".join([*lines, "wgmma.commit_group.sync.aligned;}"])
        inputs = [
            right.address >> 4,
            *([left.address >> 4] if isinstance(left, SmemTile) else left),
        ]
        if into is None:
            into = Registers(sum_type, size)
            into.assign(asm(text, [sum_type] * size, inputs))
        else:
            into.assign(asm(text, inputs=inputs, updated=list(into)))
        return into

    def start_each(self, lefts: Sequence[Left], right: SmemTile) -> list[Registers]:
        return [self.start(left, right) for left in lefts]

    def finish(self, *results: Registers, pending: int = 0) -> None:
        asm(f"wgmma.wait_group.sync.aligned {pending};")
        for result in results:  # Keeps the compiler from moving reads above the wait.
            result.assign(asm("", updated=list(result)))

    @staticmethod
    def _describe(name: str, operand: int, tile: SmemTile, step: int, *, along_rows: bool) -> str:
        """PTX that builds the descriptor of one step of a tile, in units of 16 bytes."""
        if along_rows:
            offset, leading_stride = step * 16 * PANEL_BYTES, tile.panel_stride
        else:
            panel, within = divmod(step * STEP_BYTES, PANEL_BYTES)
            offset, leading_stride = panel * tile.panel_stride + within, 16
        low = offset // 16 + (leading_stride // 16 << 16)
        high = 8 * PANEL_BYTES // 16 + (1 << 30)  # The stride of eight rows; the swizzle.
        return f"add.u32 low, ${operand}, {low}; mov.b64 {name}, {{low, {high}}};"


@dataclass(frozen=True)
class MmaSync:
    """The warp-wide instruction that Blackwell shares with Hopper, fed by `ldmatrix`."""

    dtype: str
    fenced: bool
    """Stops ptxas from interleaving a product with the code around it, which takes registers."""

    def start(self, left: Left, right: SmemTile, into: Registers | None = None) -> Registers:
        return self._multiply([left], right, None if into is None else [into])[0]

    def start_each(self, lefts: Sequence[Left], right: SmemTile) -> list[Registers]:
        return self._multiply(lefts, right, None)

    def finish(self, *results: Registers, pending: int = 0) -> None:
        """The instruction is synchronous."""

    def _multiply(
        self, lefts: Sequence[Left], right: SmemTile, into: list[Registers] | None
    ) -> list[Registers]:
        columns, steps = _extents(right)
        if self.fenced:
            scheduling_fence([])
        if into is None:
            into = [Registers(Float32, columns // 2, 0.0) for _ in lefts]
        all_sums, loader = [list(result) for result in into], fragments.Loader()
        text = (
            f"mma.sync.aligned.m16n8k{_depth(self.dtype)}.row.col.f32.{self.dtype}.{self.dtype}.f32"
            f" {vector(0, 4)}, {vector(4, 4)}, {vector(8, 2)}, {vector(0, 4)};"
        )
        for step in range(steps):
            left_words = [
                loader.step(left, step) if isinstance(left, SmemTile) else left[4 * step :][:4]
                for left in lefts
            ]
            for column in range(0, columns, 16):
                if right.transposed:
                    b = loader.ldmatrix(right.T, column, step, by_rows=True)
                else:
                    b = loader.ldmatrix(right.T, 16 * step, column // 16, by_rows=False)
                for half in range(min(2, (columns - column) // 8)):
                    own = slice(column // 2 + 4 * half, column // 2 + 4 * half + 4)
                    for a, sums in zip(left_words, all_sums, strict=True):
                        sums[own] = asm(text, inputs=[*a, *b[2 * half :][:2]], updated=sums[own])
        if self.fenced:
            scheduling_fence([])
        for result, sums in zip(into, all_sums, strict=True):
            result.assign(sums)
        return into
