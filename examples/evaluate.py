"""Measure perplexity and passkey retrieval by length and depth, sparse beside dense."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

import command_line
import data
import metrics
import passkey
import plots
from command_line import InputError, at_least
from jax_msa import models

MODES = ("dense", "sparse")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="the --output folder of convert.py, or a converted model's hub name")
    add(
        "--lengths",
        type=command_line.length,
        nargs="+",
        help="default: 4 times the keys read, and 8 times if the model's context allows",
    )
    add("--depths", type=at_least(1), default=5, help="places for the key (default: %(default)s)")
    add("--keys", type=at_least(1), default=10, help="at each of them (default: %(default)s)")
    add("--held-out", type=at_least(1), default=8, help="sequences to measure perplexity on")
    add("--seed", type=command_line.seed, default=0, help="for the keys")
    add("--output", type=Path, default=Path("runs/evaluation"), help="default: %(default)s")
    command_line.add_data_options(parser)
    command_line.add_layer_options(parser)
    return parser.parse_args(argv)


def default_lengths(model: models.Decoder, budget: int) -> list[int]:
    fits = 8 * budget <= command_line.context_of(model)
    return [4 * budget, 8 * budget] if fits else [4 * budget]


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    folder = models.locate(arguments.model)
    if not models.is_converted(folder):
        raise InputError(f"{arguments.model!r} has no index branch; run convert.py on it first")
    command_line.make_folder(arguments.output)
    model = models.from_pretrained(folder, **command_line.layer_options(arguments))
    tokenizer, attention = command_line.tokenizer_of(model), model.blocks.attention
    budget = attention.top_k_blocks * attention.block_size
    lengths = sorted(set(arguments.lengths or default_lengths(model, budget)))
    command_line.warn_past_context(model, lengths[-1])
    depths = [(n + 0.5) / arguments.depths for n in range(arguments.depths)]
    _, held_out = data.load(arguments, model)
    print(f"A sparse token reads {attention.top_k_blocks} blocks of {attention.block_size} keys.")

    rows = []
    for length in lengths:
        rng = np.random.default_rng([arguments.seed, length])
        keys = rng.integers(10_000, 100_000, (len(depths), arguments.keys))
        found = {mode: np.zeros(keys.shape, bool) for mode in MODES}
        for at, key in tqdm(list(np.ndenumerate(keys)), desc=f"{length:,} tokens", unit="key"):
            trial = passkey.make_trial(tokenizer, int(key), length, depths[at[0]])
            for mode in MODES:
                found[mode][at] = passkey.is_found(model, trial, mode)
        batches = held_out.first_batches(arguments.held_out, 1, length)
        for mode in MODES:
            perplexity = float(np.exp(metrics.loss(model, batches, mode)["loss"]))
            by_depth = found[mode].sum(axis=1).tolist()
            shared = int((found[mode] & found["dense"]).sum())
            row = {"length": length, "mode": mode, "perplexity": perplexity, "found": by_depth}
            rows.append(row | {"also_found_by_dense": shared})
            print(
                f"{length:>9,} tokens, {mode:<6}  perplexity {perplexity:.3f}, passkeys "
                f"{sum(by_depth)} of {keys.size}, by depth {by_depth}"
                + (f"; {shared} of dense's" if mode == "sparse" else ""),
                flush=True,
            )
        report = {"depths": depths, "keys": arguments.keys, "keys_read": budget, "results": rows}
        (arguments.output / "evaluation.json").write_text(json.dumps(report))
        plots.save_passkeys(arguments.output / "passkeys.png", rows, depths, arguments.keys)
    print(f"Saved evaluation.json and passkeys.png in {arguments.output}")


if __name__ == "__main__":
    command_line.run(main)
