"""Train a decoder with MiniMax Sparse Attention, on texts or on conversations.

A converted --model trains on, sparse. A new one warms up first: it is a small byte-level model, or
the one that --config describes. After a stop, the same command resumes.
"""

import argparse
import functools
import itertools
import json
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

import command_line
import hosts
import loop
import metrics
import plots
from command_line import InputError, at_least, positive
from jax_msa import models
from jax_msa.models.packing import Epochs

EVALUATIONS = 8
REPORTS = ("curves.json", "curves.png", "selection.png")

# The defaults of the options, and the byte-level model's config.json.
CPU = {"length": 1024, "batch": 2, "steps": 400, "learning_rate": 5e-3, "held_out": 8}
CPU_LAYER = {"block_size": 32, "top_k_blocks": 4, "dtype": "float32"}
GPU = {"length": 32_768, "steps": 300, "learning_rate": 2e-3, "held_out": 12}
GPU_LAYER = {"block_size": 128, "top_k_blocks": 16, "dtype": "bfloat16"}
FAMILY = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "vocab_size": 256}
SIZES = {  # on a CPU, and on a GPU
    "num_hidden_layers": (2, 4),
    "hidden_size": (128, 512),
    "intermediate_size": (384, 1536),
    "num_attention_heads": (4, 8),
    "num_key_value_heads": (1, 2),
    "head_dim": (32, 128),
}


def parse_arguments(argv: Sequence[str] | None, **defaults: object) -> argparse.Namespace:
    parser = command_line.training_parser(__doc__, argv)
    add, source = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    source("--model", help="a converted model's folder or hub name, to train on")
    source("--config", type=Path, help="a config.json; a tokenizer beside it replaces bytes")
    duration = parser.add_mutually_exclusive_group().add_argument
    duration("--steps", type=at_least(1), help="in all")
    duration("--epochs", type=at_least(1), help="times through conversations, in place of --steps")
    add("--warmup-steps", type=at_least(0), help="before sparse attention; a new model has a fifth")
    add("--learning-rate", type=positive, help="at its peak; for a --model 2e-5, or 2e-4 with LoRA")
    add("--held-out", type=at_least(1), help="batches to measure on")
    add("--compare-dense", action="store_true", help="also train dense, on the same tokens")
    add("--output", type=Path, default=Path("runs/train"), help="the folder to save in")
    sizes, layer = (GPU, GPU_LAYER) if jax.default_backend() == "gpu" else (CPU, CPU_LAYER)
    parser.set_defaults(**sizes | layer | defaults)
    if (given := parser.parse_args(argv)).model:  # It keeps its own layer options.
        rate = 2e-4 if given.lora_rank else 2e-5
        parser.set_defaults(**dict.fromkeys(layer), warmup_steps=0, learning_rate=rate)
        parser.set_defaults(length=min(given.length, 8192))
    elif given.lora_rank:
        parser.error("--lora-rank needs a --model, whose weights stay frozen")
    return parser.parse_args(argv)


def make_model(arguments: argparse.Namespace) -> models.Decoder:
    options = command_line.layer_options(arguments) | {"seed": arguments.seed}
    if arguments.model is not None:
        if not models.is_converted(arguments.model):
            raise InputError(f"{arguments.model!r} has no trained index; run convert.py on it")
        model = models.from_pretrained(arguments.model, **options)
        if arguments.lora_rank:
            models.add_lora(model, arguments.lora_rank, seed=arguments.seed)
        command_line.warn_past_context(model, arguments.length)
        return model
    sizes = {name: both[jax.default_backend() == "gpu"] for name, both in SIZES.items()}
    config: dict[str, object] = {**FAMILY, **sizes, "max_position_embeddings": arguments.length}
    tokenizer = as_bytes = models.Tokenizer.of_bytes()
    if (path := arguments.config) is not None:
        path = path / "config.json" if path.is_dir() else path
        config = models.files.read_json(path)
        if (tokenizer := models.Tokenizer.find(path.parent) or as_bytes) is as_bytes:
            print(f"There is no tokenizer beside {path}, so text is read as bytes.")
    return models.from_config(config, tokenizer=tokenizer, **options)


def publish(results: Path, output: Path) -> None:
    """An earlier model and its reports go to the first free name of `model.1`, `model.2` and on."""
    if (output / "model").exists():
        names = (output / f"model.{number}" for number in itertools.count(1))
        kept = (output / "model").rename(next(name for name in names if not name.exists()))
        for name in filter(lambda name: (output / name).exists(), REPORTS):
            (output / name).rename(kept / name)
        print(f"Moved the earlier model and its curves to {kept}")
    for name in ("model", *REPORTS):
        if (results / name).exists():
            (results / name).replace(output / name)


def train(arguments: argparse.Namespace) -> None:
    with command_line.devices(arguments) as parallel, loop.claim(arguments.output):
        model, device = make_model(arguments), jax.devices()[0].device_kind
        run = loop.Run(arguments, model, parallel, rows=arguments.batch // arguments.microbatches)
        steps, held_out, results = arguments.steps, run.held_out, run.folder / "results"
        if arguments.epochs:
            if not isinstance(run.batches, Epochs):
                raise InputError("plain text is sampled at random; give --steps, and not --epochs")
            steps = run.batches.steps(arguments.epochs)
        warmup = steps // 5 if arguments.warmup_steps is None else arguments.warmup_steps
        if warmup > steps:
            raise InputError(f"--warmup-steps {warmup} is more than the {steps} steps")
        schedules = {"sparse": ["warmup"] * warmup + ["sparse"] * (steps - warmup)}
        if arguments.compare_dense:
            schedules["dense"] = ["dense"] * steps
        block_size, blocks = model.blocks.attention.block_size, model.blocks.attention.top_k_blocks
        budget = f"Each reads at most {blocks * block_size:,} of {arguments.length:,} keys."
        print(f"{len(run.corpus.stored):,} tokens to train on, on {device}. {budget}")

        def evaluate(model: models.Decoder, step: int, mode: str) -> metrics.Metrics | None:
            if step not in np.ceil(np.linspace(0, steps, EVALUATIONS + 1)):
                return None
            if mode == "dense":
                return metrics.loss(model, held_out, mode)
            return metrics.loss_and_recall(model, held_out)

        runs: dict[str, loop.Curves] = {}
        for name, modes in schedules.items():
            model = make_model(arguments) if runs else model
            rate, measure = arguments.learning_rate, functools.partial(evaluate, model)
            runs[name] = run.fit(name, model, modes, rate, run.batches, evaluate=measure)
            if name == "sparse":
                models.save_pretrained(model, results / "model")
                selected, ids = metrics.selection(model, held_out[0]), held_out[0].segment_ids[0]
        if jax.process_index() == 0:
            recipe = vars(arguments) | {"steps": steps, "model": model.config.to_dict()}
            report = {"device": device, "recipe": recipe, "warmup_steps": warmup, "runs": runs}
            (results / "curves.json").write_text(json.dumps(report, default=str))
            plots.save_curves(results / "curves.png", runs, warmup)
            plots.save_selection(results / "selection.png", selected, ids, block_size)
            publish(results, arguments.output)
        hosts.on_first(run.finish)

    for name, curves in runs.items():
        print(f"Held-out loss, {name}: {curves['held_out'][-1]['loss']:.4f} nats a token")
    print(f"Saved model/, curves.png, curves.json and selection.png in {arguments.output}")


def main(argv: Sequence[str] | None = None) -> None:
    train(parse_arguments(argv))


if __name__ == "__main__":
    command_line.run(main)
