"""Convert a dense Llama or Qwen model to MiniMax Sparse Attention.

The index branches warm up on text with planted facts while the model is frozen. The model then
turns sparse, is optionally fine-tuned, and is saved. After a stop, the same command resumes.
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
from jax_msa.models.lora import has_lora

# The GPU's sizes are among those that the kernels serve.
CPU = {"length": 512, "block_size": 8, "dtype": "float32", "warmup_steps": 45, "trials": 1}
GPU = {"length": 8192, "block_size": 128, "dtype": "bfloat16", "warmup_steps": 1000, "trials": 8}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = command_line.training_parser(__doc__, argv)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--dense-steps", type=at_least(0), default=0, help="first, to learn a longer context")
    add("--warmup-steps", type=at_least(1), help="steps for the index branches alone")
    add("--warmup-rate", type=positive, default=2e-2, help="their learning rate")
    add("--fine-tune-steps", type=at_least(0), default=0, help="sparse steps for the whole model")
    add("--fine-tune-rate", type=positive, default=2e-5, help="of dense and sparse steps")
    add("--held-out", type=at_least(1), default=16, help="sequences to measure perplexity on")
    add("--trials", type=at_least(1), help="of retrieval, for each task and depth")
    add("--output", type=Path, default=Path("runs/converted"), help="the folder to save in")
    parser.set_defaults(top_k_blocks=16, **(GPU if jax.default_backend() == "gpu" else CPU))
    if is_format_2(parser.parse_args(argv).output):
        parser.set_defaults(warmup_steps=100, warmup_rate=1e-2)
    return parser.parse_args(argv)


def is_format_2(output: Path) -> bool:
    """Whether version 0.2 left a run there. Its index heads are as wide as the attention's."""
    saved = output / loop.FOLDER / "settings.json"
    return any(saved.parent.glob("*/[0-9]*")) and "dense_steps" not in json.loads(saved.read_text())


def with_forced_blocks(model: models.Decoder, *, first: int) -> models.Decoder:
    """A model that ignores its index branches: it reads the `first` blocks and the latest ones."""
    model = nnx.clone(model)
    attention = model.blocks.attention
    attention.init_blocks, attention.local_blocks = first, attention.top_k_blocks - first
    return model


def retrieval(run: loop.Run, model: models.Decoder, mode: str) -> dict[str, np.ndarray]:
    """Which hidden facts the model finds in that mode. Empty if they cannot be hidden."""
    arguments, text = run.arguments, metrics.text_of(run.held_out)
    depths = 5 if jax.default_backend() == "gpu" else 3
    sizes = {"depths": depths, "trials": arguments.trials, "seed": arguments.seed}
    try:
        return models.measure_retrieval(model, text, arguments.length, modes=[mode], **sizes)
    except ValueError as error:
        print(f"Retrieval is not measured: {error}.")
        return {}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    output, length, block_size = arguments.output, arguments.length, arguments.block_size
    holds_model = (output / "config.json").exists() or (output / "parameters").exists()
    if holds_model and not (output / loop.FOLDER / "warm-up").exists():
        raise InputError(f"{str(output)!r} already holds a model; choose another --output")
    if arguments.lora_rank and not (arguments.fine_tune_steps or arguments.dense_steps):
        raise InputError("--lora-rank needs --fine-tune-steps or --dense-steps")

    with command_line.devices(arguments) as parallel, loop.claim(output):
        options = command_line.layer_options(arguments)
        options |= {"index_head_dim": None} if is_format_2(output) else {}
        model = models.from_pretrained(arguments.model, seed=arguments.seed, **options)
        command_line.tokenizer_of(model)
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

        def fit(name: str, mode: str, steps: int, first: int) -> list[metrics.Metrics]:
            def batches(step: int) -> models.Batch:
                batch, seed = run.batches(first + step), [arguments.seed, first + step, 1]
                return batch if mode == "sparse" else models.with_lookups(batch, model, seed)

            frozen = mode == "warmup"
            rate = arguments.warmup_rate if frozen else arguments.fine_tune_rate
            if arguments.lora_rank and not frozen and not has_lora(model):
                models.add_lora(model, arguments.lora_rank, seed=arguments.seed)
            fitted = run.fit(name, model, [mode] * steps, rate, batches, index_only=frozen)
            return fitted["training"]

        report("dense", metrics.loss(model, held_out, "dense"))
        for first, name in enumerate(["recent blocks", "first and recent blocks"]):
            report(name, metrics.loss_and_recall(with_forced_blocks(model, first=first), held_out))
        report("untrained index", metrics.loss_and_recall(model, held_out))
        if done := arguments.dense_steps:
            curves["dense"] = fit("dense", "dense", done, 0)
            report("dense, extended", metrics.loss(model, held_out, "dense"))
        curves["warmup"] = fit("warm-up", "warmup", arguments.warmup_steps, done)
        report("trained index", metrics.loss_and_recall(model, held_out))
        found = retrieval(run, model, "dense")  # before sparse steps change the dense model
        if steps := arguments.fine_tune_steps:
            done += arguments.warmup_steps
            curves["fine_tuning"] = fit("fine-tuning", "sparse", steps, done)
            report("fine-tuned", metrics.loss_and_recall(model, held_out))

        models.save_pretrained(models.merge_lora(model), output)
        selected, segment_ids = metrics.selection(model, held_out[0]), held_out[0].segment_ids[0]
        sparse = results.get("fine-tuned", results["trained index"])["perplexity"]
        dense = results.get("dense, extended", results["dense"])["perplexity"]
        found = found and found | retrieval(run, model, "sparse")
        counts = {mode: int(each.sum()) for mode, each in found.items()}
        if jax.process_index() == 0:
            summary = {"held_out": results, "retrieval": counts, "training": curves}
            (output / "report.json").write_text(json.dumps(summary))
            plots.save_selection(output / "selection.png", selected, segment_ids, block_size)
        hosts.on_first(run.finish)
        print(f"Saved the model, report.json and selection.png in {output}")
        verdict = metrics.kept(found) if found else ""
        print(f"Its perplexity is {sparse:.3f}, {sparse / dense - 1:+.2%} from dense's. {verdict}")


if __name__ == "__main__":
    command_line.run(main)
