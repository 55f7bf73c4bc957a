"""Seeded problems as NumPy arrays, and one jitted step that runs any of them through the API."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_msa
from tests.support import reference
from tests.support.configurations import Configuration

OPERANDS = ("query", "key", "value", "index_query", "index_key")
STATIC = {"static": True}


def kernel_variant(*values):
    """Parameters that matter to the kernels alone; see conftest.py."""
    return pytest.param(*values, marks=pytest.mark.kernel_variant)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Case:
    """Operands, options and cotangents. A result whose cotangent is None is not differentiated."""

    configuration: Configuration = dataclasses.field(metadata=STATIC)
    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    index_query: np.ndarray
    index_key: np.ndarray
    d_out: np.ndarray | None = None
    d_loss: np.ndarray | None = None
    d_lse: np.ndarray | None = None
    segment_ids: np.ndarray | None = None
    query_offset: np.ndarray | None = None
    sinks: np.ndarray | None = None
    block_indices: np.ndarray | None = None
    scale: float | None = dataclasses.field(default=None, metadata=STATIC)
    index_scale: float | None = dataclasses.field(default=None, metadata=STATIC)

    replace = dataclasses.replace

    @property
    def operands(self):
        return tuple(getattr(self, name) for name in OPERANDS)

    @property
    def placement(self):
        return {"segment_ids": self.segment_ids, "query_offset": self.query_offset}


def normal(seed, shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def draw(configuration, batch, queries, keys=None, *, seed=0, **fields):
    """Normal operands, and normal cotangents for the output and the loss."""
    rng = np.random.default_rng(seed)
    shapes = configuration.shapes(batch, queries, keys or queries)
    *operands, d_out = (normal(rng, x, configuration.dtype) for x in (*shapes, shapes[0]))
    return Case(configuration, *operands, d_out, normal(rng, (batch, queries))).replace(**fields)


def draw_window(configuration, *, seed=0):
    """Two rows of 200 queries inside 1,000 keys, with documents and offsets as run-time values.

    The queries of the first row choose among six or seven blocks of 128, in a document that starts
    off the block size. Those of the second cross three documents. Tests that change only the
    values of this case share a compiled step.
    """
    segment_ids = documents([37, 963], [650, 1, 349])
    offset = np.array([800, 555], np.int32)
    return draw(
        configuration, 2, 200, 1000, seed=seed, segment_ids=segment_ids, query_offset=offset
    )


def documents(*rows):
    """Segment ids from each batch row's document lengths. Ids recur, as they may."""
    return np.stack([np.repeat(np.arange(len(row), dtype=np.int32) % 3, row) for row in rows])


def random_lengths(rng, total, block_size):
    """Document lengths that sum to `total`: tiny, near multiples of the block size, and long."""
    lengths, longest = [], rng.choice([block_size, total, 2 * total])
    while (left := total - sum(lengths)) > 0:
        near_edge = block_size * rng.integers(1, 7) + rng.integers(-1, 2)
        length = rng.choice([rng.integers(1, 4), near_edge, rng.integers(1, longest)])
        lengths.append(int(min(length, left)))
    return lengths


def random_indices(case, seed=0):
    """Ids in any order, some repeated, some -1, and some one block into the future."""
    own = np.maximum(reference.own_blocks(case), 0)[..., None, None]
    shape = (*case.index_query.shape[:3], case.configuration.top_k_blocks)
    return np.random.default_rng(seed).integers(-1, own + 2, shape).astype(np.int32)


def as_block_sparse(case, blocks):
    """The case for `block_sparse_attention`, whose second result is the LSE."""
    return case.replace(block_indices=blocks, d_loss=None, d_lse=normal(1, case.query.shape[:3]))


def select(case, implementation, **options):
    return jax_msa.select_blocks(
        case.index_query,
        case.index_key,
        **case.configuration.selection,
        **case.placement,
        implementation=implementation,
        **options,
    )


def forward(operation, case, implementation, **options):
    """The named results of the operation "sparse", "warmup" or "block_sparse"."""
    options |= case.placement
    options |= {"scale": case.scale, "sinks": case.sinks, "implementation": implementation}
    if operation == "block_sparse":
        out, lse = jax_msa.block_sparse_attention(
            *case.operands[:3],
            case.block_indices,
            block_size=case.configuration.block_size,
            return_residual=True,
            **options,
        )
        return {"out": out, "lse": lse}
    if operation == "sparse":
        options |= case.configuration.selection | {"block_indices": case.block_indices}
    function = {"sparse": jax_msa.sparse_attention, "warmup": jax_msa.warmup_attention}[operation]
    out, loss = function(*case.operands, index_scale=case.index_scale, **options)
    return {"out": out, "loss": loss}


def differentiate(function, case):
    """The results of `function(case)`, and the gradients `d_query` and so on."""
    inputs = {x: getattr(case, x) for x in (*OPERANDS, "sinks") if getattr(case, x) is not None}

    def split(inputs):
        results = function(case.replace(**inputs))
        return {x: results[x] for x in results if getattr(case, f"d_{x}") is not None}, results

    differentiated, pullback, results = jax.vjp(split, inputs, has_aux=True)
    (gradients,) = pullback({x: getattr(case, f"d_{x}") for x in differentiated})
    return results | {f"d_{name}": gradient for name, gradient in gradients.items()}


@functools.partial(jax.jit, static_argnames=("operation", "implementation", "deterministic"))
def step(operation, case, implementation, deterministic=False):
    """Results and gradients, and `blocks` where the operation selects for itself."""
    function = functools.partial(
        forward, operation, implementation=implementation, deterministic=deterministic
    )
    # A GPU would otherwise multiply float32 operands in TensorFloat-32.
    with jax.default_matmul_precision("highest" if case.query.dtype == jnp.float32 else None):
        results = differentiate(function, case)
        if operation == "sparse" and case.block_indices is None:
            results["blocks"] = select(case, implementation)
    return results


def run(operation, case, implementation, **options):
    """`step`, fetched to NumPy, with each result's dtype checked."""
    results = jax.device_get(step(operation, case, implementation, **options))
    dtypes = {"out": case.query.dtype, "loss": np.float32, "lse": np.float32, "blocks": np.int32}
    for name, x in results.items():
        expected = dtypes[name] if name in dtypes else getattr(case, name[2:]).dtype
        assert x.dtype == expected, f"{name} is {x.dtype}, expected {np.dtype(expected)}"
    return results


@functools.partial(jax.jit, static_argnames=("implementation", "selection_dtype"))
def run_selection(case, implementation, selection_dtype=None):
    with jax.default_matmul_precision("highest" if case.query.dtype == jnp.float32 else None):
        return select(case, implementation, selection_dtype=selection_dtype)
