"""Convert a dense Llama or Qwen model to MiniMax Sparse Attention.

The index branches warm up while the model is frozen. The model then turns sparse, is optionally
fine-tuned, and is saved for generate.py and evaluate.py. After a stop, the same command resumes.
"""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import command_line
import hosts
import loop
import metrics
import plots
from command_line import InputError, at_least, positive
from jax_msa import models

# The GPU's sizes are among those that the kernels serve.
CPU = {"length": 512, "block_size": 8, "top_k_blocks": 16, "dtype": "float32"}
GPU = {"length": 8192, "block_size": 128, "top_k_blocks": 16, "dtype": "bfloat16"}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = command_line.training_parser(__doc__, argv)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--warmup-steps", type=at_least(1), default=100, help="steps for the index branches alone")
    add("--warmup-rate", type=positive, default=1e-2, help="their learning rate")
    add("--fine-tune-steps", type=at_least(0), default=0, help="sparse steps for the whole model")
    add("--fine-tune-rate", type=positive, default=2e-5, help="its learning rate")
    add("--held-out", type=at_least(1), default=16, help="sequences to measure perplexity on")
    add("--output", type=Path, default=Path("runs/converted"), help="the folder to save in")
    parser.set_defaults(**(GPU if jax.default_backend() == "gpu" else CPU))
    return parser.parse_args(argv)


def with_forced_blocks(model: models.Decoder, *, first: int) -> models.Decoder:
    """A model that ignores its index branches: it reads the `first` blocks and the latest ones."""
    model = nnx.clone(model)
    attention = model.blocks.attention
    attention.init_blocks, attention.local_blocks = first, attention.top_k_blocks - first
    return model


def with_repeats(batch: models.Batch, rng: np.random.Generator) -> models.Batch:
    """Copy short spans to later places in their documents. Half are made of random tokens first.

    The model predicts a copy by looking up its source. That sets its retrieval heads to work even
    in text that never repeats itself, and the index branch learns only what the attention shows it.
    """
    rows = np.concatenate([batch.tokens, batch.targets[:, -1:]], axis=1)
    for tokens, ids in zip(rows, batch.segment_ids, strict=True):
        distinct = np.unique(tokens)
        for _ in range(len(tokens) // 80):
            size = rng.integers(8, 24)
            to = rng.integers(len(ids) - size)
            start = int(np.argmax(ids == ids[to]))
            if to - size > start + 1 and ids[to + size] == ids[to]:
                source = rng.integers(start + 1, to - size)
                if rng.random() < 0.5:
                    tokens[source : source + size] = rng.choice(distinct, size)
                tokens[to : to + size] = tokens[source : source + size]
    return batch._replace(tokens=rows[:, :-1], targets=rows[:, 1:])


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    output, length, block_size = arguments.output, arguments.length, arguments.block_size
    holds_model = (output / "config.json").exists() or (output / "parameters").exists()
    if holds_model and not (output / loop.FOLDER / "warm-up").exists():
        raise InputError(f"{str(output)!r} already holds a model; choose another --output")
    if arguments.lora_rank and not arguments.fine_tune_steps:
        raise InputError("--lora-rank needs --fine-tune-steps; the warm-up trains only the index")

    with command_line.devices(arguments) as parallel, loop.claim(output):
        options = command_line.layer_options(arguments)
        model = models.from_pretrained(arguments.model, seed=arguments.seed, **options)
        tokenizer = command_line.tokenizer_of(model)
        command_line.warn_past_context(model, length)
        run = loop.Run(arguments, model, parallel, rows=1)
        held_out, blocks = run.held_out, -(-length // block_size)
        print(f"Each token reads at most {arguments.top_k_blocks} of {blocks} blocks.")
        results, curves = {}, {}

        def report(name: str, measured: metrics.Metrics) -> None:
            if not math.isfinite(perplexity := float(np.exp(measured.pop("loss")))):
                raise InputError(f"the perplexity is {perplexity} for {name!r}; check the weights")
            results[name] = {"perplexity": perplexity, **measured}
            print(f"{name:<24}{metrics.describe(results[name])}", flush=True)

        report("dense", metrics.loss(model, held_out, "dense"))
        for first, name in enumerate(["recent blocks", "first and recent blocks"]):
            report(name, metrics.loss_and_recall(with_forced_blocks(model, first=first), held_out))
        report("untrained index", metrics.loss_and_recall(model, held_out))

        def warmup_batch(step: int) -> models.Batch:
            return with_repeats(run.batches(step), np.random.default_rng([arguments.seed, step, 1]))

        def later_batch(step: int) -> models.Batch:
            return run.batches(arguments.warmup_steps + step)

        modes, rate = ["warmup"] * arguments.warmup_steps, arguments.warmup_rate
        fitted = run.fit("warm-up", model, modes, rate, warmup_batch, index_only=True)
        curves["warmup"] = fitted["training"]
        report("trained index", metrics.loss_and_recall(model, held_out))

        if modes := ["sparse"] * arguments.fine_tune_steps:
            if arguments.lora_rank:
                models.add_lora(model, arguments.lora_rank, seed=arguments.seed)
            fitted = run.fit("fine-tuning", model, modes, arguments.fine_tune_rate, later_batch)
            curves["fine_tuning"] = fitted["training"]
            report("fine-tuned", metrics.loss_and_recall(model, held_out))

        models.save_pretrained(models.merge_lora(model), output)
        selected, segment_ids = metrics.selection(model, held_out[0]), held_out[0].segment_ids[0]
        if jax.process_index() == 0:
            summary = {"held_out": results, "training": curves}
            (output / "report.json").write_text(json.dumps(summary))
            plots.save_selection(output / "selection.png", selected, segment_ids, block_size)
        hosts.on_first(run.finish)
        print(f"Saved the model, report.json and selection.png in {output}")

        prompt = held_out[0].tokens[0][segment_ids > 0]
        (continuation,) = models.generate(model, [prompt], 32)
        print(f"After {len(prompt)} held-out tokens that end {tokenizer.decode(prompt[-24:])!r},")
        print(f"the model goes on {tokenizer.decode(continuation)!r}")


if __name__ == "__main__":
    command_line.run(main)
