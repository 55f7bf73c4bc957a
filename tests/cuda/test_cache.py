"""The on-disk cache of compiled kernels."""

import errno
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import pytest

import jax_msa
from jax_msa.cuda import support
from jax_msa.cuda.runtime import cache, sources

IMAGE = bytes(range(256)) * 4096


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "kernel [cache]"
    monkeypatch.setenv("JAX_MSA_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def fresh_process(monkeypatch):
    """Looks up a kernel as a new process would, and returns it with the number of builds."""

    def look_up(identity="sources", compiler="4.9.0+cu12", image=IMAGE):
        monkeypatch.setattr(cache, "_loaded", {})
        monkeypatch.setattr(cache, "compiler_version", lambda: compiler)
        build = Mock(return_value=image)
        return cache.cubin("msa_example", identity, build), build.call_count

    return look_up


def test_a_kernel_compiles_once_with_a_log_line(fresh_process, folder, caplog):
    assert fresh_process() == (IMAGE, 1)
    assert fresh_process() == (IMAGE, 0)
    assert caplog.messages == [f"jax_msa: compiling the kernel msa_example into {folder}"]


def test_a_process_remembers_its_kernels(fresh_process, folder):
    fresh_process()
    (entry,) = folder.iterdir()
    entry.unlink()
    assert cache.cubin("msa_example", "sources", Mock(side_effect=AssertionError)) == IMAGE


@pytest.mark.parametrize("change", [{"identity": "edited"}, {"compiler": "4.9.1+cu12"}])
def test_other_sources_or_another_compiler_build_anew(fresh_process, change):
    fresh_process()
    assert fresh_process(**change, image=b"new") == (b"new", 1)
    assert fresh_process() == (IMAGE, 0)


def forget_sources():
    sources.digest.cache_clear()
    sources._import_compiler.cache_clear()
    jax.clear_caches()


@pytest.fixture
def edit_sources(tmp_path, monkeypatch):
    """Edits a copy of the kernels' sources, which stands for them."""
    if cache.compiler_version() is None:
        pytest.skip("needs CuTeDSL")
    monkeypatch.setattr(sources, "FOLDER", shutil.copytree(sources.FOLDER, tmp_path / "sources"))
    monkeypatch.setattr(support, "architecture", lambda: "sm_90a")
    forget_sources()
    yield lambda: next(sources.FOLDER.glob("*/ranking.py")).write_text("edited")
    forget_sources()


def trace_selection(count):
    operand = jax.ShapeDtypeStruct((1, 512, 1, 64), jnp.bfloat16)
    options = {"top_k_blocks": count, "block_size": 64, "implementation": "cuda"}
    jax.eval_shape(lambda x: jax_msa.select_blocks(x, x, **options), operand)


def test_an_edit_of_the_kernels_sources_builds_anew(edit_sources, folder):
    trace_selection(2)
    edit_sources()
    forget_sources()
    trace_selection(2)
    assert len(list(folder.iterdir())) == 2


def test_an_edit_in_mid_run_is_not_cached_as_the_old_sources(edit_sources, folder):
    trace_selection(2)
    forget_sources()
    trace_selection(2)  # A hit, which imports nothing.
    edit_sources()
    with pytest.raises(RuntimeError, match=r"changed while this process ran.*Restart"):
        trace_selection(3)
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize(
    ("name", "matters"),
    [("DEBUG", True), ("LINEINFO", True), ("COMPILER_OPT", True), ("LOG_LEVEL", False)],
)
def test_settings_that_change_a_cubin_change_its_key(monkeypatch, name, matters):
    before = sources._read_digest()
    monkeypatch.setenv(f"CUTE_DSL_{name}", "1")
    assert (sources._read_digest() != before) == matters


@pytest.mark.parametrize(("driver", "toolkit"), [(12, "cu12"), (13, "cu13"), (None, "cu13")])
def test_the_key_names_the_toolkit_that_cutedsl_will_choose(monkeypatch, driver, toolkit):
    monkeypatch.setattr(cache.metadata, "version", lambda package: "4.9.0")
    monkeypatch.setattr(cache, "_driver_major", lambda: driver)
    assert cache.compiler_version.__wrapped__() == f"4.9.0+{toolkit}"


@pytest.mark.skipif(cache.compiler_version() is None, reason="needs CuTeDSL")
def test_kernels_compile_where_another_library_enabled_tvm_ffi(folder):
    program = f"from {__name__} import trace_selection; trace_selection(2)"
    environment = os.environ | {"CUTE_DSL_ENABLE_TVM_FFI": "1", "JAX_MSA_ARCH": "sm_90a"}
    subprocess.run(
        [sys.executable, "-c", program], env=environment, cwd=Path(__file__).parents[2], check=True
    )
    assert any(path.name.startswith("select-") for path in folder.iterdir())


def test_a_filled_cache_needs_no_compiler(fresh_process):
    fresh_process()
    assert fresh_process(compiler=None) == (IMAGE, 0)
    with pytest.raises(cache.MissingKernelError, match=r"msa_example.*python -m jax_msa compile"):
        fresh_process(identity="edited", compiler=None)


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda old: old[:1000], lambda old: old[:500] + b"?" + old[501:]],
    ids=["empty", "truncated", "altered"],
)
def test_a_damaged_entry_is_rebuilt(fresh_process, folder, damage):
    fresh_process()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    with pytest.raises(cache.MissingKernelError):
        fresh_process(compiler=None)
    assert fresh_process() == (IMAGE, 1)
    assert fresh_process() == (IMAGE, 0)


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES, errno.ENOSPC])
def test_a_failed_write_warns_and_leaves_nothing(fresh_process, folder, monkeypatch, code):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise OSError(code, errno.errorcode[code])

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.warns(cache.CacheWarning, match=f"{errno.errorcode[code]}.*JAX_MSA_CACHE_DIR"):
        assert fresh_process() == (IMAGE, 1)
    assert not list(folder.iterdir())


def test_a_folder_that_cannot_be_made_warns(fresh_process, folder):
    folder.write_text("a file is in the way")
    with pytest.warns(cache.CacheWarning):
        assert fresh_process() == (IMAGE, 1)


def test_threads_share_one_build(monkeypatch):
    monkeypatch.setattr(cache, "compiler_version", lambda: "4.9.0")
    build = Mock(side_effect=lambda: time.sleep(0.05) or IMAGE)
    with ThreadPoolExecutor(8) as pool:
        images = list(pool.map(lambda _: cache.cubin("msa_example", "sources", build), range(8)))
    assert images == [IMAGE] * 8
    assert build.call_count == 1


def fill(barrier):
    cache.compiler_version = lambda: "4.9.0+cu12"

    def build():
        barrier.wait(timeout=120)  # all have missed, and now write at once
        return IMAGE

    for identity in "abcdefgh":
        assert cache.cubin("msa_example", identity, build) == IMAGE


def test_eight_processes_fill_one_empty_cache(fresh_process, folder):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jax_msa", "pytest"])
    barrier = context.Barrier(8)
    processes = [context.Process(target=fill, args=(barrier,)) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    assert len(list(folder.iterdir())) == 8
    assert [fresh_process(identity) for identity in "abcdefgh"] == [(IMAGE, 0)] * 8


def test_the_default_folder_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("JAX_MSA_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.directory() == tmp_path / "jax_msa"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.directory() == Path.home() / ".cache" / "jax_msa"
