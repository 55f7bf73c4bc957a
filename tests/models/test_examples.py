"""The example scripts, from end to end on tiny models."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import command_line
import context_parallel
import convert
import evaluate
import generate
import metrics
import train
from command_line import InputError
from jax_msa import is_index_parameter, models
from jax_msa.models import optimizer
from tests.models.checkpoints import LLAMA, arrays, write_checkpoint
from tests.models.scripts import SMALL, interrupt_step, runs
from tests.support.layer_cases import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*kernels")


@pytest.fixture
def training(tmp_path):
    """Options for a quick train.py."""
    config = LLAMA | {"num_hidden_layers": 1, "hidden_size": 32, "tie_word_embeddings": False}
    (tmp_path / "tiny.json").write_text(json.dumps(config))
    return [*SMALL, f"--config={tmp_path / 'tiny.json'}", "--length=64", "--batch=2"]


@pytest.mark.slow
def test_training_lowers_both_losses_and_saves_its_model(training, tmp_path, capsys):
    options = ["--steps=60", "--learning-rate=5e-3", "--compare-dense", "--rope-scaling=linear:2"]
    earlier = write_checkpoint(tmp_path / "model") / "model.safetensors"
    weights = earlier.read_bytes()
    (tmp_path / "model.1").mkdir()
    train.main([*training, *options, f"--output={tmp_path}"])
    assert (tmp_path / "model.2" / earlier.name).read_bytes() == weights
    sparse, dense = runs(tmp_path).values()
    for run in (sparse, dense):
        assert run["held_out"][-1]["step"] == 60
        assert run["held_out"][-1]["loss"] < run["held_out"][0]["loss"] - 1
    assert sparse["training"][-1]["index_loss"] < sparse["training"][0]["index_loss"] / 2
    assert sparse["held_out"][0]["mass_recall"] < sparse["held_out"][-1]["mass_recall"] < 1

    # Same seed, same tokens: until the warm-up ends, the two runs train the same model.
    assert_close(
        *([record["loss"] for record in run["training"][:12]] for run in (sparse, dense)), 1e-3
    )
    assert "tokens/s" in capsys.readouterr().err
    for name in ("curves.png", "selection.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
    assert models.from_pretrained(tmp_path / "model").blocks.attention.rope_scaling["factor"] == 2
    assert {path.name for path in tmp_path.glob(".*")} <= {".lock"}


@pytest.mark.slow
def test_a_mesh_gives_the_losses_of_one_device_across_a_stop(training, tmp_path, monkeypatch):
    if jax.device_count() < 4:
        pytest.skip("too few devices")
    options = [*training, "--steps=3", "--warmup-steps=0"]
    train.main([*options, f"--output={tmp_path / 'one'}"])
    options += ["--data-shards=2", "--sequence-shards=2", "--strategy=ring", f"--output={tmp_path}"]
    interrupt_step(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        context_parallel.main(options)
    context_parallel.main(options)
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-3), runs(tmp_path), runs(tmp_path / "one"))


@pytest.mark.slow
def test_conversion_resumes_and_saves_a_model_to_generate_and_evaluate(
    dense_folder, tmp_path, monkeypatch, capsys
):
    output = tmp_path / "converted model?"
    options = [*SMALL, f"--model={dense_folder}", "--length=128", "--warmup-steps=30"]
    steps = interrupt_step(monkeypatch, 12)
    with pytest.raises(KeyboardInterrupt):
        convert.main([*options, f"--output={output}"])
    convert.main([*options, f"--output={output}"])
    assert len(steps) == 30
    convert.main([*options, f"--output={tmp_path / 'tuned'}", "--fine-tune-steps=2"])
    with pytest.raises(InputError, match="already holds a model"):
        convert.main([*options, f"--output={output}"])

    resumed, whole = (
        json.loads((each / "report.json").read_text()) for each in (output, tmp_path / "tuned")
    )
    losses, expected = (
        [record["index_loss"] for record in report["training"]["warmup"]]
        for report in (resumed, whole)
    )
    assert losses == pytest.approx(expected, rel=1e-4)
    assert losses[-1] < losses[0] * 0.7
    results, tuned = resumed["held_out"], whole["held_out"]
    assert results["trained index"] == pytest.approx(tuned["trained index"], rel=1e-5)
    assert results["trained index"]["mass_recall"] > 2 * results["recent blocks"]["mass_recall"]
    assert tuned.keys() - results.keys() == {"fine-tuned"}
    before = arrays(models.from_pretrained(dense_folder))
    for folder in (output, tmp_path / "tuned"):
        after = arrays(models.from_pretrained(folder))
        changed = jax.tree.map(lambda a, b: bool((a != b).any()), before, after)
        for path, is_changed in jax.tree.leaves_with_path(changed):
            assert is_changed == (is_index_parameter(path) or folder != output), path

    capsys.readouterr()
    generate.main([str(output), "import", "--tokens=3", "--temperature=1"])
    assert len(capsys.readouterr().out) > len("import\n\n")
    sizes = ["--lengths", "400", "--depths=2", "--keys=1"]
    evaluate.main([str(output), *SMALL, *sizes, f"--output={tmp_path}"])
    dense, sparse, oracle = json.loads((tmp_path / "evaluation.json").read_text())["results"]
    assert dense["found"] == sparse["found"] == oracle["found"] == [0, 0]
    assert dense["perplexity"] != sparse["perplexity"]
    assert (tmp_path / "passkeys.png").read_bytes().startswith(b"\x89PNG")


def test_a_fact_that_dense_misses_makes_up_for_none_that_is_lost():
    found = {"dense": np.array([1, 1, 0, 0], bool), "sparse": np.array([1, 0, 1, 1], bool)}
    assert "finds 3 to dense's 2, and keeps 50.0% of" in metrics.kept(found)


@pytest.mark.slow
def test_lora_extends_across_a_stop_and_dense_is_measured_before_fine_tuning(
    dense_folder, tmp_path, monkeypatch
):
    options = [*SMALL, f"--model={dense_folder}", "--length=128", f"--output={tmp_path}"]
    options += ["--lora-rank=2", "--dense-steps=2", "--warmup-steps=2", "--fine-tune-steps=1"]
    steps, measured = interrupt_step(monkeypatch, 3), []

    def measure_retrieval(*_, modes, **__):
        measured.append((*modes, len(steps)))
        return {mode: np.ones(3, bool) for mode in modes}

    monkeypatch.setattr(models, "measure_retrieval", measure_retrieval)
    with pytest.raises(KeyboardInterrupt):
        convert.main(options)
    convert.main(options)
    assert [keywords["mode"] for *_, keywords in steps] == [
        *["dense"] * 2,
        *["warmup"] * 2,
        "sparse",
    ]
    assert measured == [("dense", 4), ("sparse", 5)]
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["retrieval"] == {"dense": 3, "sparse": 3}
    assert models.from_pretrained(tmp_path).index_is_trained


def test_evaluation_needs_an_answer_within_its_length(model, tmp_path):
    models.save_pretrained(model, tmp_path / "model")
    chat = [{"role": "user", "content": "why " * 200}, {"role": "assistant", "content": "yes"}]
    (data := tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': chat})}\n" * 3)
    options = [f"--data={data}", "--lengths=400", f"--output={tmp_path / 'out'}"]
    with pytest.raises(InputError, match="an answer within 400 tokens"):
        evaluate.main([str(tmp_path / "model"), *options])


@pytest.mark.slow
def test_a_conversion_that_version_0_2_began_goes_on(dense_folder, tmp_path, monkeypatch):
    """Its index heads were as wide as the attention's, and its optimiser was Adam."""
    options = [*SMALL, f"--model={dense_folder}", "--length=128", f"--output={tmp_path}"]
    steps = interrupt_step(monkeypatch, 2)
    with monkeypatch.context() as earlier, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        earlier.setattr(convert, "is_format_2", lambda _: True)
        earlier.setattr(optimizer, "_muon_for_matrices", optax.scale_by_adam)
        convert.main([*options, "--warmup-steps=3"])
    settings = json.loads((path := tmp_path / ".checkpoints" / "settings.json").read_text())
    path.write_text(json.dumps({k: v for k, v in settings.items() if k != "dense_steps"}))
    convert.main([*options, "--warmup-steps=3"])
    attention = models.from_pretrained(tmp_path).blocks.attention
    assert (len(steps), attention.index_head_dim) == (3, attention.head_dim)


