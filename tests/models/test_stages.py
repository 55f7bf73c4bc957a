"""Runs the commands of docs/stages.md on a tiny model."""

import importlib
import json
import re
import shlex
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_msa import is_index_parameter, models
from tests.models.checkpoints import LLAMA, arrays, write_checkpoint
from tests.models.scripts import SMALL, TEXT, interrupt_step, runs
from tests.support import ROOT

# These follow the page's options, and so replace them.
TINY = {
    "runs/converted": [*SMALL[1:], "--model=dense", "--length=64", "--warmup-steps=2"],
    "runs/long": ["--length=64", "--steps=2", "--held-out=1"],
    "runs/chat": ["--length=64", "--held-out=1", "--learning-rate=1e-2"],
    "evaluate": ["--lengths=400", "--depths=1", "--keys=1", "--held-out=1"],
    "generate": ["--tokens=2"],
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*kernels")
def test_each_stage_trains_what_the_page_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(Path("dense"), LLAMA | {"max_position_embeddings": 128})
    Path("texts").mkdir()
    shutil.copy(TEXT, "texts")
    turns = [[("user", f"{n}?"), ("assistant", "yes")] for n in range(40)]
    chats = [[{"role": role, "content": text} for role, text in chat] for chat in turns]
    Path("chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))

    steps = interrupt_step(monkeypatch, 0)
    page = (ROOT / "docs/stages.md").read_text().replace("\\\n", "")
    commands = re.findall(r"^python examples/(\w+)\.py (.*)", page, re.MULTILINE)
    assert len(commands) == len(TINY)
    for script, line in commands:
        options = shlex.split(line)
        tiny = TINY.get(script) or TINY[options[-1]]
        importlib.import_module(script).main([*options, *tiny])

    modes = [(keywords["mode"], keywords["microbatches"]) for *_, keywords in steps]
    assert modes == [("warmup", 1)] * 2 + [("sparse", 2)] * 2 + [("sparse", 1)] * 19
    answers = np.concatenate([batch.targets[batch.mask] for _, _, batch, _ in steps[4:]])
    assert bytes(answers.tolist()) == b"yes$" * 37 * 2  # Three conversations are held out.
    first, *_, last = runs(Path("runs/chat"))["sparse"]["held_out"]
    assert last["loss"] < first["loss"] - 1

    long, chat = (models.from_pretrained(f"runs/{name}/model") for name in ("long", "chat"))
    assert chat.blocks.attention.rope_scaling["factor"] == 2
    changed = jax.tree.map(lambda a, b: bool((a != b).any()), arrays(long), arrays(chat))
    for path, is_changed in jax.tree.leaves_with_path(changed):
        assert is_changed == (is_index_parameter(path) or path[-1].key == "kernel"), path
