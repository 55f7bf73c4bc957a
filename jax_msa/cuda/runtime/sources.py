"""The kernels' sources and CuTeDSL's settings, which together name the cache's entries."""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "kernels"

_HARMLESS_SETTINGS = {
    *("ARCH", "ENABLE_TVM_FFI"),  # The compiler overrides these.
    *("CACHE_DIR", "DISABLE_FILE_CACHING", "DUMP_DIR", "KEEP", "LIBS", "NO_CACHE"),
    *("LOG_LEVEL", "LOG_TO_CONSOLE", "LOG_TO_FILE", "PRINT_IR"),
}
"""The `CUTE_DSL_` variables that are known to leave a cubin as it is."""

Compiler = Callable[..., tuple[bytes, int, int]]


@functools.cache
def digest() -> str:
    """A hash of the sources and settings, as this process first saw them."""
    return _read_digest()


def compiler() -> Compiler:
    """`compile_kernel`, if the sources that it was imported from are those that `digest` names."""
    named = digest()
    compile_kernel, imported = _import_compiler()
    if imported != named:
        raise RuntimeError(
            f"The kernel sources in {FOLDER}, or a CUTE_DSL_ variable, changed while this process "
            "ran, so a kernel compiled now would be cached as the old one. Restart the process."
        )
    return compile_kernel


@functools.cache
def _import_compiler() -> tuple[Compiler, str]:
    from jax_msa.kernels.compiler import compile_kernel

    return compile_kernel, _read_digest()


def _read_digest() -> str:
    sources = {str(path.relative_to(FOLDER)): path.read_bytes() for path in FOLDER.rglob("*.py")}
    settings = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("CUTE_DSL_") and name.removeprefix("CUTE_DSL_") not in _HARMLESS_SETTINGS
    }
    contents = sorted(sources.items()), sorted(settings.items())
    return hashlib.sha256(repr(contents).encode()).hexdigest()
