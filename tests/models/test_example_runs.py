"""How the training scripts stop, resume and keep their files. Steps and measurements are stubs."""

import json
import logging
import os
import resource
import sys

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import nnx

import command_line
import convert
import loop
import metrics
import plots
import train
from command_line import InputError
from jax_msa import is_index_parameter, models
from tests.models.checkpoints import LLAMA, write_checkpoint
from tests.models.scripts import interrupt_step, runs

LOSSES = {"loss": 2.0, "index_loss": 3.0}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    model = models.from_config(LLAMA, tokenizer=models.Tokenizer.of_bytes(), block_size=4)
    models.save_pretrained(model, folder := tmp_path_factory.mktemp("converted"))
    return folder


@pytest.fixture
def command(converted, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "train_step", lambda *_, **__: LOSSES)
    monkeypatch.setattr(metrics, "loss_and_recall", lambda *_: {"loss": 1.0})
    monkeypatch.setattr(metrics, "selection", lambda *_: None)
    for name in ("save_selection", "save_curves"):
        monkeypatch.setattr(plots, name, lambda path, *_: path.touch())
    np.save(data := tmp_path / "a.npy", np.arange(1000) % 256)
    paths = [f"--model={converted}", f"--data={data}", f"--output={tmp_path / 'run'}"]
    return [*paths, "--length=32", "--held-out=1", "--steps=4"]


def test_a_run_resumes_only_with_its_own_settings_data_and_weights(
    command, converted, tmp_path, monkeypatch
):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    steps = interrupt_step(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        train.main(command)

    models.save_pretrained(models.from_pretrained(converted), copy := tmp_path / "copy")
    weights = safetensors.numpy.load_file(path := copy / "model.safetensors")
    weights["model.embed_tokens.weight"][[0, 1]] = weights["model.embed_tokens.weight"][[1, 0]]
    original = path.read_bytes()
    safetensors.numpy.save_file(weights, path)
    np.save(data := tmp_path / "b.npy", np.arange(1000) % 255)
    for name, value in {"seed": 1, "data": data, "model": copy}.items():
        with pytest.raises(InputError, match=f"unfinished run with another --{name}"):
            train.main([*command, f"--{name}={value}"])

    path.write_bytes(original)
    train.main([*command, f"--model={copy}", "--remat=selection"])
    assert len({batch.tokens.tobytes() for _, _, batch, _ in steps}) == len(steps) == 4
    assert {keywords["mode"] for *_, keywords in steps} == {"sparse"}
    (log,) = (tmp_path / "run/tensorboard").glob("*/sparse")
    events = [event for file in log.iterdir() for event in EventFileLoader(str(file)).Load()]
    logged = [(event.step, value.tag) for event in events for value in event.summary.value]
    assert sorted(step for step, tag in logged if tag == "training/index_loss") == [1, 2, 3, 4]


def test_a_second_run_is_kept_out_and_a_later_one_keeps_the_first_s_results(
    command, tmp_path, monkeypatch, capsys
):
    def second_run():
        with pytest.raises(InputError, match="another run is using"):
            train.main([*command, "--seed=1"])

    interrupt_step(monkeypatch, 1, second_run)
    train.main(command)
    monkeypatch.setitem(sys.modules, "tensorboard.summary", None)
    train.main([*command, "--steps=3"])
    assert "TensorBoard gets no log" in capsys.readouterr().err
    for folder, steps in (("run/model.1", 4), ("run", 3)):
        assert len(runs(tmp_path / folder)["sparse"]["training"]) == steps
        assert (tmp_path / folder / "curves.png").exists()


def test_an_empty_model_name_starts_no_new_model(command):
    with pytest.raises(models.CheckpointError, match="is no folder"):
        train.main([*command, "--model="])


@pytest.mark.parametrize("limit", [2_000, 14_000], ids=["tokenising", "checkpoint"])
def test_a_full_disk_gives_a_message(limit, command, monkeypatch, caplog):
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    monkeypatch.setattr(logging.getLogger("absl"), "filters", [])
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    with open(os.devnull, "w") as nowhere:  # pytest's own files are held to the limit too
        monkeypatch.setattr(sys, "stdout", nowhere)
        monkeypatch.setattr(sys, "stderr", nowhere)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, earlier[1]))
        try:
            with pytest.raises(SystemExit, match=r"error: cannot .*too large"):
                command_line.run(lambda: train.main(command))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, earlier)
            monkeypatch.setattr(sys, "stderr", sys.__stderr__)
    assert not any(record.exc_info for record in caplog.records)


@pytest.mark.parametrize("index_only", [False, True])
def test_a_checkpoint_of_version_0_2_opens(index_only, command, converted, tmp_path, monkeypatch):
    """It holds a list of the trained parameters, and then of this optimiser's arrays."""
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(lambda step: 1.0))
    apart = optax.partition(
        {True: adam, False: adam}, lambda tree: jax.tree.map_with_path(is_index_parameter, tree)
    )
    model = models.from_pretrained(converted)
    trained = is_index_parameter if index_only else nnx.Param
    state = nnx.state(model, trained), nnx.state(nnx.Optimizer(model, apart, wrt=trained))
    saved = {
        path: np.full(array.shape, number, array.dtype)
        for number, (path, array) in enumerate(jax.tree.leaves_with_path(state))
    }
    curves = {"training": [{"step": 1, **LOSSES}], "held_out": []}
    progress = {"curves": curves, "rng": np.random.default_rng(0).bit_generator.state}
    items = {
        "arrays": ocp.args.StandardSave(list(saved.values())),
        "progress": ocp.args.JsonSave(progress),
    }
    folder = tmp_path / "run" / loop.FOLDER
    with ocp.CheckpointManager(folder / "fit") as manager:
        manager.save(1, args=ocp.args.Composite(**items))
    settings = {"steps": "4", "data": "0" * 64, "text_field": "text"}
    for source in ("model", "config"):
        (folder / "settings.json").write_text(json.dumps(settings | {source: "other{}"}))
        with pytest.raises(InputError, match="another --model"):
            loop.Run(train.parse_arguments(command), model, None, rows=1)
    (folder / "settings.json").write_text(json.dumps(settings | {"model": f"{converted}{{}}"}))

    steps = interrupt_step(monkeypatch, 0)
    run = loop.Run(train.parse_arguments(command), model, None, rows=1)
    run.fit("fit", model, ["sparse"] * 2, 1e-3, run.batches, index_only=index_only)
    ((_, optimizer, *_),) = steps
    found = jax.tree.leaves_with_path((nnx.state(model, trained), nnx.state(optimizer)))
    np.testing.assert_equal({path: np.asarray(array) for path, array in found}, saved)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--microbatches=3"], "--batch must be a multiple of 3"),
        (["--warmup-steps=5"], "more than the 4 steps"),
        (["--process-id=0"], "cannot join the other hosts"),
        (["--model={dense}"], "run convert.py"),
    ],
)
def test_bad_input_stops_before_any_step(options, message, command, dense_folder, monkeypatch):
    steps = interrupt_step(monkeypatch, 0)
    with pytest.raises(InputError, match=message):
        train.main([*command, *(each.format(dense=dense_folder) for each in options)])
    assert not steps


def test_conversion_does_not_replace_a_model(tmp_path):
    with pytest.raises(InputError, match="already holds a model"):
        convert.main([f"--model={write_checkpoint(tmp_path)}", f"--output={tmp_path}"])
