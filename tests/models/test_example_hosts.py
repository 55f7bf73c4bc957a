"""The training scripts in two real processes, which meet on the loopback interface."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import convert
import metrics
import train
from jax_msa import ContextParallel, models
from tests.models.checkpoints import LLAMA, arrays
from tests.models.scripts import SMALL, interrupt_step, runs
from tests.support.layer_cases import assert_close

on_cpu = pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="the hosts use CPUs")

# Runs a script, with the fault that FAULT names.
PROGRAM = """
import importlib, os, signal, sys, time
import command_line, metrics
from jax_msa import models

def preempt_in(name):
    def preempted(*arguments, function=getattr(models, name), **keywords):
        setattr(models, name, function)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(2)  # The steps are so short that the run could end before the notice spreads.
        return function(*arguments, **keywords)

    setattr(models, name, preempted)

def kill_at_commit(event, arguments):
    if event == "os.rename" and os.path.basename(arguments[1]).isdigit():
        os.kill(os.getpid(), signal.SIGKILL)

if (fault := os.environ["FAULT"]) == "commit":  # These steps are wrong, and must leave no trace.
    sys.addaudithook(kill_at_commit)
    models.train_step = metrics.loss_and_recall = lambda *_, **__: {"loss": 0.0}
elif fault:
    preempt_in(fault)
command_line.run(lambda: importlib.import_module(sys.argv[1]).main(sys.argv[2:]))
"""


def launch(launcher, rank, port):
    """The options and the variables that start process `rank` of two."""
    if launcher == "coordinator":
        return [f"--coordinator=127.0.0.1:{port}", "--processes=2", f"--process-id={rank}"], {}
    variables = {"JAX_COORDINATOR_PORT": port, "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    if launcher == "slurm":
        step = {
            "JOB_ID": 1,
            "STEP_NODELIST": "127.0.0.1",
            "NTASKS": 2,
            "PROCID": rank,
            "LOCALID": 0,
        }
        return [], variables | {f"SLURM_{name}": value for name, value in step.items()}
    world = {"SIZE": 2, "RANK": rank, "LOCAL_RANK": 0}
    variables["OMPI_MCA_orte_hnp_uri"] = "4096.0;tcp://127.0.0.1:1"
    return [], variables | {f"OMPI_COMM_WORLD_{name}": value for name, value in world.items()}


@pytest.fixture
def on_two_hosts(tmp_path):
    """Gives each process's exit status and output."""

    def run(script, options, launcher="coordinator", *, second=(), faults=("", ""), gpu=False):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        # A proxy would be handed the processes' calls to each other.
        shared = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        shared |= {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_NUM_CPU_DEVICES": "1"}
        shared |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
        # Processes with different NCCL_HOSTIDs may share one GPU.
        nccl = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "JAX_LOCAL_DEVICE_IDS": "0"}
        shared |= nccl if gpu else {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        logs, processes = [tmp_path / f"{rank}.log" for rank in range(2)], []
        with contextlib.ExitStack() as stack:
            for rank, log in enumerate(logs):
                # pytest shows it after a timeout too, and `late_loads` searches it.
                stack.callback(lambda log=log: print(log.read_text(), file=sys.stderr))
                flags, variables = launch(launcher, rank, port)
                variables |= {"FAULT": faults[rank], "NCCL_HOSTID": f"host{rank}"}
                command = [
                    "-c",
                    PROGRAM,
                    script.__name__,
                    *options,
                    *flags,
                    *(second if rank else ()),
                ]
                process = subprocess.Popen(
                    [sys.executable, *command],
                    env=shared | {name: str(value) for name, value in variables.items()},
                    stdout=stack.enter_context(log.open("w")),
                    stderr=subprocess.STDOUT,
                )
                processes.append(stack.enter_context(process))
                stack.callback(process.kill)
            if processes[0].wait(300) == -signal.SIGKILL:
                processes[1].kill()  # as a launcher does
            processes[1].wait(30)
        return [each.returncode for each in processes], [log.read_text() for log in logs]

    return run


def assert_same_training(start, found, expected, tolerance):
    """The two models differ by a small part of what training changed."""
    start, found, expected = (
        ravel_pytree(arrays(models.from_pretrained(each)))[0] for each in (start, found, expected)
    )
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected - start)


@pytest.fixture
def options(tmp_path):
    """For train.py, on a model in `start`."""
    model = models.from_config(LLAMA | {"num_hidden_layers": 1}, block_size=8, top_k_blocks=2)
    models.save_pretrained(model, tmp_path / "start")
    np.save(data := tmp_path / "a.npy", np.random.default_rng(0).integers(40, size=(50, 23)))
    paths = [f"--model={tmp_path / 'start'}", f"--data={data}", f"--output={tmp_path / 'two'}"]
    return [*paths, "--length=32", "--held-out=1", "--steps=9", "--checkpoint-seconds=0"]


