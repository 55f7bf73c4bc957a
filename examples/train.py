"""Train a decoder from scratch with MiniMax Sparse Attention: warm-up first, then sparse.

It is a small byte-level model, or the one that --config describes. After a stop, the same command
resumes.
"""

import argparse
import functools
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import command_line
import data
import loop
import metrics
import plots
from command_line import InputError, at_least, positive
from jax_msa import models

EVALUATIONS = 8

# The defaults of the options, and the byte-level model's config.json.
CPU = {"length": 1024, "batch": 2, "steps": 400, "learning_rate": 5e-3, "held_out": 8}
CPU_LAYER = {"block_size": 32, "top_k_blocks": 4, "dtype": "float32"}
CPU_MODEL = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 256,
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
GPU = {"length": 32_768, "batch": 1, "steps": 300, "learning_rate": 2e-3, "held_out": 12}
GPU_LAYER = {"block_size": 128, "top_k_blocks": 16, "dtype": "bfloat16"}
GPU_MODEL = CPU_MODEL | {
    "num_hidden_layers": 4,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
}


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--config", type=Path, help="a config.json; a tokenizer.json beside it replaces bytes")
    add("--steps", type=at_least(1), help="in all")
    add("--warmup-steps", type=at_least(0), help="before sparse attention; a fifth if None")
    add("--length", type=command_line.length, help="tokens in a sequence")
    add("--batch", type=at_least(1), help="sequences in a step")
    add("--learning-rate", type=positive, help="at its peak")
    add("--held-out", type=at_least(1), help="batches to measure on")
    add("--compare-dense", action="store_true", help="also train dense, on the same tokens")
    add("--output", type=Path, default=Path("runs/train"), help="the folder to save in")
    command_line.add_data_options(parser)
    command_line.add_layer_options(parser)
    command_line.add_training_options(parser)
    return parser


def defaults() -> dict[str, Any]:
    return GPU | GPU_LAYER if jax.default_backend() == "gpu" else CPU | CPU_LAYER


def new_model(arguments: argparse.Namespace) -> models.Decoder:
    config = GPU_MODEL if jax.default_backend() == "gpu" else CPU_MODEL
    config = config | {"max_position_embeddings": arguments.length}
    tokenizer = models.Tokenizer.of_bytes()
    if (path := arguments.config) is not None:
        path = path / "config.json" if path.is_dir() else path
        config = models.files.read_json(path)
        if (path.parent / "tokenizer.json").exists():
            tokenizer = models.Tokenizer.from_folder(path.parent)
        else:
            print(f"There is no tokenizer.json beside {path}, so text is read as bytes.")
    options = command_line.layer_options(arguments)
    return models.from_config(config, seed=arguments.seed, tokenizer=tokenizer, **options)


def set_aside(folder: Path) -> None:
    """Keep an earlier run's model, under the first free name of `model.1`, `model.2` and so on."""
    if folder.exists():
        names = (folder.with_suffix(f".{number}") for number in itertools.count(1))
        kept = folder.rename(next(name for name in names if not name.exists()))
        print(f"Moved the earlier model to {kept}")


def train(arguments: argparse.Namespace) -> None:
    steps, output = arguments.steps, arguments.output
    warmup = steps // 5 if arguments.warmup_steps is None else arguments.warmup_steps
    if warmup > steps:
        raise InputError(f"--warmup-steps {warmup} is more than the {steps} steps")
    schedules = {"sparse": ["warmup"] * warmup + ["sparse"] * (steps - warmup)}
    if arguments.compare_dense:
        schedules["dense"] = ["dense"] * steps
    loop.make_folder(output)

    with command_line.devices(arguments) as parallel:
        model = new_model(arguments)
        corpus, held_out_corpus = data.load(arguments, model)
        held_out = held_out_corpus.first_batches(
            arguments.held_out, arguments.batch, arguments.length
        )
        run, device = loop.Run(arguments, model, corpus, parallel), jax.devices()[0].device_kind
        print(
            f"{len(corpus.stored):,} tokens to train on, on {device}. Each reads at most "
            f"{arguments.top_k_blocks * arguments.block_size:,} of {arguments.length:,} keys."
        )

        def evaluate(model: models.Decoder, step: int, mode: str) -> metrics.Metrics | None:
            if step not in np.ceil(np.linspace(0, steps, EVALUATIONS + 1)):
                return None
            if mode == "dense":
                return metrics.loss(model, held_out, mode)
            return metrics.loss_and_recall(model, held_out)

        runs: dict[str, loop.Curves] = {}
        for name, modes in schedules.items():
            model = new_model(arguments) if runs else model
            measure = functools.partial(evaluate, model)
            runs[name] = run.fit(name, model, modes, arguments.learning_rate, evaluate=measure)
            recipe = vars(arguments) | {"model": model.config.to_dict()}
            report = {"device": device, "recipe": recipe, "warmup_steps": warmup, "runs": runs}
            (output / "curves.json").write_text(json.dumps(report, default=str))
            plots.save_curves(output / "curves.png", runs, warmup)
            if name == "sparse":
                run.once("set aside", lambda: set_aside(output / "model"))
                models.save_pretrained(model, output / "model")
                selected, ids = metrics.selection(model, held_out[0]), held_out[0].segment_ids[0]
                plots.save_selection(output / "selection.png", selected, ids, arguments.block_size)
        run.finish()

    for name, curves in runs.items():
        print(f"Held-out loss, {name}: {curves['held_out'][-1]['loss']:.4f} nats a token")
    print(f"Saved model/, curves.png, curves.json and selection.png in {output}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.set_defaults(**defaults())
    train(parser.parse_args(argv))


if __name__ == "__main__":
    command_line.run(main)
