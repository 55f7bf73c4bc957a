"""Pictures of training curves, of the blocks that a model selects, and of found passkeys."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

CELLS = 512  # along each side of a selection's picture, at most

Curve = Sequence[Mapping[str, float]]  # records, each with a "step"


def draw(axes: Axes, curve: Curve, name: str, label: str, **style: Any) -> None:
    axes.plot([at["step"] for at in curve], [at[name] for at in curve], label=label, **style)


def save_curves(path: Path, runs: Mapping[str, Mapping[str, Curve]], warmup_steps: int) -> None:
    """Plot the `"training"` and `"held_out"` curves of the `"sparse"` run, and of any other."""
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    language, index, recall = figure.subplots(1, 3)
    for number, (name, run) in enumerate(runs.items()):
        color, final = f"C{number}", run["held_out"][-1]["loss"]
        draw(language, run["training"], "loss", f"{name}, training", color=color, alpha=0.25)
        label = f"{name}, held out: {final:.3f}"
        draw(language, run["held_out"], "loss", label, color=color, marker="o", markersize=4)
    draw(index, runs["sparse"]["training"], "index_loss", "training")
    for name in ("block_recall", "mass_recall", "coverage"):
        draw(recall, runs["sparse"]["held_out"], name, name.replace("_", " "), marker="o")
    language.set(title="Language-model loss", ylabel="nats a token")
    index.set(title="Index loss, summed over layers", ylabel="nats a token")
    recall.set(title="Selection on held-out text", ylim=(0, 1))
    for axes in (language, index, recall):
        axes.axvline(warmup_steps, color="gray", linestyle=":", label="end of warm-up")
        axes.set_xlabel("step")
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def selection_picture(
    block_indices: np.ndarray, segment_ids: np.ndarray, block_size: int
) -> np.ndarray:
    """How often the queries of each cell select a block of its keys, from 0 to 1."""
    length, heads, _ = block_indices.shape  # They count from each document's start.
    tokens = np.arange(length)
    is_first = np.diff(segment_ids, prepend=segment_ids[0] - 1) != 0
    starts = np.maximum.accumulate(np.where(is_first, tokens, 0))
    blocks = -(-length // (block_size * CELLS))  # along a cell's side
    side = blocks * block_size
    picture = np.zeros((-(-length // side),) * 2)
    for row, at in zip(picture, range(0, length, side), strict=True):
        chosen = block_indices[at : at + side]
        cells = (starts[at : at + side, None, None] // block_size + chosen) // blocks
        row += np.bincount(cells[chosen >= 0], minlength=len(row)) / (len(chosen) * heads * blocks)
    return picture


def save_selection(
    path: Path, block_indices: np.ndarray, segment_ids: np.ndarray, block_size: int
) -> None:
    """Draw one sequence's `[layers, T, Hi, K]` selection, for up to four layers."""
    layers = np.unique(np.linspace(0, len(block_indices) - 1, 4).round().astype(int))
    figure = Figure(figsize=(3.2 * len(layers) + 1, 3.4), layout="constrained")
    row = figure.subplots(1, len(layers), sharey=True, squeeze=False)[0]
    for axes, layer in zip(row, layers, strict=True):
        picture = selection_picture(block_indices[layer], segment_ids, block_size)
        end = len(segment_ids)
        image = axes.imshow(picture, cmap="Blues", vmin=0, vmax=1, extent=(0, end, end, 0))
        axes.set(title=f"Layer {layer}", xlabel="key")
    row[0].set_ylabel("query")
    figure.colorbar(image, ax=row, label="fraction that select the block")
    figure.savefig(path, dpi=110)


def save_passkeys(
    path: Path, rows: Sequence[Mapping[str, Any]], depths: Sequence[float], keys: int
) -> None:
    """A heat map for each `"mode"`: how many `keys` were `"found"`, by `"length"` and depth."""
    modes = list(dict.fromkeys(row["mode"] for row in rows))
    lengths = [f"{row['length']:,}" for row in rows if row["mode"] == modes[0]]
    size = 2 + len(modes) * (1.2 + 0.8 * len(lengths)), 1.4 + 0.4 * len(depths)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(modes), sharey=True, squeeze=False)[0]
    for axes, mode in zip(panels, modes, strict=True):
        found = np.array([row["found"] for row in rows if row["mode"] == mode]).T
        image = axes.imshow(found / keys, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for (y, x), count in np.ndenumerate(found):
            color = "white" if count > keys / 2 else "black"
            axes.text(x, y, f"{count}/{keys}", ha="center", va="center", color=color)
        axes.set(title=mode, xlabel="tokens")
        axes.set_xticks(range(len(lengths)), lengths)
    panels[0].set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
    panels[0].set_ylabel("depth of the fact")
    figure.colorbar(image, ax=panels, label="fraction found")
    figure.savefig(path, dpi=110)
