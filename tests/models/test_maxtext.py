"""The MaxText example, in MaxText's own trainer.

These run where MAXTEXT_PYTHON names a Python with MaxText, as in `.ci/run maxtext`.
"""

import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from flax import nnx

from jax_msa import is_index_parameter, models
from tests.support import ROOT

PYTHON = os.environ.get("MAXTEXT_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="MAXTEXT_PYTHON names no Python with MaxText")

EXAMPLE = (ROOT / "examples/train_in_maxtext.py",)
WITH_LOGITS = (ROOT / "tests/models/maxtext_logits.py",)
MAXTEXT_ALONE = "-m", "maxtext.trainers.pre_train.train"
AS_A_HOST = """
import jax, runpy
jax.config.update("jax_num_cpu_devices", 1)
address = "127.0.0.1:{port}"
jax.distributed.initialize(
    address, 2, {rank}, cluster_detection_method="deactivate", coordinator_bind_address=address
)
runpy.run_module("train_in_maxtext", run_name="__main__")
"""
TINY_RUN = """
    run_name=test steps=6 dataset_type=synthetic max_target_length=128 packing=false
    per_device_batch_size=1 dtype=float32 attention=dot_product sharding_tolerance=1
    learning_rate=1e-2 warmup_steps_fraction=0 indexer_loss_scaling_factor=1
    async_checkpointing=false log_config=false enable_tensorboard=false
"""
NO_CLOUD = """
    hardware=cpu skip_jax_distributed_system=true enable_goodput_recording=false
    monitor_goodput=false monitor_step_time_deviation=false
"""
TINY_MODEL = (  # in MaxText's words
    *("base_emb_dim=64", "base_mlp_dim=128", "base_num_decoder_layers=2", "vocab_size=256"),
    *("base_num_query_heads=4", "base_num_kv_heads=2", "head_dim=16"),
)
EXPERTS = """
    decoder_block=qwen3_moe use_qk_norm=true num_experts=2 num_experts_per_tok=1
    base_moe_mlp_dim=128 sparse_matmul=false megablox=false scan_layers=false
"""
CONFIG = {  # in transformers'
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": None,
}
SELECTION = "--block_size=16", "--top_k_blocks=3"
SPARSE = "indexer_sparse_training=true"
BY_SEQUENCE = "ici_fsdp_parallelism=1", "ici_context_parallelism=2"
IN_THE_LAYER = "context_parallel_load_balance=false", "context_parallel_attention_load_balance=true"
YARN = "rope_type=yarn", "rope_factor=4", "original_max_position_embeddings=32"
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
ENVIRONMENT = {
    "DECOUPLE_GCLOUD": "TRUE",  # MaxText then uses no cloud service.
    "HF_HUB_OFFLINE": "1",
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "2",
    "PYTHONPATH": f"{ROOT}:{ROOT / 'examples'}",
}

TOKENS = np.random.default_rng(0).integers(256, size=(2, 128), dtype=np.int32)
SEGMENT_IDS = np.int32([[1] * 128, [1] * 37 + [2] * 91])
POSITIONS = np.int32([range(128), [*range(37), *range(91)]])


def train(folder, *arguments, script=EXAMPLE):
    """The first and the last step's metrics."""
    folder.mkdir(exist_ok=True)
    np.save(folder / "batch.npy", [TOKENS, POSITIONS, SEGMENT_IDS])
    metrics = folder / "metrics.jsonl"
    paths = {"base_output_directory": folder, "metrics_file": metrics}
    paths["jax_cache_dir"] = os.environ.get("JAX_COMPILATION_CACHE_DIR", folder.parent / "cache")
    command = [PYTHON, *script, *TINY_RUN.split(), *NO_CLOUD.split(), *arguments]
    command += [f"{name}={path}" for name, path in paths.items()]
    result = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-5000:]
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    return steps[0], steps[-1]


