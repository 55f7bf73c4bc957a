"""The training loop. It checkpoints as it goes, and the same command resumes it."""

import contextlib
import functools
import json
import math
import re
import shutil
import signal
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
from tqdm import tqdm

import command_line
import data
import hosts
from command_line import InputError
from jax_msa import ContextParallel, models
from jax_msa.models import Decoder, resuming
from jax_msa.models.packing import BatchMaker, Epochs
from metrics import Metrics, describe

Curves = dict[str, list[Metrics]]  # "training" and "held_out" records, each with its "step"

FOLDER = ".checkpoints"
# These may change on resuming. What the paths among them hold is compared in their place.
_FREE_OPTIONS = {"output", "data", "model", "config", "text_field", "encoding", "token_cache"}
_FREE_OPTIONS |= {"checkpoint_seconds", "remat", "coordinator", "processes", "process_id"}


@contextlib.contextmanager
def claim(output: Path) -> Iterator[None]:
    """Make `--output`, and keep other runs out of it."""
    # Orbax takes a path for a glob pattern and a backslash for a slash, and needs valid UTF-8.
    if found := re.search(r"\[.+\]|\*\*|\\|[\ud800-\udfff]", path := str(output.resolve())):
        raise InputError(f"Orbax cannot save in {path!r}, for its {found[0]!r}; change --output")
    command_line.make_folder(output)
    lock = filelock.FileLock(output / ".lock", timeout=0)
    try:
        hosts.on_first(lambda: bool(lock.acquire()))
    except filelock.Timeout:
        raise InputError(f"another run is using {path!r}; choose another --output") from None
    try:
        if not (output / ".lock").exists():
            raise InputError(f"--output must be a folder that all hosts share, and {path!r} is not")
        yield
    finally:
        lock.release()


