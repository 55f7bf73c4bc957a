"""Builds the launcher. The rest of the package is described in pyproject.toml."""

import sys
from importlib import metadata
from pathlib import Path

from setuptools import Extension, setup


def launcher() -> Extension:
    """A plain shared library that uses nothing of Python, and opens the driver only when called."""
    headers = [
        metadata.distribution("jaxlib").locate_file("jaxlib/include"),
        metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include"),
    ]
    sources = Path("csrc_bindings")
    return Extension(
        "jax_msa.cuda.launcher",
        sources=sorted(map(str, sources.glob("*.cc"))),
        depends=sorted(map(str, sources.glob("*.h"))),
        extra_compile_args=[
            *("-std=c++17", "-O2", "-g0", "-Wall", "-Wextra", "-Wno-psabi", "-fvisibility=hidden"),
            *(f"-isystem{folder}" for folder in headers),
        ],
        libraries=["dl"],
        py_limited_api=True,
    )


setup(
    ext_modules=[launcher()] if sys.platform == "linux" else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
