"""Seeded inputs for the commands' programs, and selections recorded by the user."""

import functools
import zipfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Arrays = dict[str, Any]  # arrays or their types, by name

_SEEDS = ("query", "key", "value", "index_query", "index_key", "out", "index_loss", "key_and_value")
_DOCUMENT_TOKENS = (100, 60_000)
# With these, tiles of 4, 8 and 16 tokens select about 23, 26 and 31 distinct blocks at 128K, as
# trained models do. Independent index queries select about 55, 101 and 174.
_DRIFT_TOKENS = 128
_DRIFT_NOISE_VARIANCE = 0.012


def normal_arrays(types: Arrays, drifting: bool = False) -> Arrays:
    """Standard normal arrays, which depend only on their names and types.

    With `drifting`, each index query is close to that of the token before it.
    """
    return {
        name: _normal(
            _SEEDS.index(name), kind.shape, kind.dtype, drifting and name == "index_query"
        )
        for name, kind in types.items()
    }


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _normal(seed: int, shape: tuple[int, ...], dtype: Any, drifting: bool = False) -> jax.Array:
    """`[B, T, ...]`, drawn a few tokens at a time so that no float32 copy of it is ever held."""

    def draw(seed: int, number: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(seed), number)
        return jax.random.normal(key, shape[2:], jnp.float32)

    def token(position: jax.Array) -> jax.Array:
        values = draw(seed, position)
        if drifting:
            # A quarter circle from one random anchor to the next keeps the variance at 1.
            anchor, past = jnp.divmod(position, _DRIFT_TOKENS)
            behind, ahead = (draw(seed + len(_SEEDS), anchor + step) for step in (0, 1))
            turn = past * (np.pi / 2 / _DRIFT_TOKENS)
            path = behind * jnp.cos(turn) + ahead * jnp.sin(turn)
            values = values * _DRIFT_NOISE_VARIANCE**0.5 + path * (1 - _DRIFT_NOISE_VARIANCE) ** 0.5
        return values.astype(dtype)

    return jax.lax.map(token, jnp.arange(shape[0] * shape[1]), batch_size=2048).reshape(shape)


def document_lengths(total: int) -> list[int]:
    """The shortest, the longest, and then lengths spread evenly in their logarithm."""
    generator = np.random.default_rng(0)
    lengths = [_DOCUMENT_TOKENS[0], min(_DOCUMENT_TOKENS[1], total // 2)]
    while sum(lengths) < total:
        lengths.append(int(np.exp(generator.uniform(*np.log(_DOCUMENT_TOKENS)))))
    ends = np.unique(np.minimum([0, *np.cumsum(lengths)], total))
    return np.diff(ends).tolist()


def segment_ids(lengths: list[int]) -> np.ndarray:
    """`[1, T]`, for documents of these lengths."""
    return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)[None]


def read_recording(path: str) -> np.ndarray:
    """The array `blocks` of an .npz file, as `[T, Hi, K]`."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            names, blocks = list(arrays), arrays.get("blocks")
    except (zipfile.BadZipFile, ValueError) as error:
        raise ValueError(f"{path} is not a readable .npz file: {error}") from None
    if blocks is None:
        raise ValueError(f"{path} holds the arrays {names}, and none named 'blocks'")
    if blocks.ndim == 4 and len(blocks) == 1:  # as `select_blocks` returns them
        blocks = blocks[0]
    if blocks.ndim != 3 or blocks.dtype.kind not in "iu":
        raise ValueError(
            f"'blocks' in {path} is {blocks.dtype}{list(blocks.shape)}, and must be integers of "
            "shape [tokens, index heads, selected blocks]"
        )
    return blocks
