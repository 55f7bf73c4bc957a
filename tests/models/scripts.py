"""What the tests of the example scripts share."""

import inspect
import json
import signal
from pathlib import Path

from jax_msa import models

TEXT = Path(inspect.getfile(inspect))
SMALL = [f"--data={TEXT}", "--block-size=8", "--top-k-blocks=2", "--dtype=float32", "--held-out=2"]


def runs(output):
    """The curves of train.py, without their timings."""

    def untimed(record):
        return {name: value for name, value in record.items() if name != "tokens_per_second"}

    return json.loads((output / "curves.json").read_text(), object_hook=untimed)["runs"]


def interrupt_step(monkeypatch, number, action=lambda: signal.raise_signal(signal.SIGINT)):
    """Press Ctrl-C during that training step. The list gets each step's arguments."""
    steps, train_step = [], models.train_step

    def interrupted(*arguments, **keywords):
        steps.append((*arguments, keywords))
        if len(steps) == number:
            action()
        return train_step(*arguments, **keywords)

    monkeypatch.setattr(models, "train_step", interrupted)
    return steps
