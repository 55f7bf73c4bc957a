"""The training loop. It checkpoints as it goes, and the same command resumes it."""

import argparse
import contextlib
import json
import math
import re
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx
from tqdm import tqdm

import command_line
from command_line import InputError
from data import Corpus
from jax_msa import ContextParallel, models
from metrics import Metrics, describe

Curves = dict[str, list[Metrics]]  # "training" and "held_out" records, each with its "step"

FOLDER = ".checkpoints"
_FREE_OPTIONS = ("output", "data", "checkpoint_seconds", "remat")  # may change on resuming


def make_folder(output: Path) -> None:
    """Make `--output`, unless Orbax could not restore from it.

    Orbax takes a path for a glob pattern and a backslash for a slash, and needs valid UTF-8.
    """
    if found := re.search(r"\[.+\]|\*\*|\\|[\ud800-\udfff]", path := str(output.resolve())):
        raise InputError(f"Orbax cannot save in {path!r}, for its {found[0]!r}; change --output")
    command_line.make_folder(output)


class Run:
    """A script's work in progress, which is kept in `--output` until `finish`."""

    def __init__(
        self,
        arguments: argparse.Namespace,
        model: models.Decoder,
        corpus: Corpus,
        parallel: ContextParallel | None,
    ) -> None:
        self.arguments, self.corpus, self.parallel = arguments, corpus, parallel
        self.folder = arguments.output.resolve() / FOLDER
        settings = {name: str(value) for name, value in vars(arguments).items()}
        settings = {name: value for name, value in settings.items() if name not in _FREE_OPTIONS}
        settings["data"] = corpus.digest()
        settings["config" if "config" in settings else "model"] += model.config.text
        earlier = self.once("settings", lambda: settings)
        if changed := [name for name in settings if settings[name] != earlier.get(name)]:
            if any(self.folder.glob("*/[0-9]*")):
                raise InputError(
                    f"{str(self.folder)!r} holds an unfinished run with another "
                    f"--{changed[0].replace('_', '-')}; repeat that run's command, choose another "
                    "--output, or delete the folder"
                )
            self.finish()
            self.once("settings", lambda: settings)

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """The result of `compute()`, which a resumed run reads back."""
        path = self.folder / f"{name}.json"
        if not path.exists():
            text = json.dumps(compute())
            self.folder.mkdir(exist_ok=True)
            path.with_suffix(".partial").write_text(text)
            path.with_suffix(".partial").replace(path)
        return json.loads(path.read_text())

    def fit(
        self,
        name: str,
        model: models.Decoder,
        modes: Sequence[str],
        rate: float,
        *,
        index_only: bool = False,
        evaluate: Callable[[int, str], Metrics | None] = lambda step, mode: None,
    ) -> Curves:
        """Train `model` in place, with a step in each of `modes`.

        Args:
            index_only: Freeze the rest of the model, and add repeated spans to the text.
            evaluate: Called with each step's number and mode; what it returns is recorded.
        """
        arguments = self.arguments
        optimizer = models.make_optimizer(model, rate, len(modes), index_only=index_only)
        rng = np.random.default_rng([arguments.seed, 1] if index_only else arguments.seed)
        remat = command_line.REMAT[arguments.remat]
        checkpoints = _Checkpoints(self.folder / name, model, optimizer, rng)
        done, curves = checkpoints.restore()
        saved_at = time.monotonic()

        progress = tqdm(desc=name, unit="step", initial=done, total=len(modes))
        with progress, _deferred_stop() as stop:
            for step, mode in enumerate(modes[done:], start=done + 1):
                started = time.perf_counter()
                batch = self.corpus.sample(
                    rng, arguments.batch, arguments.length, repeats=index_only
                )
                results = models.train_step(
                    model, optimizer, batch, mode=mode, context_parallel=self.parallel, remat=remat
                )
                losses = {key: float(loss) for key, loss in results.items()}
                speed = batch.tokens.size / (time.perf_counter() - started)
                if not all(map(math.isfinite, losses.values())):
                    raise InputError(f"step {step} has {describe(losses)}; check weights and rates")
                curves["training"].append({"step": step, **losses, "tokens_per_second": speed})
                progress.set_postfix_str(f"{describe(losses)}, {speed:,.0f} tokens/s", False)
                progress.update()
                if (metrics := evaluate(step, mode)) is not None:
                    curves["held_out"].append({"step": step, **metrics})
                    progress.write(f"{name}, step {step}, held out: {describe(metrics)}")

                stopping = stop.is_set()
                is_due = time.monotonic() - saved_at >= arguments.checkpoint_seconds
                if stopping or is_due or step == len(modes):
                    checkpoints.save(step, curves)
                    saved_at = time.monotonic()
                if stopping:
                    progress.write(f"Saved step {step}; the same command resumes.", sys.stderr)
                    break
        if stop.is_set():
            raise KeyboardInterrupt
        return curves

    def finish(self) -> None:
        """Delete the checkpoints. They are moved first, so that no run resumes from a part."""
        doomed = self.folder.with_name(f"{FOLDER}.deleting")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(self.folder.rename(doomed))


class _Checkpoints:
    """The latest whole state of one `fit`. Orbax shows a checkpoint only once it is complete."""

    def __init__(self, folder: Any, model: Any, optimizer: Any, rng: np.random.Generator) -> None:
        self.folder, self.model, self.optimizer, self.rng = folder, model, optimizer, rng

    def save(self, step: int, curves: Curves) -> None:
        progress = {"curves": curves, "rng": self.rng.bit_generator.state}
        items = ocp.args.Composite(
            arrays=ocp.args.StandardSave(jax.tree.leaves(self._state())),
            progress=ocp.args.JsonSave(progress),
        )
        with self._manager() as manager:
            manager.save(step, args=items)

    def restore(self) -> tuple[int, Curves]:
        """Set the model, the optimiser and the generator back. Gives the steps that are done."""
        with self._manager() as manager:
            if (step := manager.latest_step()) is None:
                return 0, {"training": [], "held_out": []}
            arrays, structure = jax.tree.flatten(self._state())
            shapes = [ocp.utils.to_shape_dtype_struct(array) for array in arrays]
            items = ocp.args.Composite(
                arrays=ocp.args.StandardRestore(shapes), progress=ocp.args.JsonRestore()
            )
            saved = manager.restore(step, args=items)
        parameters, moments = jax.tree.unflatten(structure, saved.arrays)
        nnx.update(self.model, parameters)
        nnx.update(self.optimizer, moments)
        self.rng.bit_generator.state = saved.progress["rng"]
        print(f"Resuming {self.folder.name} after step {step}.", file=sys.stderr)
        return step, saved.progress["curves"]

    def _state(self) -> Any:
        return nnx.state(self.model, self.optimizer.wrt), nnx.state(self.optimizer)

    def _manager(self) -> Any:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        return ocp.CheckpointManager(self.folder, options=options)


@contextlib.contextmanager
def _deferred_stop() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM only sets the event, so that the step ends and is saved."""
    stop = threading.Event()
    earlier = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore_handlers() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    def on_signal(*_: Any) -> None:
        stop.set()
        restore_handlers()

    for number in earlier:
        signal.signal(number, on_signal)
    try:
        yield stop
    finally:
        restore_handlers()
