"""The MaxText example, in MaxText's own trainer. It runs only if asked; see docs/maxtext.md."""

import json
import os
import subprocess

import pytest

from tests.support import ROOT

PYTHON = os.environ.get("MAXTEXT_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="MAXTEXT_PYTHON names no Python with MaxText")

EXAMPLE = ROOT / "examples/train_in_maxtext.py", "--block_size=16", "--top_k_blocks=3"
MAXTEXT_ALONE = "-m", "maxtext.trainers.pre_train.train"
TINY_RUN = """
    run_name=test steps=6 dataset_type=synthetic
    base_emb_dim=64 base_mlp_dim=128 base_num_decoder_layers=2 vocab_size=256
    base_num_query_heads=4 base_num_kv_heads=2 head_dim=16 max_target_length=128
    per_device_batch_size=1 dtype=float32 attention=dot_product
    learning_rate=1e-2 warmup_steps_fraction=0 indexer_loss_scaling_factor=1
    hardware=cpu skip_jax_distributed_system=true enable_checkpointing=false
    enable_tensorboard=false enable_goodput_recording=false monitor_goodput=false
"""
ENVIRONMENT = {
    "DECOUPLE_GCLOUD": "TRUE",  # MaxText then uses no cloud service.
    "HF_HUB_OFFLINE": "1",
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "2",
    "PYTHONPATH": str(ROOT),
}


def train(folder, *arguments, script=EXAMPLE):
    """The first and the last step's metrics."""
    folder.mkdir(exist_ok=True)
    metrics = folder / "metrics.jsonl"
    paths = {"base_output_directory": folder, "jax_cache_dir": folder, "metrics_file": metrics}
    command = [PYTHON, *script, *TINY_RUN.split(), *arguments]
    command += [f"{name}={path}" for name, path in paths.items()]
    result = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-5000:]
    first, *_, last = map(json.loads, metrics.read_text().splitlines())
    return first, last


def test_sparse_training_lowers_both_losses_under_fsdp(tmp_path):
    first, last = train(
        tmp_path, "decoder_block=qwen3", "use_qk_norm=true", "indexer_sparse_training=true"
    )
    assert last["learning/lm_loss"] < first["learning/lm_loss"] / 2
    assert 0 < last["learning/indexer_loss"] < 0.9 * first["learning/indexer_loss"]


def test_the_warm_up_lowers_the_index_loss_under_tensor_parallelism(tmp_path):
    first, last = train(
        tmp_path,
        "decoder_block=llama2",
        "ici_tensor_parallelism=2",
        "sharding_tolerance=0.2",
        'trainable_parameters_mask=[".*indexer.*"]',
    )
    assert 0 < last["learning/indexer_loss"] < 0.9 * first["learning/indexer_loss"]


def test_a_dense_checkpoint_is_warmed_up_and_then_trained_sparse(tmp_path):
    saving = "decoder_block=llama2", "enable_checkpointing=true", "async_checkpointing=false"

    def after(run):
        return *saving, f"load_parameters_path={tmp_path}/{run}/test/checkpoints/5/items"

    untrained, _ = train(tmp_path / "dense", *saving, script=MAXTEXT_ALONE)
    cold, _ = train(tmp_path / "warm", *after("dense"), 'trainable_parameters_mask=[".*indexer.*"]')
    first, _ = train(tmp_path / "sparse", *after("warm"), "indexer_sparse_training=true")
    assert first["learning/lm_loss"] < untrained["learning/lm_loss"] / 2
    assert first["learning/indexer_loss"] < 0.9 * cold["learning/indexer_loss"]
    with pytest.raises(AssertionError, match="index_key/kernel': missing"):
        train(tmp_path / "no warm-up", *after("dense"), "indexer_sparse_training=true")


def test_context_parallelism_gives_the_losses_of_data_parallelism(tmp_path):
    sparse = "decoder_block=llama2", "indexer_sparse_training=true", "packing=false"
    by_sequence = "ici_fsdp_parallelism=1", "ici_context_parallelism=2"
    _, expected = train(tmp_path / "batch", *sparse)
    _, actual = train(tmp_path / "sequence", *sparse, *by_sequence)
    for name in "learning/lm_loss", "learning/indexer_loss":
        assert actual[name] == pytest.approx(expected[name], rel=1e-3)
