"""Train a small byte-level decoder with MiniMax Sparse Attention: warm-up first, then sparse."""

import argparse
import dataclasses
import json
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from tqdm import tqdm

import command_line
import data
import plots
import steps
from command_line import at_least
from model import Decoder, ModelConfig

EVALUATIONS = 8


@dataclasses.dataclass(frozen=True)
class Recipe:
    model: ModelConfig
    length: int
    batch: int
    steps: int
    learning_rate: float
    held_out_batches: int


CPU = Recipe(
    ModelConfig(
        {"num_heads": 4, "num_kv_heads": 1, "head_dim": 32, "block_size": 32, "top_k_blocks": 4},
        layers=2,
        features=128,
        hidden_features=384,
    ),
    length=1024,
    batch=2,
    steps=400,
    learning_rate=5e-3,
    held_out_batches=8,
)
GPU = Recipe(
    ModelConfig(
        {"num_heads": 8, "num_kv_heads": 2, "head_dim": 128, "block_size": 128, "top_k_blocks": 16},
        layers=4,
        features=512,
        hidden_features=1536,
        dtype="bfloat16",
    ),
    length=32_768,
    batch=1,
    steps=300,
    learning_rate=2e-3,
    held_out_batches=12,
)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a folder of text files (default: Python's standard library)")
    add("--steps", type=at_least(1), help=f"default: {CPU.steps}, or {GPU.steps} on a GPU")
    add("--warmup-steps", type=at_least(0), help="steps before sparse attention (default: a fifth)")
    add("--length", type=at_least(2), help=f"default: {CPU.length}, or {GPU.length} on a GPU")
    add("--batch", type=at_least(1), help=f"default: {CPU.batch}, or {GPU.batch} on a GPU")
    add("--seed", type=command_line.seed, default=0)
    add("--compare-dense", action="store_true", help="also train dense, on the same tokens")
    add("--output", type=Path, default=Path("runs/train"), help="default: %(default)s")
    return parser.parse_args(argv)


def train(
    name: str,
    modes: Sequence[str],
    recipe: Recipe,
    corpus: data.Corpus,
    held_out: Sequence[data.Batch],
    seed: int,
) -> tuple[Decoder, dict[str, list[steps.Metrics]]]:
    """Take a step in each of `modes`. The seed fixes the initial parameters and the batches."""
    model = nnx.jit(lambda: Decoder(recipe.model, rngs=nnx.Rngs(seed)))()
    optimizer = steps.make_optimizer(model, recipe.learning_rate, len(modes))
    rng = np.random.default_rng(seed)
    curves: dict[str, list[steps.Metrics]] = {"training": [], "held_out": []}
    evaluated_steps = np.ceil(np.linspace(0, len(modes), EVALUATIONS + 1))

    progress = tqdm(modes, desc=name, unit="step")
    for step, mode in enumerate(progress, start=1):
        started = time.perf_counter()
        batch = corpus.sample(rng, recipe.batch, recipe.length)
        losses = jax.device_get(steps.train_step(model, optimizer, batch, mode))
        speed = batch.tokens.size / (time.perf_counter() - started)
        record = {name: float(loss) for name, loss in losses.items()} | {"tokens_per_second": speed}
        curves["training"].append({"step": step, **record})
        progress.set_description(mode, refresh=False)
        progress.set_postfix_str(f"{steps.describe(losses)}, {speed:,.0f} tokens/s", refresh=False)
        if step in evaluated_steps:
            if mode == "dense":
                metrics = steps.evaluate_dense(model, held_out)
            else:
                metrics, _ = steps.evaluate_sparse(model, held_out)
            curves["held_out"].append({"step": step, **metrics})
            progress.write(f"{name}, step {step}, held out: {steps.describe(metrics)}")
    return model, curves


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    chosen = {name: getattr(arguments, name) for name in ("steps", "length", "batch")}
    recipe = dataclasses.replace(
        GPU if jax.default_backend() == "gpu" else CPU,
        **{name: value for name, value in chosen.items() if value is not None},
    )
    warmup = recipe.steps // 5 if arguments.warmup_steps is None else arguments.warmup_steps
    if warmup > recipe.steps:
        raise data.InputError(f"--warmup-steps {warmup} is more than the {recipe.steps} steps")

    documents = data.read_documents(arguments.data)
    corpus, held_out_corpus = data.split(data.as_bytes(documents))
    command_line.make_folder(arguments.output)
    rng = np.random.default_rng(0)
    held_out = [
        held_out_corpus.sample(rng, recipe.batch, recipe.length)
        for _ in range(recipe.held_out_batches)
    ]
    block_size = recipe.model.attention["block_size"]
    device = jax.devices()[0].device_kind
    print(
        f"{len(documents):,} documents, {len(corpus.tokens):,} bytes to train on, on {device}. "
        f"Each token reads at most {recipe.model.attention['top_k_blocks'] * block_size:,} of "
        f"{recipe.length:,} keys."
    )

    schedules = {"sparse": ["warmup"] * warmup + ["sparse"] * (recipe.steps - warmup)}
    if arguments.compare_dense:
        schedules["dense"] = ["dense"] * recipe.steps
    runs = {}
    for name, modes in schedules.items():
        model, runs[name] = train(name, modes, recipe, corpus, held_out, arguments.seed)
        report = {"device": device, "recipe": dataclasses.asdict(recipe), "warmup_steps": warmup}
        (arguments.output / "curves.json").write_text(json.dumps(report | {"runs": runs}))
        plots.save_curves(arguments.output / "curves.png", runs, warmup)
        if name == "sparse":
            _, blocks = steps.evaluate_sparse(model, held_out[:1])
            segment_ids = held_out[0].segment_ids[0]
            plots.save_selection(
                arguments.output / "selection.png", blocks, segment_ids, block_size
            )

    for name, run in runs.items():
        print(f"Held-out loss, {name}: {run['held_out'][-1]['loss']:.4f} nats a byte")
    print(f"Saved curves.png, curves.json and selection.png in {arguments.output}")


if __name__ == "__main__":
    command_line.run(main)
