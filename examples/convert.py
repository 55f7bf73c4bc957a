"""Convert a dense Llama or Qwen3 model to MiniMax Sparse Attention.

The index branches warm up while the model is frozen. The model then turns sparse, is optionally
fine-tuned, and is saved for generate.py.
"""

import argparse
import functools
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from tqdm import tqdm

import command_line
import data
import generate
import plots
import pretrained
import steps
from command_line import at_least, positive
from jax_msa import is_index_parameter
from model import Decoder

# The GPU's sizes are among those that the kernels serve.
CPU = {"length": 1024, "block_size": 16, "top_k_blocks": 16, "dtype": "float32"}
GPU = {"length": 8192, "block_size": 128, "top_k_blocks": 16, "dtype": "bfloat16"}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--data", type=Path, help="a folder of text files, in place of Python's standard library")
    add("--length", type=at_least(2), help="tokens in a sequence")
    add("--block-size", type=at_least(1), help="keys in a block")
    add("--top-k-blocks", type=at_least(2), help="blocks that a token reads")
    add("--dtype", choices=("float32", "bfloat16"), help="of the computation")
    add("--warmup-steps", type=at_least(1), default=100, help="steps for the index branches alone")
    add("--warmup-rate", type=positive, default=1e-2, help="their learning rate")
    add("--fine-tune-steps", type=at_least(0), default=0, help="sparse steps for the whole model")
    add("--fine-tune-rate", type=positive, default=2e-5, help="its learning rate")
    add("--held-out", type=at_least(1), default=16, help="sequences to measure perplexity on")
    add("--seed", type=command_line.seed, default=0, help="for the index branches and the batches")
    add("--output", type=Path, default=Path("runs/converted"), help="the folder to save in")
    parser.set_defaults(**(GPU if jax.default_backend() == "gpu" else CPU))
    return parser.parse_args(argv)


def with_forced_blocks(model: Decoder, *, first: int) -> Decoder:
    """A model that ignores its index branches: it reads the `first` blocks and the latest ones."""
    model = nnx.clone(model)
    attention = model.blocks.attention
    attention.init_blocks, attention.local_blocks = first, attention.top_k_blocks - first
    return model


def fit(
    name: str,
    step: Callable[[data.Batch], dict[str, jax.Array]],
    sample: Callable[[], data.Batch],
    count: int,
) -> list[steps.Metrics]:
    curve = []
    for _ in (progress := tqdm(range(count), desc=name, unit="step")):
        curve.append({name: float(loss) for name, loss in step(sample()).items()})
        progress.set_postfix_str(steps.describe(curve[-1]), refresh=False)
    return curve


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    output, length, block_size = arguments.output, arguments.length, arguments.block_size
    if (output / "parameters").exists():
        raise data.InputError(f"{str(output)!r} already holds a model; choose another --output")
    documents = data.read_documents(arguments.data)
    folder = pretrained.locate(arguments.model)
    tokenizer = pretrained.load_tokenizer(folder)
    model, config = pretrained.load_dense(
        folder,
        seed=arguments.seed,
        dtype=arguments.dtype,
        block_size=block_size,
        top_k_blocks=arguments.top_k_blocks,
    )
    if output.resolve() == folder.resolve():
        raise data.InputError("--output must differ from the --model folder")
    command_line.make_folder(output)
    corpus, held_out_corpus = data.split(
        [pretrained.encode(tokenizer, document, model) for document in documents]
    )
    rng = np.random.default_rng(0)
    held_out = [held_out_corpus.sample(rng, 1, length) for _ in range(arguments.held_out)]
    sample = functools.partial(corpus.sample, np.random.default_rng(arguments.seed), 1, length)
    print(
        f"Each token reads at most {arguments.top_k_blocks} of {-(-length // block_size)} blocks."
    )

    results, curves = {}, {}

    def report(name: str, metrics: steps.Metrics) -> None:
        if not math.isfinite(perplexity := float(np.exp(metrics.pop("loss")))):
            raise data.InputError(
                f"the perplexity is {perplexity} for {name!r}; check the weights and the rates"
            )
        results[name] = {"perplexity": perplexity, **metrics}
        print(f"{name:<24}{steps.describe(results[name])}", flush=True)

    report("dense", steps.evaluate_dense(model, held_out))
    for name, baseline in (
        ("recent blocks", with_forced_blocks(model, first=0)),
        ("first and recent blocks", with_forced_blocks(model, first=1)),
        ("untrained index", model),
    ):
        report(name, steps.evaluate_sparse(baseline, held_out)[0])

    count, rate = arguments.warmup_steps, arguments.warmup_rate
    optimizer = steps.make_optimizer(model, rate, count, wrt=is_index_parameter)
    step = functools.partial(steps.index_step, model, optimizer)
    curves["warmup"] = fit("warm-up", step, sample, count)
    metrics, blocks = steps.evaluate_sparse(model, held_out)
    report("trained index", metrics)

    if count := arguments.fine_tune_steps:
        optimizer = steps.make_optimizer(model, arguments.fine_tune_rate, count)
        step = functools.partial(steps.train_step, model, optimizer, mode="sparse")
        curves["fine_tuning"] = fit("fine-tuning", step, sample, count)
        metrics, blocks = steps.evaluate_sparse(model, held_out)
        report("fine-tuned", metrics)

    pretrained.save(output, model, config, folder)
    (output / "report.json").write_text(json.dumps({"held_out": results, "training": curves}))
    plots.save_selection(output / "selection.png", blocks, held_out[0].segment_ids[0], block_size)
    print(f"Saved the model, report.json and selection.png in {output}")

    prompt = held_out[0].tokens[0].tolist()
    continuation = generate.generate(model, [prompt], 32)[0].tolist()
    print(f"After {length} held-out tokens that end {tokenizer.decode(prompt[-24:])!r},")
    print(f"the model goes on {tokenizer.decode(continuation)!r}")


if __name__ == "__main__":
    command_line.run(main)
