"""The on-disk cache of compiled kernels.

An entry is the file `<kernel>-<hash of its identity>-<compiler>.cubin`: the cubin, followed by a
checksum. Entries appear by atomic rename, so processes share a folder without locks.
"""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import threading
import uuid
import warnings
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

logger = logging.getLogger("jax_msa")

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_lock = threading.RLock()  # the compiler serves one thread at a time
_loaded: dict[Path, bytes] = {}


class CacheWarning(UserWarning):
    """A compiled kernel could not be stored."""


class MissingKernelError(RuntimeError):
    """A kernel is not in the cache, and there is no compiler to build it."""


def directory() -> Path:
    """`JAX_MSA_CACHE_DIR`, or `jax_msa` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jax_msa")
    # Unlike Path.expanduser, this does not raise for a user without a home.
    return Path(os.path.expanduser(os.environ.get("JAX_MSA_CACHE_DIR") or default))


@functools.cache
def compiler_version() -> str | None:
    """CuTeDSL's version and the CUDA that it will use, as "4.9.0+cu12", or None. No import."""

    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    if (release := version("nvidia-cutlass-dsl")) is None:
        return None
    toolkits = [major for major in (13, 12) if version(f"nvidia-cutlass-dsl-libs-cu{major}")]
    if len(toolkits) > 1 and _driver_major() == 12:  # CuTeDSL takes the newest that can run.
        toolkits = [12]
    return f"{release}+cu{toolkits[0]}" if toolkits else release


def _driver_major() -> int | None:
    """The newest major version of CUDA that the driver supports, if there is a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000


def cubin(name: str, identity: str, build: Callable[[], bytes]) -> bytes:
    """The kernel's cubin, from this process's memory, from disk, or else from `build()`.

    `identity` is text that changes whenever the cubin would, the compiler's version aside. With a
    compiler installed only its own entries are used; with none, those of any compiler are.
    """
    stem = directory() / f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    with _lock:
        if stem not in _loaded:
            _loaded[stem] = _find(stem, identity) or _compile(name, stem, identity, build)
        return _loaded[stem]


def _entry(stem: Path, compiler: str) -> Path:
    return stem.with_name(f"{stem.name}-{compiler}.cubin")


def _checksum(identity: str, image: bytes) -> bytes:
    return hashlib.sha256(identity.encode() + image).digest()


def _candidates(stem: Path) -> list[Path]:
    if (compiler := compiler_version()) is not None:
        return [_entry(stem, compiler)]
    try:
        return sorted(stem.parent.glob(_entry(stem, "*").name), reverse=True)
    except OSError:
        return []


def _find(stem: Path, identity: str) -> bytes | None:
    for path in _candidates(stem):
        try:
            content = path.read_bytes()
        except OSError:
            continue
        image, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
        if checksum == _checksum(identity, image):
            return image
        logger.warning("jax_msa: ignoring the corrupt cache entry %s", path)
    return None


def _compile(name: str, stem: Path, identity: str, build: Callable[[], bytes]) -> bytes:
    if (compiler := compiler_version()) is None:
        raise MissingKernelError(
            f"The kernel {name} is not in the cache {stem.parent}, and CuTeDSL is not installed to "
            "compile it. Run `pip install 'nvidia-cutlass-dsl==4.9.*'`; or run `python -m jax_msa "
            "compile` with your shapes on a machine that has it, and point JAX_MSA_CACHE_DIR at "
            "a copy of that machine's cache."
        )
    # A warning, so that the pause is explained to users who have not configured logging.
    logger.warning("jax_msa: compiling the kernel %s into %s", name, stem.parent)
    image = build()
    _store(_entry(stem, compiler), image + _checksum(identity, image))
    return image


def _store(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        warnings.warn(
            f"jax_msa cannot store kernels in {path.parent} ({error.strerror}), so each process "
            "will compile them again. Set JAX_MSA_CACHE_DIR to a folder that it can write.",
            CacheWarning,
            stacklevel=1,
        )
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
