"""The kernels' accumulators, under `vmap` and on meshes as the primitives are."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jax_msa.accumulation import Accumulator
from jax_msa.core.context_parallel.shards import Shards
from jax_msa.core.wrapper import Call, Results, Wrapper
from jax_msa.cuda import accumulation
from jax_msa.manual_axes import varying_like
from jax_msa.primitives import Candidates, Primitives

_BY_PRIMITIVE: dict[str, Callable[..., Accumulator]] = {
    "attend": accumulation.Attention,
    "index_lse": accumulation.IndexLse,
    "loss_terms": accumulation.LossTerms,
    "gradients": accumulation.Gradients,
}


@dataclasses.dataclass(frozen=True)
class Accumulators:
    """Each function runs through `wrapper`, whose primitives must be the kernels."""

    wrapper: Wrapper

    def of(self, primitive: str, static: dict[str, Any]) -> Accumulator:
        return _Wrapped(self.wrapper, primitive, _BY_PRIMITIVE[primitive](**static))

    def merge_candidates(self, *lists: Candidates) -> Candidates:
        merged: Candidates = _call(self.wrapper, "top_blocks", accumulation.merge_candidates, lists)
        return merged


@dataclasses.dataclass(frozen=True)
class ByPlatform(Wrapper):
    """Chooses the implementation for a whole ring, since the two carry different things round."""

    on_cuda: Primitives
    elsewhere: Primitives
    shards: Shards

    def call(self, name: str, call: Call[Results], arrays: tuple[Any, ...]) -> Results:
        def run(primitives: Primitives) -> Callable[[], Results]:
            return lambda: varying_like(call(primitives, *arrays), arrays)

        results: Results = self.shards.with_axes_bound(
            lambda: lax.platform_dependent(cuda=run(self.on_cuda), default=run(self.elsewhere))
        )
        return results


@dataclasses.dataclass(frozen=True)
class _Wrapped:
    wrapper: Wrapper
    primitive: str
    accumulator: Accumulator

    def start(self, *arrays: Any) -> Any:
        return _call(self.wrapper, self.primitive, self.accumulator.start, arrays)

    def visit(self, *arrays: Any) -> Any:
        return _call(self.wrapper, self.primitive, self.accumulator.visit, arrays)

    def finish(self, *arrays: Any) -> Any:
        return _call(self.wrapper, self.primitive, self.accumulator.finish, arrays)


def _call(wrapper: Wrapper, name: str, function: Callable[..., Any], arrays: Any) -> Any:
    def run(_: Any, *arrays: Any) -> Any:
        with jax.named_scope(f"jax_msa.{name}"):
            return varying_like(function(*arrays), arrays)

    return wrapper.call(name, run, arrays)