@pytest.mark.parametrize("name", ["lr[3]", "a\\b", "a**b", "a\udcff"])
@pytest.mark.parametrize("script", [convert, train])
def test_a_folder_that_orbax_cannot_use_is_refused_at_once(script, name, tmp_path):
    with pytest.raises(InputError, match="Orbax cannot save in"):
        script.main([f"--output={tmp_path / name}"])
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["missing", "", "missing/a.jsonl"])
def test_missing_data_is_named_before_the_model_is_read(name, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        convert.main([f"--model={tmp_path}", f"--data={name}"])
    assert f"{name!r} does not exist" in capsys.readouterr().err


@pytest.mark.parametrize("length", [1, 2**24 + 1])
@pytest.mark.parametrize("script", [convert, train, evaluate])
def test_a_length_that_attention_cannot_take_is_refused_at_once(script, length, capsys):
    with pytest.raises(SystemExit):
        script.main([f"--length={length}"])
    assert "must be from 2 to 2**24 tokens" in capsys.readouterr().err


def test_evaluation_keeps_within_the_model_s_context_or_says_so(tmp_path, capsys):
    """The sizes are those of SmolLM2 under a GPU's defaults."""
    write_checkpoint(tmp_path, LLAMA | {"max_position_embeddings": 8192})
    for kind, expected in ((None, [8192]), ("linear", [8192, 16_384]), ("yarn", [8192, 16_384])):
        scaling = kind and {"rope_type": kind, "factor": 2.0}
        model = models.from_pretrained(tmp_path, rope_scaling=scaling, index_branch=False)
        assert evaluate.default_lengths(model, 16 * 128) == expected
        command_line.warn_past_context(model, expected[-1])
        assert not capsys.readouterr().err
        command_line.warn_past_context(model, expected[-1] + 1)
        assert f"context of {expected[-1]:,}" in capsys.readouterr().err


def test_a_model_that_gives_nan_is_not_saved(dense_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(convert.metrics, "loss", lambda *_: {"loss": np.nan})
    with pytest.raises(InputError, match="perplexity is nan for 'dense'"):
        convert.main([*SMALL, f"--model={dense_folder}", f"--output={tmp_path}"])
    assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        (generate, ["a\udcff"], "not valid UTF-8"),
        (generate, [""], "at least one token"),
        (generate, ["a", "--top-p=2"], "top_p"),
        (generate, ["a", "--rope-scaling=other:2"], "other"),
        (evaluate, [], "run convert.py"),
    ],
)
def test_scripts_name_what_they_cannot_use(script, options, message, dense_folder):
    with pytest.raises((InputError, models.CheckpointError), match=message):
        script.main([str(dense_folder), *options])


@pytest.mark.parametrize(
    ("option", "message"),
    [("--sequence-shards=64", "needs 64 devices"), ("--length=1001", "multiple of")],
)
def test_a_mesh_that_does_not_fit_is_refused(option, message, tmp_path):
    if jax.device_count() < 2:
        pytest.skip("too few devices")
    with pytest.raises(InputError, match=message):
        context_parallel.main([option, f"--output={tmp_path}"])


@pytest.mark.slow
def test_an_empty_folder_gets_one_line(tmp_path):
    """In a fresh process, so the script must also simulate its own devices."""
    command = [sys.executable, context_parallel.__file__, "--data", str(tmp_path)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "1 data shard(s) and 4 of sequence" in result.stdout
    assert result.stderr.splitlines()[-1].startswith("error: cannot tokenise")
    assert "Traceback" not in result.stderr
