"""Continue prompts, reading only the selected blocks of the cache."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_msa.checks import check_size
from jax_msa.core.options import MAX_LENGTH
from jax_msa.models.batch import check_known
from jax_msa.models.decoder import Decoder
from jax_msa.models.decoding import Cache
from jax_msa.models.sharding import constrain

Prompt = Sequence[int] | np.ndarray

RUN = 32  # the most tokens that the device generates before the host looks at them

# Each capacity of the cache is a pair of programs to compile. These count the tokens of all rows.
SMALL_CACHES = (2**10, 2**12, 2**14)
CACHE_STEP = 2**15  # Larger caches grow by this, or by a quarter at most.
LARGEST_ROW_STEP = 2**16  # A quarter more than a million tokens might not fit a GPU.

PROMPT_CHUNKS = 16  # that fill a cache; the last one's padding is wasted work
LARGEST_CHUNK = 2**14  # tokens of all rows, which bounds the activations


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
    stop: Callable[[list[int]], bool] | None = None,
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
        stop: Called with a row's tokens after each new one. If it is true, the row ends there.
        mode: As in calling the model. `"dense"` reads the whole cache.
    """
    if not (0 <= temperature < math.inf and 0 < top_p <= 1 and (top_k is None or top_k >= 1)):
        raise ValueError(
            "sampling needs temperature >= 0, top_k >= 1 and 0 < top_p <= 1, but got "
            f"{temperature}, {top_k} and {top_p}"
        )
    top_k = None if top_k is None else check_size("top_k", top_k)
    max_new_tokens = check_size("max_new_tokens", max_new_tokens)
    vocabulary = model.config.vocabulary
    tokens, lengths = _padded(prompts, max_new_tokens, vocabulary)
    ends = np.array(list(_end_tokens(model) if end_tokens is None else end_tokens))
    if ends.size and ends.dtype.kind not in "iu":
        raise TypeError(f"end_tokens must be token ids, but got {ends.tolist()}")
    is_end = np.isin(np.arange(vocabulary), ends)
    graph, state = nnx.split(model)
    settings = _Settings(graph, Sampling(temperature, top_k, top_p), answering_mode(model, mode))

    generated: list[list[int]] = [[] for _ in prompts]
    is_open, left = np.ones(len(prompts), bool), max_new_tokens
    steps, key, cache = _prefill(settings, state, tokens, lengths, jax.random.key(seed))
    while True:
        steps = jax.device_get(steps)[:left]
        for step in steps:
            if (step[is_open] == _FAILED).any():
                raise FloatingPointError("the model's logits are not finite; check its weights")
            is_open &= ~is_end[step]
            for row in np.flatnonzero(is_open):
                generated[row].append(int(step[row]))
                is_open[row] = not (stop and stop(generated[row]))
        left -= len(steps)
        if not (left and is_open.any()):
            return generated
        steps, key, cache = _run(settings, state, cache, key, steps[-1], is_open, is_end, left)


def answering_mode(model: Decoder, mode: str | None) -> str:
    """`mode` or the model's default. Without the index loss, a warm-up is dense attention."""
    mode = model.default_mode() if mode is None else mode
    return "dense" if mode == "warmup" else mode


