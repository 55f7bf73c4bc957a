"""The kernels' sources, which name the cache's entries and are imported only to compile."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "kernels"

Compiler = Callable[..., tuple[bytes, int, int]]


@functools.cache
def digest() -> str:
    """A hash of the sources, as this process first saw them."""
    return _read_digest()


def compiler() -> Compiler:
    """`compile_kernel`, if the sources that it was imported from are those that `digest` names."""
    named = digest()
    compile_kernel, imported = _import_compiler()
    if imported != named:
        raise RuntimeError(
            f"The kernel sources in {FOLDER} changed while this process ran, so a kernel compiled "
            "now would be cached as the old one. Restart the process."
        )
    return compile_kernel


@functools.cache
def _import_compiler() -> tuple[Compiler, str]:
    from jax_msa.kernels.compiler import compile_kernel

    return compile_kernel, _read_digest()


def _read_digest() -> str:
    paths = sorted(FOLDER.glob("*.py"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()
