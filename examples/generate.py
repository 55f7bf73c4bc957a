"""Continue prompts with a model that convert.py saved, reading only the selected blocks."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import command_line
import pretrained
from data import InputError
from jax_msa.core.options import MAX_LENGTH
from model import Decoder

State = nnx.State[Any, Any]


@functools.partial(jax.jit, donate_argnames="cache")
def advance(
    graph: nnx.GraphDef[Decoder],
    parameters: State,
    cache: State,
    tokens: jax.Array,
    lengths: jax.Array,
) -> tuple[jax.Array, State]:
    """Feed each row its first `lengths` tokens, and return the likeliest next one."""
    model = nnx.merge(graph, parameters, cache, copy=True)
    logits, _ = model(tokens, decode=True, lengths=lengths)
    last = logits[jnp.arange(len(tokens)), lengths - 1]
    return last.argmax(axis=-1).astype(tokens.dtype), nnx.state(model, nnx.Cache)


def generate(model: Decoder, prompts: Sequence[Sequence[int]], count: int) -> np.ndarray:
    """The `count` tokens that greedy decoding adds to each prompt, `[B, count]`."""
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    tokens = np.zeros((len(prompts), lengths.max()), np.int32)
    for row, prompt in zip(tokens, prompts, strict=True):
        row[: len(prompt)] = prompt

    model = nnx.clone(model)
    model.init_cache(len(prompts), int(lengths.max()) + count)
    graph = nnx.graphdef(model)
    parameters, cache = nnx.state(model, nnx.Param), nnx.state(model, nnx.Cache)
    generated = []
    for _ in range(count):
        following, cache = advance(graph, parameters, cache, tokens, lengths)
        generated.append(following)
        tokens, lengths = following[:, None], np.ones_like(lengths)
    return np.stack(generated, axis=1)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the --output folder of convert.py")
    parser.add_argument("prompts", nargs="+", metavar="prompt")
    parser.add_argument("--tokens", type=command_line.at_least(1), default=64, help="to generate")
    arguments = parser.parse_args(argv)
    model = pretrained.restore(arguments.model)
    tokenizer = pretrained.load_tokenizer(arguments.model)
    prompts = [pretrained.encode(tokenizer, text, model).tolist() for text in arguments.prompts]
    if not all(prompts):
        raise InputError("a prompt must hold at least one token")
    if max(map(len, prompts)) + arguments.tokens > MAX_LENGTH:
        raise InputError(f"a prompt and --tokens may come to {MAX_LENGTH:,} tokens at most")
    for prompt, row in zip(prompts, generate(model, prompts, arguments.tokens), strict=True):
        print(tokenizer.decode([*prompt, *row.tolist()]), end="\n\n")


if __name__ == "__main__":
    command_line.run(main)
