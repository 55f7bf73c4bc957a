"""The static arguments of a call, and their checks."""

import dataclasses
import math
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_msa.parallel import ContextParallel

MAX_LENGTH = 2**24

Implementation = Literal["cuda", "xla"] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `jax_msa.sparse_attention`. `warmup` attends to all visible keys."""

    top_k_blocks: int = 16
    block_size: int = 128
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
            "top_k_blocks": _count("top_k_blocks", self.top_k_blocks, least=1),
            "block_size": _count("block_size", self.block_size, least=1),
            "local_blocks": _count("local_blocks", self.local_blocks, least=1),
            "init_blocks": _count("init_blocks", self.init_blocks, least=0),
            "scale": _scale("scale", self.scale),
            "index_scale": _scale("index_scale", self.index_scale),
            "selection_dtype": _selection_dtype(self.selection_dtype),
            "deterministic": check_flag("deterministic", self.deterministic),
        }
        if self.loss_samples is not None:
            plain["loss_samples"] = _count("loss_samples", self.loss_samples, least=1)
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


def check_flag(name: str, value: Any) -> bool:
    """`value` as a bool, if it is one."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r}; it must be a static True or False.")
    return bool(value)


def _count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be a static Python int.")
    if not least <= int(value) <= MAX_LENGTH:
        raise ValueError(f"{name} is {value}; it must be at least {least} and at most 2**24.")
    return int(value)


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
