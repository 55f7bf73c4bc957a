"""Measure perplexity, and the hidden facts that dense, sparse and oracle attention each find."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

import command_line
import data
import metrics
import plots
from command_line import InputError, at_least
from jax_msa import models
from jax_msa.models.retrieval import MODES
from jax_msa.models.retrieval_tasks import TASKS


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
    keys = 8 if jax.default_backend() == "gpu" else 1
    add("--depths", type=at_least(1), default=5, help="places for a fact (default: %(default)s)")
    add("--keys", type=at_least(1), default=keys, help=f"for each depth and task (default: {keys})")
    add("--no-oracle", action="store_true", help="leave out the slowest mode")
    add("--held-out", type=at_least(1), default=8, help="sequences to measure perplexity on")
    add("--seed", type=command_line.seed, default=0, help="for the facts")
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
    attention, modes = model.blocks.attention, MODES[:2] if arguments.no_oracle else MODES
    budget = attention.top_k_blocks * attention.block_size
    lengths = sorted(set(arguments.lengths or default_lengths(model, budget)))
    command_line.warn_past_context(model, lengths[-1])
    depths = [(n + 0.5) / arguments.depths for n in range(arguments.depths)]
    _, held_out = data.load(arguments, model)
    print(f"A sparse token reads {attention.top_k_blocks} blocks of {attention.block_size} keys.")

    rows = []
    for length in lengths:
        batches = held_out.first_batches(arguments.held_out, 1, length)
        if not any(batch.mask.any() for batch in batches):
            raise InputError(f"no held-out conversation has an answer within {length} tokens")
        sizes = {"depths": arguments.depths, "trials": arguments.keys, "seed": arguments.seed}
        text = metrics.text_of(batches)
        try:
            found = models.measure_retrieval(model, text, length, modes=modes, **sizes)
        except ValueError as error:
            raise InputError(str(error)) from error
        for mode, hits in found.items():
            by_depth, by_task = hits.sum(axis=(0, 2)).tolist(), hits.sum(axis=(1, 2)).tolist()
            row = {"length": length, "mode": mode, "found": by_depth}
            row["by_task"] = dict(zip(TASKS, by_task, strict=True))
            row["also_found_by_dense"] = int((hits & found["dense"]).sum())
            line = f"{length:>9,} tokens, {mode:<6}  found {hits.sum()}, by depth {by_depth}"
            if mode != "oracle":
                row["perplexity"] = float(np.exp(metrics.loss(model, batches, mode)["loss"]))
                line += f", perplexity {row['perplexity']:.3f}"
            rows.append(row)
            print(f"{line}\n{'':26}{row['by_task']}")
        print(metrics.kept(found), flush=True)
        keys = arguments.keys * len(TASKS)
        report = {"depths": depths, "keys": keys, "keys_read": budget, "results": rows}
        (arguments.output / "evaluation.json").write_text(json.dumps(report))
        plots.save_passkeys(arguments.output / "passkeys.png", rows, depths, keys)
    print(f"Saved evaluation.json and passkeys.png in {arguments.output}")


if __name__ == "__main__":
    command_line.run(main)