def cache_capacity(rows: int, tokens: int) -> int:
    """Room for `tokens` in each row, rounded up to one of a few sizes."""
    power, share = 1 << (tokens - 1).bit_length(), 1 << (rows - 1).bit_length()
    step = max(CACHE_STEP // share, min(power // 8, LARGEST_ROW_STEP), 1)
    sizes = *(size // share for size in SMALL_CACHES), -(-tokens // step) * step
    return next(size for size in sizes if size >= tokens)


def chunk_size(rows: int, capacity: int) -> int:
    """How many of each prompt's tokens go through the model at once."""
    return max(min(capacity // PROMPT_CHUNKS, LARGEST_CHUNK // rows), 1)


_FAILED = -1  # stands for a token where the logits were not finite


class _Settings(NamedTuple):
    """What the compiled programs depend on, beside their shapes."""

    graph: "nnx.GraphDef[Decoder]"
    sampling: Sampling
    mode: str

    def decode(
        self, state: Any, tokens: jax.Array, lengths: jax.Array, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        logits, cache = nnx.merge(self.graph, state).decode(tokens, lengths, cache, mode=self.mode)
        return constrain(logits, jax.P()), cache

    def draw(self, key: jax.Array, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each row's next token, and the next key."""
        key, this_step = jax.random.split(key)
        drawn = self.sampling.draw(this_step, logits).astype(jnp.int32)
        return jnp.where(jnp.isfinite(logits).all(axis=-1), drawn, _FAILED), key


@functools.partial(jax.jit, static_argnames="settings")
def _prefill(
    settings: _Settings, state: Any, tokens: jax.Array, lengths: jax.Array, key: jax.Array
) -> tuple[jax.Array, jax.Array, Cache]:
    """The first new tokens, `[1, B]`, the next key, and a cache as long as the padded `tokens`."""
    model, (rows, capacity) = nnx.merge(settings.graph, state), tokens.shape
    size = chunk_size(rows, capacity)
    chunks = jnp.pad(tokens, [(0, 0), (0, -capacity % size)]).reshape(rows, -1, size)

    def take_chunk(number: jax.Array, carry: tuple[jax.Array, Cache]) -> tuple[jax.Array, Cache]:
        (earlier, cache), left = carry, lengths - number * size
        logits, cache = settings.decode(state, chunks[:, number], left, cache)
        return jnp.where(left[:, None] > 0, logits, earlier), cache

    empty = (
        jnp.zeros((rows, model.config.vocabulary), jnp.float32),
        model.make_cache(rows, capacity),
    )
    logits, cache = jax.lax.fori_loop(0, -(-lengths.max() // size), take_chunk, empty)
    first, key = settings.draw(key, logits)
    return constrain(first[None], jax.P()), key, cache


@functools.partial(jax.jit, static_argnames="settings", donate_argnames="cache")
def _run(
    settings: _Settings,
    state: Any,
    cache: Cache,
    key: jax.Array,
    last: jax.Array,
    is_open: jax.Array,
    is_end: jax.Array,
    most: jax.Array,
) -> tuple[jax.Array, jax.Array, Cache]:
    """The tokens after `last`, `[RUN, B]`: `most` of them, or fewer if every row ends."""

    def goes_on(carry: Any) -> jax.Array:
        number, _, is_open, *_ = carry
        return (number < jnp.minimum(most, RUN)) & is_open.any()

    def step(carry: Any) -> Any:
        number, last, is_open, steps, key, cache = carry
        # A row that has ended takes no more tokens.
        logits, cache = settings.decode(state, last[:, None], is_open.astype(jnp.int32), cache)
        last, key = settings.draw(key, logits)
        is_open &= ~is_end[last] & (last != _FAILED)
        return number + 1, last, is_open, steps.at[number].set(last), key, cache

    start = 0, last, is_open, jnp.zeros((RUN, len(last)), jnp.int32), key, cache
    *_, steps, key, cache = jax.lax.while_loop(goes_on, step, start)
    return constrain(steps, jax.P()), key, cache


def _padded(prompts: Sequence[Prompt], room: int, vocabulary: int) -> tuple[np.ndarray, np.ndarray]:
    """The prompts padded on the right to the cache's capacity, and their lengths."""
    rows = [np.asarray(prompt) for prompt in prompts]
    if any(row.ndim != 1 or (row.size and row.dtype.kind not in "iu") for row in rows):
        raise TypeError("prompts must be a list with a list of token ids for each prompt")
    if not rows or not all(row.size for row in rows):
        raise ValueError("a prompt must hold at least one token")
    lengths = np.array([len(row) for row in rows], np.int32)
    longest = int(lengths.max()) + room
    check_size("the length of a prompt and its answer", longest, most=MAX_LENGTH)
    tokens = np.zeros((len(rows), cache_capacity(len(rows), longest)), np.int32)
    for padded, row in zip(tokens, rows, strict=True):
        check_known("a prompt holds", row, vocabulary)
        padded[: len(row)] = row
    return tokens, lengths


def _end_tokens(model: Decoder) -> list[int]:
    return [*model.config.end_tokens, *(model.tokenizer.end_tokens if model.tokenizer else ())]