def write_model(folder, config, **options):
    """No weight is left at 0 or 1, where a misplaced one would not show."""
    tokenizer = models.Tokenizer.of_bytes()
    model = models.from_config(CONFIG | config, tokenizer=tokenizer, **options)
    noise = np.random.default_rng(0).normal
    model = jax.tree.map(lambda x: x + np.float32(noise(0, 0.1, x.shape)), model)
    models.save_pretrained(model, folder)
    return folder


def parameters(folder, kind=..., **options):
    return nnx.to_pure_dict(nnx.state(models.from_pretrained(folder, **options), kind))


def assert_same(found, expected):
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.parametrize(
    ("config", "options", "arguments"),
    [
        pytest.param(
            {"model_type": "llama", "rope_scaling": LLAMA3, "attention_bias": True},
            {},
            (*BY_SEQUENCE, "shard_mode=explicit"),
            id="llama",
        ),
        pytest.param(
            {"model_type": "mistral", "rms_norm_eps": 1e-2},
            {"index_head_dim": 32, "index_rotary_dim": 8, "num_index_heads": 4, "init_blocks": 1},
            (*BY_SEQUENCE, "context_parallel_load_balance=false"),
            id="mistral",
        ),
        pytest.param(
            {"model_type": "qwen2"},
            {"num_index_key_heads": 2},
            (*BY_SEQUENCE, *IN_THE_LAYER, "attention=flash"),
            id="qwen2",
        ),
        pytest.param(
            {"model_type": "qwen3", "tie_word_embeddings": True, "rope_theta": 1e6},
            {},
            (*BY_SEQUENCE, *YARN, "rope_attention_scaling=true"),
            id="qwen3",
        ),
    ],
)
def test_the_saved_model_has_the_logits_that_maxtext_computes(tmp_path, config, options, arguments):
    start = write_model(tmp_path / "start", config, block_size=16, top_k_blocks=3, **options)
    flags = f"--model={start}", f"--save={tmp_path / 'end'}"
    first, last = train(tmp_path, *flags, SPARSE, *arguments, script=WITH_LOGITS)
    assert last["learning/lm_loss"] < first["learning/lm_loss"] / 2

    model = models.from_pretrained(tmp_path / "end")
    model.embedding.embedding[...] = jax.lax.reduce_precision(model.embedding.embedding[...], 8, 7)
    expected = np.load(tmp_path / "logits.npy")
    np.testing.assert_allclose(model(TOKENS, segment_ids=SEGMENT_IDS)[0], expected, atol=1e-4)
    assert abs(model(TOKENS, segment_ids=SEGMENT_IDS, mode="dense")[0] - expected).max() > 0.1
    assert bool(model.blocks.attention.rope_scaling) == (config["model_type"] in ("llama", "qwen3"))
    assert_same(model.tokenizer.encode("ab"), models.Tokenizer.of_bytes().encode("ab"))


def test_a_dense_model_is_warmed_up_under_tensor_parallelism(tmp_path):
    dense = write_model(tmp_path / "dense", {"model_type": "llama"}, index_branch=False)
    warm, again = tmp_path / "warm", tmp_path / "again"
    warm_up = f"--model={dense}", *SELECTION, "--index_head_dim=24", "ici_tensor_parallelism=2"
    with pytest.raises(AssertionError, match="is dense; warm it up first"):
        train(tmp_path / "run", *warm_up, SPARSE)
    first, last = train(tmp_path / "run", *warm_up, f"--save={warm}")
    assert 0 < last["learning/indexer_loss"] < 0.9 * first["learning/indexer_loss"]
    others = nnx.Not(is_index_parameter)
    assert_same(parameters(warm, others), parameters(dense, others))
    layer = models.from_pretrained(warm).blocks.attention
    assert (layer.top_k_blocks, layer.index_head_dim) == (3, 24)

    train(tmp_path / "run", *warm_up, f"--save={again}", "--save_only", "steps=100")
    assert_same(parameters(again), parameters(warm))


