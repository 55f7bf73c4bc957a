"""The model class for lm-evaluation-harness, through the harness and beside its own class."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.models.checkpoints import LLAMA, SELECTION, logits, write_checkpoint

lm_eval = pytest.importorskip("lm_eval")
TaskManager = pytest.importorskip("lm_eval.tasks").TaskManager
harness = pytest.importorskip("jax_msa.models.harness")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:requests longer")]

TEXTS = ["The café is", "A long street runs from the station down to the old " * 2, "One "]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": ["open", "x"],
        "doc_to_target": 0,
    },
    "whole": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "write": {"output_type": "generate_until", "doc_to_target": "text"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = LLAMA | {"max_position_embeddings": 48, "eos_token_id": ord("$")}
    folder = write_checkpoint(tmp_path_factory.mktemp("harness"), config)
    (folder / "texts.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in TEXTS))
    return folder


def task(folder, name, until=()):
    data = {"data_files": {"test": str(folder / "texts.jsonl")}, "cache_dir": str(folder / "cache")}
    shared = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    if name == "write":
        shared["generation_kwargs"] = {"until": list(until), "max_gen_toks": 12}
    return shared | {"doc_to_text": "text"} | TASKS[name]


def responses(model, tasks, **keywords):
    manager = TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(
        model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **keywords
    )
    return {
        name: [each["filtered_resps"] for each in samples]
        for name, samples in results["samples"].items()
    }


@pytest.mark.parametrize("chat", [False, pytest.param(True, marks=pytest.mark.long)])
def test_dense_mode_answers_as_the_harness_s_transformers_class(folder, chat):
    pytest.importorskip("torch")
    from lm_eval.models.huggingface import HFLM

    theirs = HFLM(str(folder), device="cpu", dtype="float32")
    ours = harness.HarnessModel(folder, mode="dense", batch_size="2", **SELECTION)
    whole = responses(theirs, [task(folder, "write")], apply_chat_template=chat)["write"]
    stop = next(each for (text,) in whole for each in text[2:] if each.isascii())
    found, expected = (
        responses(model, [task(folder, name, [stop]) for name in TASKS], apply_chat_template=chat)
        for model in (ours, theirs)
    )
    assert found["write"] == expected["write"] != whole
    for name in ("choose", "whole"):
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4)


def test_a_converted_model_is_scored_sparse(model):
    tokens = np.random.default_rng(0).integers(256, size=(2, 32), dtype=np.int32)
    sparse = np.asarray(logits(model, tokens))[0, 30]
    requests = [
        (None, tokens[0, :31].tolist(), [each]) for each in np.argsort(-sparse)[:2].tolist()
    ]
    (best, is_best), (second, is_second) = harness.HarnessModel(model)._loglikelihood_tokens(
        requests
    )
    expected = np.sort(sparse)[:-3:-1] - np.logaddexp.reduce(sparse)
    np.testing.assert_allclose([best, second], expected, rtol=1e-4)
    assert (is_best, is_second) == (True, False)
    with pytest.raises(TypeError, match="batch_size must be an int"):
        harness.HarnessModel(model, batch_size="auto")


def test_each_repeat_of_a_sampled_request_gets_its_own_answer(model):
    settings = {"until": [], "max_gen_toks": 8, "do_sample": True, "temperature": 5.0}
    request = lm_eval.api.instance.Instance("generate_until", {}, ("One ", settings), 0)
    np.random.seed(0)
    # For a task's `repeats`, the harness passes one object several times.
    answers = harness.HarnessModel(model, max_length=48).generate_until([request] * 3)
    assert len(set(answers)) == 3


@pytest.mark.long
def test_the_command(folder, tmp_path):
    (tmp_path / "choose.yaml").write_text(json.dumps(task(folder, "choose")))
    command = [sys.executable, "-m", "jax_msa.models.harness", "--model", "jax_msa"]
    command += ["--model_args", f"pretrained={folder},top_k_blocks=8", "--tasks", "choose"]
    subprocess.run([*command, "--include_path", tmp_path, "--output_path", tmp_path], check=True)
    (path,) = tmp_path.rglob("results*.json")
    results = json.loads(path.read_text())
    assert 0 <= results["results"]["choose"]["acc,none"] <= 1
    assert results["config"]["attention_mode"] == "dense"  # The index is untrained.
