"""Imports point one way, and what is written twice for the reader's sake says the same twice."""

import ast
import dataclasses
import inspect
import types
import typing

import pytest

import jax_msa
from jax_msa.layers.options import IndexerOptions, LayerOptions
from jax_msa.layers.results import LayerCall
from tests.support import ROOT

CONTRACTS = "checks manual_axes parallel primitives quarantine"
# For each part of the package, what else of it that part may import. The longest name that matches
# a module decides.
MAY_IMPORT = {
    "__init__": f"attention recall core layers {CONTRACTS}",
    "__main__": "cli",
    "cli": f"__init__ cuda.support cuda.runtime {CONTRACTS}",
    "models": f"__init__ layers linen recall core {CONTRACTS}",
    "linen": f"layers recall core {CONTRACTS}",
    "layers": f"recall core {CONTRACTS}",
    "attention": f"core layers {CONTRACTS}",  # It re-exports the layer lazily.
    "recall": f"core {CONTRACTS}",
    "core": CONTRACTS,
    "core.dispatch": f"core xla cuda {CONTRACTS}",
    "xla": CONTRACTS,
    "cuda": f"kernels.abi kernels.key_major.tiles {CONTRACTS}",
    "cuda.runtime": f"cuda.support kernels.abi kernels.compiler {CONTRACTS}",
    "kernels": "",
    **dict.fromkeys(CONTRACTS.split(), CONTRACTS),
}
KERNEL_FAMILIES = "decode", "key_major", "query_major", "selection"
MAY_IMPORT |= {
    f"kernels.{name}": "kernels.abi kernels.base kernels.device" for name in KERNEL_FAMILIES
}
ONLY_IMPORTED_BY = {"flax": "layers linen models", "cutlass": "kernels", "unittest": ""}

PACKAGE = ROOT / "jax_msa"


def is_within(module, parts):
    return any(f"{module}.".startswith(f"{part}.") for part in parts.split())


def imports(source):
    """Each name that `source` imports, in full, from inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "write imports in full"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def forbidden_imports(module, source):
    part = max((part for part in MAY_IMPORT if is_within(module, part)), key=len)

    def is_allowed(name):
        library, _, inner = name.partition(".")
        if library != "jax_msa":
            return library not in ONLY_IMPORTED_BY or is_within(module, ONLY_IMPORTED_BY[library])
        is_public_name = not is_within(inner, " ".join(MAY_IMPORT))
        return is_within("__init__" if is_public_name else inner, f"{part} {MAY_IMPORT[part]}")

    return [name for name in imports(source) if not is_allowed(name)]


def test_imports_point_down():
    found = {}
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        found[module] = forbidden_imports(module, path.read_text())
    assert "core.dispatch" in found
    assert {module: names for module, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("core.call", "from jax_msa import cuda"),
        ("core.blocks", "from jax_msa import zigzag"),
        ("xla.tiles", "def f():\n    import jax_msa.core.options"),
        ("cuda.decode", "from jax_msa.kernels.compiler import compile_kernel"),
        ("kernels.decode.attend", "from jax_msa.kernels.key_major import stream"),
        ("recall", "from flax import nnx"),
    ],
)
def test_an_import_in_the_wrong_direction_is_found(module, source):
    assert forbidden_imports(module, source)


@pytest.mark.parametrize(
    ("layer", "options"),
    [(jax_msa.Indexer, IndexerOptions), (jax_msa.SparseAttention, LayerOptions)],
)
def test_the_nnx_constructors_take_linens_options_with_the_same_defaults(layer, options):
    parameters = inspect.signature(layer.__init__).parameters
    for field in dataclasses.fields(options):
        if (default := parameters[field.name].default) is not inspect.Parameter.empty:
            assert default == field.default, field.name


@pytest.mark.parametrize(
    ("function", "overloaded"),
    [
        (jax_msa.sparse_attention, jax_msa.sparse_attention),
        (jax_msa.warmup_attention, jax_msa.warmup_attention),
        (jax_msa.block_sparse_attention, jax_msa.block_sparse_attention),
        (
            jax_msa.SparseAttention.__call__,
            types.SimpleNamespace(
                __module__=LayerCall.__module__, __qualname__="LayerCall.__call__"
            ),
        ),
    ],
)
def test_overloads_name_every_argument(function, overloaded):
    *_, last = typing.get_overloads(overloaded)
    parameters = dict(inspect.signature(last).parameters)
    (keywords,) = typing.get_args(parameters.pop("keywords").annotation)
    assert {*parameters, *keywords.__annotations__} == {*inspect.signature(function).parameters}
