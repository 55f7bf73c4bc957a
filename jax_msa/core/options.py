"""The static arguments of a call, and their checks."""

import dataclasses
import math
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_msa.checks import check_flag, check_size
from jax_msa.parallel import ContextParallel

MAX_LENGTH = 2**24
TOP_K_BLOCKS, BLOCK_SIZE = 16, 128
"""The defaults everywhere, which are MiniMax-M3's."""

Implementation = Literal["cuda", "xla"] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `jax_msa.sparse_attention`. `warmup` attends to all visible keys."""

    top_k_blocks: int = TOP_K_BLOCKS
    block_size: int = BLOCK_SIZE
    local_blocks: int = 1
    init_blocks: int = 0
    scale: float | None = None
    index_scale: float | None = None
    selection_dtype: DTypeLike | None = None
    context_parallel: ContextParallel | None = None
    deterministic: bool = False
    implementation: Implementation = None
    loss_samples: int | None = None
    warmup: bool = False

    def __post_init__(self) -> None:
        plain = {
            "top_k_blocks": check_size("top_k_blocks", self.top_k_blocks, 1, MAX_LENGTH),
            "block_size": check_size("block_size", self.block_size, 1, MAX_LENGTH),
            "local_blocks": check_size("local_blocks", self.local_blocks, 1, MAX_LENGTH),
            "init_blocks": check_size("init_blocks", self.init_blocks, 0, MAX_LENGTH),
            "scale": _scale("scale", self.scale),
            "index_scale": _scale("index_scale", self.index_scale),
            "selection_dtype": _selection_dtype(self.selection_dtype),
            "deterministic": check_flag("deterministic", self.deterministic),
        }
        if self.loss_samples is not None:
            plain["loss_samples"] = check_size("loss_samples", self.loss_samples, 1, MAX_LENGTH)
        for name, value in plain.items():
            object.__setattr__(self, name, value)
        if self.scored_blocks < 0:
            raise ValueError(
                f"top_k_blocks is {self.top_k_blocks}, but local_blocks={self.local_blocks} and "
                f"init_blocks={self.init_blocks} count toward it; it must be at least their sum."
            )
        if self.implementation not in (None, "cuda", "xla"):
            raise ValueError(
                f"implementation is {self.implementation!r}; use 'cuda', 'xla' or None."
            )
        if not isinstance(self.context_parallel, ContextParallel | None):
            raise TypeError(
                f"context_parallel is {self.context_parallel!r}; "
                "pass jax_msa.ContextParallel(axis_name) or None."
            )

    @property
    def scored_blocks(self) -> int:
        """How many blocks are chosen by their scores."""
        return self.top_k_blocks - self.local_blocks - self.init_blocks


def _scale(name: str, value: Any) -> float | None:
    if value is None:
        return None
    is_scalar_array = isinstance(value, jax.Array | np.ndarray | np.generic) and value.ndim == 0
    if isinstance(value, jax.core.Tracer | bool) or not (
        isinstance(value, numbers.Real) or is_scalar_array
    ):
        raise TypeError(
            f"{name} is {value!r}; it must be a static number or None. "
            "Multiply the queries by a scale that is traced or learnt."
        )
    if not math.isfinite(value):
        raise ValueError(f"{name} is {value}; it must be finite.")
    return float(value)


def _selection_dtype(value: Any) -> jnp.dtype | None:
    if value is None:
        return None
    if value not in (jnp.float8_e4m3fn, "float8_e4m3fn"):
        raise ValueError(f"selection_dtype is {value!r}; use jnp.float8_e4m3fn or None.")
    return jnp.dtype(jnp.float8_e4m3fn)
