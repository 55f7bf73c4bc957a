"""Continue prompts, reading only the selected blocks of the cache."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_msa.models.decoder import Decoder
from jax_msa.models.sharding import reshard

Prompt = Sequence[int] | np.ndarray


class Sampling(NamedTuple):
    """How the next token is drawn; see `generate`."""

    temperature: float
    top_k: int | None
    top_p: float

    def draw(self, key: jax.Array, logits: jax.Array) -> jax.Array:
        """A token for each row of `logits`, `[B, vocabulary]`."""
        if self.temperature < float(np.finfo(np.float32).tiny):  # Float32 would divide by 0.
            return logits.argmax(axis=-1)
        logits = (logits - logits.max(axis=-1, keepdims=True)) / self.temperature
        if self.top_k is None and self.top_p == 1:
            return jax.random.categorical(key, logits)
        logits, tokens = jax.lax.top_k(logits, min(self.top_k or logits.shape[1], logits.shape[1]))
        probabilities = jax.nn.softmax(logits)
        likelier = jnp.cumsum(probabilities, axis=-1) - probabilities
        ranks = jax.random.categorical(key, jnp.where(likelier < self.top_p, logits, -jnp.inf))
        return jnp.take_along_axis(tokens, ranks[:, None], axis=-1)[:, 0]


def generate(
    model: Decoder,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    end_tokens: Iterable[int] | None = None,
    mode: str | None = None,
) -> list[list[int]]:
    """The tokens that follow each prompt, up to its first end token, which is left out.

    Args:
        prompts: Tokens, as from `model.tokenizer.encode` or `encode_chat`, of any lengths.
        temperature: Divides the logits. At 0 the likeliest token is taken.
        top_k: Draw only from this many of the likeliest tokens.
        top_p: Draw only from the fewest likeliest tokens that have this probability together.
        seed: Fixes the draws.
        end_tokens: By default those of the model's tokenizer and config.
        mode: `"dense"` reads the whole cache, and needs no trained index branch.
    """
    if not (0 <= temperature < math.inf and 0 < top_p <= 1 and (top_k is None or top_k >= 1)):
        raise ValueError(
            "sampling needs temperature >= 0, top_k >= 1 and 0 < top_p <= 1, but got "
            f"{temperature}, {top_k} and {top_p}"
        )
    if max_new_tokens < 1:
        raise ValueError(f"max_new_tokens must be at least 1, but got {max_new_tokens}")
    tokens, lengths = _padded(prompts, model.config.vocabulary)
    ends = set(_end_tokens(model) if end_tokens is None else end_tokens)
    sampling = Sampling(temperature, top_k, top_p)
    cache = model.make_cache(len(prompts), tokens.shape[1] + max_new_tokens)
    (graph, state), key = nnx.split(model), jax.random.key(seed)

    generated: list[list[int]] = [[] for _ in prompts]
    for _ in range(max_new_tokens):
        *results, key, cache = _step(graph, state, cache, tokens, lengths, key, sampling, mode)
        following, is_finite = jax.device_get(results)
        if not is_finite[lengths > 0].all():
            raise FloatingPointError("the model's logits are not finite; check its weights")
        # A row that has ended takes no more tokens.
        lengths = ((lengths > 0) & ~np.isin(following, list(ends))).astype(np.int32)
        for row in np.flatnonzero(lengths):
            generated[row].append(int(following[row]))
        if not lengths.any():
            break
        tokens = following[:, None].astype(np.int32)
    return generated


@functools.partial(jax.jit, static_argnames=("graph", "sampling", "mode"), donate_argnames="cache")
def _step(
    graph: "nnx.GraphDef[Decoder]",
    state: Any,
    cache: Any,
    tokens: jax.Array,
    lengths: jax.Array,
    key: jax.Array,
    sampling: Sampling,
    mode: str | None,
) -> tuple[jax.Array, jax.Array, jax.Array, Any]:
    logits, cache = nnx.merge(graph, state).decode(tokens, lengths, cache, mode=mode)
    logits, (key, this_step) = reshard(logits, jax.P()), jax.random.split(key)
    return sampling.draw(this_step, logits), jnp.isfinite(logits).all(axis=-1), key, cache


def _padded(prompts: Sequence[Prompt], vocabulary: int) -> tuple[np.ndarray, np.ndarray]:
    """The prompts padded on the right, `[B, T]`, and their lengths."""
    rows = [np.asarray(prompt) for prompt in prompts]
    if any(row.ndim != 1 or (row.size and row.dtype.kind not in "iu") for row in rows):
        raise TypeError("prompts must be a list with a list of token ids for each prompt")
    if not rows or not all(row.size for row in rows):
        raise ValueError("a prompt must hold at least one token")
    lengths = np.array([len(row) for row in rows], np.int32)
    tokens = np.zeros((len(rows), lengths.max()), np.int32)
    for padded, row in zip(tokens, rows, strict=True):
        if (unknown := row[(row < 0) | (row >= vocabulary)]).size:
            raise ValueError(f"a prompt holds token {unknown[0]}, and the model has {vocabulary}")
        padded[: len(row)] = row
    return tokens, lengths


def _end_tokens(model: Decoder) -> list[int]:
    return [*model.config.end_tokens, *(model.tokenizer.end_tokens if model.tokenizer else ())]