class Run:
    """A script's data and its work in progress, which are kept in `--output` until `finish`."""

    def __init__(
        self, arguments: Namespace, model: Decoder, parallel: ContextParallel | None, rows: int
    ) -> None:
        """`held_out` gets batches of `rows` sequences, on which no step of `batches` trains."""
        self.arguments, self.parallel, self._steps = arguments, parallel, 0
        self.folder, length = arguments.output.resolve() / FOLDER, arguments.length
        self.corpus, held_out = data.load(arguments, model)
        self.batches = self.corpus.batches(arguments.batch, length, arguments.seed)
        self.held_out = held_out.first_batches(arguments.held_out, rows, length)
        if not any(batch.mask.any() for batch in self.held_out):
            raise InputError(f"no held-out conversation has an answer within {length} tokens")
        if isinstance(epochs := self.batches, Epochs):
            cut = f"{epochs.shortened:,} conversations are longer than --length, and lose their end"
            print(f"An epoch has {epochs.steps(1):,} steps; {cut}.")

        settings = {k: str(v) for k, v in vars(arguments).items() if k not in _FREE_OPTIONS}
        settings["data's content"] = hosts.on_first(self.corpus.digest)
        source = "model's content" if arguments.model else "config's content"
        settings[source] = resuming.digest(model) if arguments.model else model.config.text
        first, earlier, started = hosts.on_first(lambda: (settings, *self._recorded(settings)))
        self._logs = arguments.output / "tensorboard" / started
        was = earlier.get("model") or earlier.get("config")  # Version 0.2 recorded name and config.
        if was and not was.startswith(f"{arguments.model or vars(arguments).get('config')}{{"):
            earlier[source] = was
        for name, value in settings.items():
            option = f"another --{name.replace('_', '-')}"
            if first.get(name) != value:
                raise InputError(f"process {jax.process_index()} has {option} than the first")
            if earlier.get(name, value) != value:
                found = f"{str(self.folder)!r} holds an unfinished run with {option}"
                remedy = "repeat that run's command, choose another --output, or delete the folder"
                raise InputError(f"{found} ({earlier[name]:.20}); {remedy}")

    def _recorded(self, settings: dict[str, str]) -> tuple[dict[str, str], str]:
        """The settings and the starting time of the run, which is a new one if none has saved."""
        path = self.folder / "settings.json"
        if not any(self.folder.glob("*/[0-9]*")):
            self.folder.mkdir(exist_ok=True)
            path.write_text(json.dumps(settings))
        started = time.strftime("%Y%m%d-%H%M%S", time.localtime(path.stat().st_mtime))
        return json.loads(path.read_text()), started

    def fit(
        self,
        name: str,
        model: Decoder,
        modes: Sequence[str],
        rate: float,
        batches: BatchMaker,
        *,
        index_only: bool = False,
        evaluate: Callable[[int, str], Metrics | None] = lambda step, mode: None,
    ) -> Curves:
        """Train `model` in place, with a step in each of `modes`. Records `evaluate`'s results."""
        arguments, steps, is_first = self.arguments, len(modes), jax.process_index() == 0
        batches = functools.lru_cache(maxsize=1)(batches)
        decay = {} if index_only else {"weight_decay": arguments.weight_decay}
        optimizer = models.make_optimizer(model, rate, steps, index_only=index_only, **decay)
        options = {"remat": command_line.REMAT[arguments.remat], "context_parallel": self.parallel}
        options["microbatches"] = arguments.microbatches
        # Hosts agree on a step at which to stop, so its number must go on rising between fits.
        offset, self._steps = self._steps, self._steps + steps

        with contextlib.ExitStack() as stack:
            seconds = arguments.checkpoint_seconds
            saver = resuming.Checkpoints(self.folder / name, model, optimizer, seconds)
            stack.callback(saver.close)
            curves: Curves = {"training": [], "held_out": []}
            if saved := saver.restore():
                curves = saved["curves"]
                print(f"Resuming {name} after step {len(curves['training'])}.", file=sys.stderr)
            done = len(curves["training"])
            if saver.was_preempted(range(offset + 1, offset + done + 1)):
                raise KeyboardInterrupt
            bar = tqdm(desc=name, unit="step", initial=done, total=steps, disable=not is_first)
            progress, stop = stack.enter_context(bar), stack.enter_context(_deferred_stop())
            if board := _board(self._logs / name):
                stack.callback(board.close)

            def record(kind: str, step: int, metrics: Metrics) -> None:
                curves[kind].append({"step": step, **metrics})
                for key in metrics if board else ():
                    board.add_scalar(f"{kind}/{key}", metrics[key], step)

            for step, mode in enumerate(modes[done:], start=done + 1):
                started, batch = time.perf_counter(), batches(step - 1)
                results = models.train_step(model, optimizer, batch, mode=mode, **options)
                if step < steps:
                    batches(step)  # is made while the devices work
                losses = {key: float(loss) for key, loss in results.items()}
                speed = batch.tokens.size / (time.perf_counter() - started)
                if not all(map(math.isfinite, losses.values())):
                    raise InputError(f"step {step} has {describe(losses)}; check weights and rates")
                record("training", step, losses | {"tokens_per_second": speed})
                progress.set_postfix_str(f"{describe(losses)}, {speed:,.0f} tokens/s", False)
                progress.update()
                if (metrics := evaluate(step, mode)) is not None:
                    record("held_out", step, metrics)
                    progress.write(f"{name}, step {step}, held out: {describe(metrics)}")
                now = (stopping := stop.is_set()) or step == steps
                if saver.save(offset + step, {"curves": curves}, now=now) or stopping:
                    progress.write(f"Saved step {step}; the same command resumes.", sys.stderr)
                    raise KeyboardInterrupt
        if stop.is_set():
            raise KeyboardInterrupt
        return curves

    def finish(self) -> None:
        """Delete the checkpoints. They are moved first, so that no run resumes from a part."""
        doomed = self.folder.with_name(f"{FOLDER}.deleting")
        for folder in (doomed, self.folder.with_name(data.CACHE)):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.rmtree(self.folder.rename(doomed))


def _board(folder: Path) -> Any:
    try:
        from tensorboard.summary import Writer
    except ModuleNotFoundError as error:
        return print(f"TensorBoard gets no log: {error}.", file=sys.stderr)
    return None if jax.process_index() else Writer(str(folder))


@contextlib.contextmanager
def _deferred_stop() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM lets the step end and be saved."""
    stop, is_alone = threading.Event(), jax.process_count() == 1
    # With several hosts JAX catches SIGTERM, and has them all stop at one step.
    numbers = (signal.SIGINT, signal.SIGTERM) if is_alone else (signal.SIGINT,)
    with contextlib.ExitStack() as restorer:

        def on_signal(*_: Any) -> None:
            stop.set() if is_alone else signal.raise_signal(signal.SIGTERM)
            restorer.close()

        for number in numbers:
            restorer.callback(signal.signal, number, signal.signal(number, on_signal))
        yield stop
