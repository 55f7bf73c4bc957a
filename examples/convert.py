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
import data
import loop
import metrics
import plots
from command_line import InputError, at_least, positive
from jax_msa import models

# The GPU's sizes are among those that the kernels serve.
CPU = {"length": 512, "block_size": 8, "top_k_blocks": 16, "dtype": "float32"}
GPU = {"length": 8192, "block_size": 128, "top_k_blocks": 16, "dtype": "bfloat16"}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--length", type=command_line.length, help="tokens in a sequence")
    add("--batch", type=at_least(1), default=1, help="sequences in a step")
    add("--warmup-steps", type=at_least(1), default=100, help="steps for the index branches alone")
    add("--warmup-rate", type=positive, default=1e-2, help="their learning rate")
    add("--fine-tune-steps", type=at_least(0), default=0, help="sparse steps for the whole model")
    add("--fine-tune-rate", type=positive, default=2e-5, help="its learning rate")
    add("--held-out", type=at_least(1), default=16, help="sequences to measure perplexity on")
    add("--output", type=Path, default=Path("runs/converted"), help="the folder to save in")
    command_line.add_data_options(parser)
    command_line.add_layer_options(parser)
    command_line.add_training_options(parser)
    parser.set_defaults(**(GPU if jax.default_backend() == "gpu" else CPU))
    return parser.parse_args(argv)


def with_forced_blocks(model: models.Decoder, *, first: int) -> models.Decoder:
    """A model that ignores its index branches: it reads the `first` blocks and the latest ones."""
    model = nnx.clone(model)
    attention = model.blocks.attention
    attention.init_blocks, attention.local_blocks = first, attention.top_k_blocks - first
    return model


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    output, length, block_size = arguments.output, arguments.length, arguments.block_size
    holds_model = (output / "config.json").exists() or (output / "parameters").exists()
    if holds_model and not (output / loop.FOLDER / "warm-up").exists():
        raise InputError(f"{str(output)!r} already holds a model; choose another --output")
    loop.make_folder(output)

    with command_line.devices(arguments) as parallel:
        options = command_line.layer_options(arguments)
        model = models.from_pretrained(arguments.model, seed=arguments.seed, **options)
        tokenizer = command_line.tokenizer_of(model)
        command_line.warn_past_context(model, length)
        corpus, held_out_corpus = data.load(arguments, model)
        held_out = held_out_corpus.first_batches(arguments.held_out, 1, length)
        run = loop.Run(arguments, model, corpus, parallel)
        blocks = -(-length // block_size)
        print(f"Each token reads at most {arguments.top_k_blocks} of {blocks} blocks.")
        results, curves = {}, {}

        def report(name: str, model: models.Decoder) -> None:
            def measure() -> metrics.Metrics:
                if name == "dense":
                    return metrics.loss(model, held_out, "dense")
                return metrics.loss_and_recall(model, held_out)

            measured = run.once(name, measure)
            if not math.isfinite(perplexity := float(np.exp(measured.pop("loss")))):
                run.finish()
                raise InputError(
                    f"the perplexity is {perplexity} for {name!r}; check the weights and the rates"
                )
            results[name] = {"perplexity": perplexity, **measured}
            print(f"{name:<24}{metrics.describe(results[name])}", flush=True)

        report("dense", model)
        report("recent blocks", with_forced_blocks(model, first=0))
        report("first and recent blocks", with_forced_blocks(model, first=1))
        report("untrained index", model)

        modes, rate = ["warmup"] * arguments.warmup_steps, arguments.warmup_rate
        curves["warmup"] = run.fit("warm-up", model, modes, rate, index_only=True)["training"]
        report("trained index", model)

        if modes := ["sparse"] * arguments.fine_tune_steps:
            rate = arguments.fine_tune_rate
            curves["fine_tuning"] = run.fit("fine-tuning", model, modes, rate)["training"]
            report("fine-tuned", model)

        models.save_pretrained(model, output)
        (output / "report.json").write_text(json.dumps({"held_out": results, "training": curves}))
        selected, segment_ids = metrics.selection(model, held_out[0]), held_out[0].segment_ids[0]
        plots.save_selection(output / "selection.png", selected, segment_ids, block_size)
        run.finish()
        print(f"Saved the model, report.json and selection.png in {output}")

        prompt = held_out[0].tokens[0]
        (continuation,) = models.generate(model, [prompt], 32)
        print(f"After {length} held-out tokens that end {tokenizer.decode(prompt[-24:])!r},")
        print(f"the model goes on {tokenizer.decode(continuation)!r}")


if __name__ == "__main__":
    command_line.run(main)
