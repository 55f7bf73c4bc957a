"""A base for `Primitives` that treat all the primitives alike."""

import abc
from collections.abc import Callable
from typing import Any, Concatenate, TypeVar

import jax

from jax_msa.primitives import Candidates, Gradients, LossTerms, Primitives

Results = TypeVar("Results")

# Calls one primitive of the given implementation on arrays. Its static arguments are already bound.
Call = Callable[Concatenate[Primitives, ...], Results]


class Wrapper(abc.ABC):
    """Sends each primitive through `call`."""

    @abc.abstractmethod
    def call(self, name: str, call: Call[Results], arrays: tuple[Any, ...]) -> Results: ...

    def top_blocks(self, *arrays: Any, **static: Any) -> Candidates:
        return self.call("top_blocks", lambda on, *a: on.top_blocks(*a, **static), arrays)

    def attend(self, *arrays: Any, **static: Any) -> tuple[jax.Array, jax.Array]:
        return self.call("attend", lambda on, *a: on.attend(*a, **static), arrays)

    def index_lse(self, *arrays: Any, **static: Any) -> jax.Array:
        return self.call("index_lse", lambda on, *a: on.index_lse(*a, **static), arrays)

    def loss_terms(self, *arrays: Any, **static: Any) -> LossTerms:
        return self.call("loss_terms", lambda on, *a: on.loss_terms(*a, **static), arrays)

    def gradients(self, *arrays: Any, **static: Any) -> Gradients:
        return self.call("gradients", lambda on, *a: on.gradients(*a, **static), arrays)
