"""A base for `Primitives` that treat all the primitives alike."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import jax

from jax_msa.primitives import Candidates, Gradients, LossTerms, Primitives

Bound = Callable[[Primitives], Callable[..., Any]]
"""From an implementation to one of its primitives, as a function of the arrays alone."""


class Wrapper(abc.ABC):
    """Sends each primitive through `call`."""

    @abc.abstractmethod
    def call(self, name: str, primitive: Bound, arrays: tuple[Any, ...]) -> Any: ...

    def top_blocks(self, *arrays: Any, **static: Any) -> Candidates:
        return self._send("top_blocks", arrays, static)

    def attend(self, *arrays: Any, **static: Any) -> tuple[jax.Array, jax.Array]:
        return self._send("attend", arrays, static)

    def index_lse(self, *arrays: Any, **static: Any) -> jax.Array:
        return self._send("index_lse", arrays, static)

    def loss_terms(self, *arrays: Any, **static: Any) -> LossTerms:
        return self._send("loss_terms", arrays, static)

    def gradients(self, *arrays: Any, **static: Any) -> Gradients:
        return self._send("gradients", arrays, static)

    def _send(self, name: str, arrays: tuple[Any, ...], static: dict[str, Any]) -> Any:
        return self.call(name, lambda on: functools.partial(getattr(on, name), **static), arrays)
