"""Global and shared memory. Addresses are bytes: 64 bits in the one, 32 in the other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Numeric, cute

from jax_msa.kernels.abi import PANEL_BYTES
from jax_msa.kernels.device.flow import when
from jax_msa.kernels.device.ptx import asm, vector

_RESERVED_BYTES = 1024
"""The driver keeps this much at the start of a thread block's shared memory."""


def _words(count: int) -> str:
    return f"v{count}.b32" if count > 1 else "b32"


@dataclass(frozen=True)
class Global:
    """A pointer into an array in global memory. Adding to it moves by elements."""

    address: Int64
    itemsize: int

    def __add__(self, elements: Int32 | Int64 | int) -> "Global":
        return replace(self, address=self.address + Int64(elements) * self.itemsize)

    def row(self, index: Int32 | Int64, width: Int32 | int) -> "Global":
        """Moves by `index * width` elements, a product that may pass 32 bits."""
        return self + Int64(index) * Int64(width)

    def load(
        self, dtype: type[Numeric], only_if: Boolean | bool = True, otherwise: float = 0
    ) -> Numeric:
        return self.load_vector(dtype, 1, only_if, otherwise)[0]

    def load_vector(
        self,
        dtype: type[Numeric],
        count: int,
        only_if: Boolean | bool = True,
        otherwise: float = 0,
        *,
        coherent: bool = False,
    ) -> list[Numeric]:
        """Reads 32-bit words. Words that this kernel also writes need a `coherent` load."""
        instruction = f"ld.global{'' if coherent else '.nc'}.{_words(count)}"
        return asm(
            f"@${count + 1} {instruction} {vector(0, count)}, [${count}];",
            inputs=[self.address, Boolean(only_if)],
            updated=[dtype(otherwise)] * count,
        )

    def store(
        self, words: Sequence[Numeric], only_if: Boolean | bool = True, *, streaming: bool = False
    ) -> None:
        """Writes 32-bit words. With `streaming`, they are the first to leave the L2 cache."""
        instruction = f"st.global{'.cs' if streaming else ''}.{_words(len(words))}"
        self._write(instruction, words, only_if)

    def accumulate(
        self, values: Sequence[Numeric], only_if: Boolean | bool = True, policy: Int64 | None = None
    ) -> None:
        """Atomically adds a vector of float32, or one 64-bit integer."""
        kind = "u64" if isinstance(values[0], Int64) else f"v{len(values)}.f32"
        self._write(f"red.global.add.{kind}", values, only_if, policy)

    def _write(
        self,
        instruction: str,
        values: Sequence[Numeric],
        only_if: Boolean | bool,
        policy: Int64 | None = None,
    ) -> None:
        source = vector(2, len(values)) if len(values) > 1 else "$2"
        inputs = [self.address, Boolean(only_if), *values]
        if policy is not None:
            instruction, source = f"{instruction}.L2::cache_hint", f"{source}, ${len(inputs)}"
            inputs.append(policy)
        asm(f"@$1 {instruction} [$0], {source};", inputs=inputs)


def load_scale(scales: Global | Float32, index: Int32, only_if: Boolean | bool = True) -> Float32:
    """An entry of an array of float32, for which a scalar may stand if all are equal."""
    return (scales + index).load(Float32, only_if) if isinstance(scales, Global) else scales


def load_shared(address: Int32, dtype: type[Numeric], count: int = 1) -> list[Numeric]:
    text = f"ld.shared.{_words(count)} {vector(0, count)}, [${count}];"
    return asm(text, [dtype] * count, [address])


def store_shared(address: Int32, words: Sequence[Numeric]) -> None:
    text = f"st.shared.{_words(len(words))} [$0], {vector(1, len(words))};"
    asm(text, inputs=[address, *words])


def async_proxy_fence() -> None:
    """Orders this thread's accesses to shared memory before later ones by `wgmma` or TMA."""
    cute.arch.fence_proxy("async.shared", space="cta")


@dataclass(frozen=True)
class SmemTile:
    """A matrix in shared memory, as TMA writes it and the tensor cores read it.

    It is cut into panels 128 bytes wide. In a panel, the 16-byte chunk `c` of row `r` lies at
    `128 * r + 16 * (c ^ r % 8)`. The sizes describe the storage, transposed or not.
    """

    address: Int32
    rows: int
    row_bytes: int
    panel_stride: int
    transposed: bool = False

    @property
    def T(self) -> "SmemTile":
        return replace(self, transposed=not self.transposed)

    @property
    def panels(self) -> int:
        return self.row_bytes // PANEL_BYTES

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes

    def copy(self, index: Int32 | int) -> "SmemTile":
        """Another of the tiles that were allocated together."""
        return replace(self, address=self.address + index * self.size)

    def band(self, index: Int32 | int, rows: int) -> "SmemTile":
        """The rows from `index * rows` on. The tensor cores need `rows` to be a multiple of 8."""
        return replace(self, address=self.address + index * (rows * PANEL_BYTES), rows=rows)

    def columns(self, index: Int32 | int, row_bytes: int) -> "SmemTile":
        """The bytes of each row from `index * row_bytes` on, which must be whole panels."""
        address = self.address + index * (row_bytes // PANEL_BYTES * self.panel_stride)
        return replace(self, address=address, row_bytes=row_bytes)

    def panel(self, index: Int32 | int) -> "SmemTile":
        return self.columns(index, PANEL_BYTES)

    def chunk(self, row: Int32, column: Int32 | int) -> Int32:
        """The address of one of the eight 16-byte chunks of a row of the first panel."""
        return self.address + row * PANEL_BYTES + (((row & 7) ^ column) << 4)


class SharedMemory:
    """Hands out the thread block's shared memory, and counts it for the launch."""

    def __init__(self) -> None:
        self.size = 0
        # A constant base folds into every address, where a computed one costs registers. The
        # kernel traps if the base is not where it is assumed to be.
        with when(
            Int32(cute.arch.get_dyn_smem(cutlass.Int8, alignment=1024).toint()) != _RESERVED_BYTES
        ):
            asm("trap;")

    def allocate(self, size: int, alignment: int = 16) -> Int32:
        offset = -(-self.size // alignment) * alignment
        self.size = offset + size
        return Int32(_RESERVED_BYTES + offset)

    def tile(self, rows: int, row_bytes: int, copies: int = 1) -> SmemTile:
        address = self.allocate(rows * row_bytes * copies, alignment=1024)
        return SmemTile(address, rows, row_bytes, rows * PANEL_BYTES)