@pytest.mark.slow
@on_cpu
def test_two_hosts_that_are_preempted_and_killed_end_as_one(on_two_hosts, options, tmp_path):
    options.append("--learning-rate=1e-3")
    train.main([*options, f"--output={tmp_path / 'one'}"])

    statuses, logs = on_two_hosts(train, options, "slurm", faults=("", "train_step"))
    assert statuses == [130, 130], logs
    assert "the same command resumes" in logs[0]
    statuses, logs = on_two_hosts(train, options, "ompi", faults=("commit", "commit"))
    assert statuses[0] == -signal.SIGKILL, logs
    statuses, logs = on_two_hosts(train, options)
    assert statuses == [0, 0], logs
    assert all("Resuming sparse" in log for log in logs)
    assert ["Saved model/" in log for log in logs] == [True, False]

    found, expected = (runs(tmp_path / name) for name in ("two", "one"))
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-4), found, expected)
    assert_same_training(*(tmp_path / name for name in ("start", "two/model", "one/model")), 1e-3)


@pytest.mark.long
@on_cpu
def test_a_preemption_while_two_hosts_resume_stops_them(on_two_hosts, options, monkeypatch):
    interrupt_step(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        train.main([*options, "--data-shards=2"])
    statuses, logs = on_two_hosts(train, options, faults=("from_pretrained", ""))
    assert statuses == [130, 130], logs
    assert all("Resuming sparse after step 3" in log for log in logs), logs


@pytest.mark.slow
def test_bad_input_on_one_host_stops_both_with_its_cause(on_two_hosts, tmp_path):
    options = [f"--output={tmp_path / 'run'}"]
    statuses, logs = on_two_hosts(train, options, second=["--length=1"])
    assert statuses == [2, 2], logs
    assert all("must be from 2 to 2**24" in log and "Traceback" not in log for log in logs), logs


@pytest.mark.long
def test_hosts_with_different_settings_do_not_train(on_two_hosts, dense_folder, tmp_path):
    options = [*SMALL, f"--model={dense_folder}", f"--output={tmp_path / 'run'}"]
    statuses, logs = on_two_hosts(convert, options, second=["--warmup-rate=1"])
    assert statuses == [1, 1], logs
    assert all("error: process 1 has another --warmup-rate" in log for log in logs), logs


@pytest.mark.long
@on_cpu
def test_two_hosts_convert_as_one_process(on_two_hosts, dense_folder, tmp_path):
    options = [*SMALL, f"--model={dense_folder}", "--length=128", "--batch=1", "--warmup-steps=3"]
    options += ["--fine-tune-steps=2", "--lora-rank=2"]
    convert.main([*options, f"--output={tmp_path / 'one'}"])
    options += ["--sequence-shards=2", "--strategy=ring", f"--output={tmp_path / 'two'}"]
    statuses, logs = on_two_hosts(convert, options)
    assert statuses == [0, 0], logs
    found, expected = (
        json.loads((tmp_path / name / "report.json").read_text()) for name in ("two", "one")
    )
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-3), found["held_out"], expected["held_out"])
    assert_same_training(dense_folder, tmp_path / "two", tmp_path / "one", 1e-3)


def compile_kernels(folder, length):
    """Tracing a program compiles its kernels."""
    batch = models.Batch(*np.zeros((4, 1, length), np.int32))
    with jax.set_mesh(jax.make_mesh((2,), ("sequence",), devices=jax.devices()[:2])):
        model = models.from_pretrained(folder, implementation="cuda")
        optimizer = models.make_optimizer(model, 1e-3, 1)
        metrics._inspect.trace(model, batch)
        for mode in ("warmup", "sparse"):
            for split in (None, ContextParallel("sequence", "ring", "zigzag")):
                models.train_step.trace(model, optimizer, batch, mode=mode, context_parallel=split)


@pytest.mark.gpu
def test_two_hosts_train_on_the_kernels_as_one_process(on_two_hosts, tmp_path, pytestconfig):
    config = LLAMA | {"hidden_size": 128, "num_attention_heads": 4, "head_dim": 128}
    models.save_pretrained(models.from_config(config, dtype="bfloat16"), tmp_path / "start")
    if pytestconfig.getoption("--compile-kernels"):
        compile_kernels(tmp_path / "start", 8192)
        pytest.skip("its kernels are compiled")
    np.save(data := tmp_path / "a.npy", np.random.default_rng(0).integers(40, size=(20, 5003)))
    options = [f"--model={tmp_path / 'start'}", f"--data={data}", "--length=8192", "--held-out=1"]
    options += ["--dtype=bfloat16", "--batch=1", "--steps=4", "--warmup-steps=1"]
    options += ["--learning-rate=1e-3"]
    train.main([*options, f"--output={tmp_path / 'one'}"])
    options += ["--sequence-shards=2", "--strategy=ring", f"--output={tmp_path / 'two'}"]
    statuses, logs = on_two_hosts(train, options, gpu=True)
    assert statuses == [0, 0], "\n".join(logs)
    assert not any("jnp implementation" in log for log in logs), logs
    found, expected = (runs(tmp_path / name)["sparse"]["training"] for name in ("two", "one"))
    assert found[-1]["loss"] < found[0]["loss"]
    jax.tree.map(lambda a, b: assert_close(a, b, 0.03), found, expected)
    assert_same_training(*(tmp_path / name for name in ("start", "two/model", "one/model")), 0.3)