@pytest.mark.parametrize("is_dense", [False, True], ids=["converted", "dense"])
def test_a_run_that_learns_nothing_returns_what_from_pretrained_loads(tmp_path, is_dense):
    start = write_model(tmp_path / "start", {"model_type": "qwen3"}, index_branch=not is_dense)
    flags = f"--model={start}", f"--save={tmp_path / 'end'}"
    train(tmp_path / "run", *flags, "learning_rate=0", "steps=1")
    assert_same(parameters(tmp_path / "end"), parameters(start))


def test_a_run_resumes_from_its_own_checkpoint(tmp_path):
    start = write_model(tmp_path / "start", {"model_type": "qwen3"})
    common = f"--model={start}", *SELECTION, SPARSE, "learning_rate_schedule_steps=6"
    common += ("gradient_accumulation_steps=2",)
    _, expected = train(tmp_path / "whole", *common)
    train(tmp_path / "parts", *common, "steps=3")
    (tmp_path / "parts/metrics.jsonl").unlink()
    first, found = train(tmp_path / "parts", *common)
    assert first["step"] == 3
    assert found["learning/loss"] == pytest.approx(expected["learning/loss"], rel=1e-5)


def test_two_hosts_save_the_model_that_one_does(tmp_path):
    start = write_model(tmp_path / "start", {"model_type": "llama"}, block_size=16, top_k_blocks=3)
    common = f"--model={start}", SPARSE, *BY_SEQUENCE, "opt_type=sgd", "steps=2"
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]

    def host(rank):
        script = "-c", AS_A_HOST.format(port=port, rank=rank)
        return train(tmp_path / "hosts", *common, f"--save={tmp_path / 'two'}", script=script)

    with ThreadPoolExecutor(2) as pool:
        (_, found), _ = pool.map(host, range(2))
    _, expected = train(tmp_path / "host", *common, f"--save={tmp_path / 'one'}")
    assert found["learning/loss"] == pytest.approx(expected["learning/loss"], rel=1e-5)
    saved = parameters(tmp_path / "two"), parameters(tmp_path / "one")
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-6), *saved)


def after(folder, step=5):
    return f"load_parameters_path={folder}/test/checkpoints/{step}/items"


def test_maxtexts_own_llama_is_warmed_up_and_then_trained_sparse(tmp_path):
    llama, dense, warm = ("decoder_block=llama2", *TINY_MODEL), tmp_path / "dense", tmp_path / "up"
    untrained, _ = train(dense, *llama, script=MAXTEXT_ALONE)
    cold, _ = train(warm, *llama, after(dense))
    first, _ = train(tmp_path / "sparse", *llama, *SELECTION, SPARSE, after(warm))
    assert first["learning/lm_loss"] < untrained["learning/lm_loss"] / 2
    assert first["learning/indexer_loss"] < 0.9 * cold["learning/indexer_loss"]
    with pytest.raises(AssertionError, match="index_key/kernel': missing"):
        train(tmp_path / "no warm-up", *llama, SPARSE, after(dense))


def test_maxtexts_own_checkpoint_gets_the_starting_index_with_its_rope(tmp_path):
    """With one head and its norms, the starting index is the attention itself, and has no loss."""
    model = *TINY_MODEL, "base_num_query_heads=1", "base_num_kv_heads=1", *EXPERTS.split()
    train(tmp_path / "dense", *model, script=MAXTEXT_ALONE)
    for name, rope in {
        "linear": ["rope_linear_scaling_factor=4"],
        "llama3": ["rope_type=llama3.1"],
        "yarn": [*YARN, "rope_attention_scaling=true"],
    }.items():
        warm_up = "--index_head_dim=16", after(tmp_path / "dense"), "steps=1"
        first, _ = train(tmp_path / name, *model, *rope, *warm_up)
        assert abs(first["learning/indexer_loss"]) < 1e-6, name
    # The default index is wider, and a checkpoint keeps its own.
    assert train(tmp_path / "yarn", *model, *rope, "steps=2")[1]["step"] == 1
    train(tmp_path / "sparse", *model, *rope, SPARSE, after(tmp_path / "yarn", 1), "steps=1")
