"""Reads a kernel's signature and resources from its cubin, which needs no GPU."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_SIZED_RECORD = 0x04  # EIFMT_SVAL; a record of any other format has its value in its header
_FRAME_SIZE = 0x11  # EIATTR_FRAME_SIZE
_PARAMETER = 0x17  # EIATTR_KPARAM_INFO
_REGISTER_COUNT = 0x2F  # EIATTR_REGCOUNT
_CUDA_VERSION = 0x37  # EIATTR_CUDA_API_VERSION


class Signature(NamedTuple):
    """What a launch must know of a kernel."""

    parameter_bytes: tuple[int, ...]
    cuda_version: int  # of the compiler, as the driver counts: 12090 for 12.9


class Resources(NamedTuple):
    """What each thread of a kernel takes."""

    registers: int
    spilled_bytes: int


def signature(cubin: bytes) -> Signature:
    """The signature of the cubin's only kernel."""
    kernels = [content for name, content in _sections(cubin) if name.startswith(b".nv.info.")]
    if len(kernels) != 1:
        raise ValueError(f"the cubin holds {len(kernels)} kernels, and must hold one")
    sizes, cuda_version = {}, 0
    for attribute, value in _records(kernels[0]):
        if attribute == _PARAMETER:
            ordinal, flags = struct.unpack("<4xH2xI", value)
            sizes[ordinal] = flags >> 18
        elif attribute == _CUDA_VERSION:
            major, minor = divmod(int.from_bytes(value, "little"), 10)
            cuda_version = 1000 * major + 10 * minor
    return Signature(tuple(size for _, size in sorted(sizes.items())), cuda_version)


def resources(cubin: bytes) -> Resources:
    """The resources of the cubin's only kernel."""
    records = dict(_records(dict(_sections(cubin))[b".nv.info"]))
    return Resources(
        *(struct.unpack("<4xI", records[each])[0] for each in (_REGISTER_COUNT, _FRAME_SIZE))
    )


def _sections(cubin: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The name and content of each section of a 64-bit ELF file."""
    if not cubin.startswith(b"\x7fELF\x02"):
        raise ValueError("the cubin is not a 64-bit ELF file")
    table, stride, count, names_index = struct.unpack_from("<40xQ10xHHH", cubin)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + i * stride) for i in range(count)]
    names = headers[names_index][1]
    for name, start, size in headers:
        yield cubin[names + name : cubin.index(0, names + name)], cubin[start : start + size]


def _records(section: bytes) -> Iterator[tuple[int, bytes]]:
    """The attribute and value of each sized record of a `.nv.info` section."""
    cursor = 0
    while cursor < len(section):
        form, attribute, size = struct.unpack_from("<BBH", section, cursor)
        cursor += 4
        if form == _SIZED_RECORD:
            yield attribute, section[cursor : cursor + size]
            cursor += size
