"""`python -m jax_msa check` and `compile`."""

import functools
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import jax_msa
from jax_msa.cli import COMMANDS, check, machine, main, shapes
from jax_msa.cuda import support
from jax_msa.cuda.runtime import cache, ffi
from tests.support.configurations import GROUP4

needs_compiler = pytest.mark.skipif(not cache.compiler_version(), reason="CuTeDSL is not installed")

TINY = shapes.Shape(4, 2, 2, head_size=64, index_size=64, block_size=8, top_k_blocks=3)
GROUP4_OPTIONS = ["--shape", "small", "--top-k-blocks", str(GROUP4.top_k_blocks)]

# Lowers what a user might run after `compile`, at other sizes and as if CuTeDSL were absent.
FILTER = {"estimate", "rescore", "rank_shortlist"}
WITHOUT_COMPILER = """
import sys
sys.modules["cutlass"] = None
import jax, jax.numpy as jnp, jax_msa
from jax_msa.cuda.runtime import cache
cache.compiler_version = lambda: None

def results(*operands, **extras):
    return jax_msa.sparse_attention(*operands, **extras, top_k_blocks=4, implementation="cuda")

def gradients(used):
    def loss(*operands, **extras):
        return sum(results(*operands, **extras)[i].sum() for i in used)
    return jax.grad(loss, range(5))

for batch, queries, keys in [(3, 1, 700), (1, 20, 9000), (2, 100, 100), (1, 2**20, 2**20)]:
    sizes = [(queries, 16), (keys, 2), (keys, 2), (queries, 4), (keys, 1)]
    operands = [jax.ShapeDtypeStruct((batch, *size, 128), jnp.bfloat16) for size in sizes]
    ids, sinks = jax.ShapeDtypeStruct((batch, keys), "int32"), jnp.zeros(16)
    for function in [results, gradients([0]), gradients([1]), gradients([0, 1])]:
        traced = jax.jit(function).trace(*operands, segment_ids=ids, sinks=sinks)
        assert "jax_msa_launch" in traced.lower(lowering_platforms=("cuda",)).as_text()
"""


def python(*arguments, cache_folder):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_MSA_ARCH": "sm_90a", "JAX_MSA_CACHE_DIR": cache_folder}
    settings["JAX_MSA_MATRIX"] = "wgmma"
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)


@pytest.mark.slow
@needs_compiler
def test_a_compiled_cache_serves_other_lengths_without_the_compiler(tmp_path):
    before = python("-c", WITHOUT_COMPILER, cache_folder=tmp_path)
    assert "python -m jax_msa compile" in before.stderr

    options = *GROUP4_OPTIONS, "--operations", "sparse_attention"
    compiled = python("-m", "jax_msa", "compile", *options, cache_folder=tmp_path)
    assert compiled.stdout == f"The kernels (sm_90a, wgmma) are in {tmp_path}\n", compiled.stderr

    after = python("-c", WITHOUT_COMPILER, cache_folder=tmp_path)
    assert after.returncode == 0, after.stderr


@needs_compiler
def test_quotes_in_the_temporary_folders_name_stay_text(monkeypatch, tmp_path):
    (folder := tmp_path / 'it\'s {a} "name"').mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    arguments = "-m", "jax_msa", "compile", "--operations", "select_blocks"
    result = python(*arguments, cache_folder=folder)
    assert result.returncode == 0, result.stderr
    kernels = {path.name.partition("-")[0] for path in folder.glob("*.cubin")}
    assert kernels == {"select", "merge_lists", "merge_candidates", *FILTER}


@needs_compiler
def test_compile_fails_if_the_cache_cannot_be_written(monkeypatch, capsys, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAX_MSA_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr(support, "architecture", lambda: "sm_90a")
    # A top-k that no other test uses, so that JAX has not traced it before.
    assert main(["compile", "--operations", "select_blocks", "--top-k-blocks", "2"]) == 2
    assert "error: jax_msa cannot store kernels" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "operations"),
    [
        (["bench", "m3-1M-attention"], ["block_sparse_attention", "select_blocks"]),
        (["check"], [each.operation for each in check.programs(TINY, "xla")]),
    ],
)
def test_compile_only_covers_what_the_command_runs(monkeypatch, arguments, operations):
    asked = []
    monkeypatch.setattr(support, "architecture", lambda: "sm_90a")
    monkeypatch.setattr(COMMANDS[arguments[0]], "fill_cache", asked.extend)
    assert main([*arguments, "--compile-only"]) == 0
    assert [(each.operation, each.implementation) for each in asked] == [
        (operation, "cuda") for operation in operations
    ]


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    "command", [["check", "--compile-only"], pytest.param(["compile"], marks=pytest.mark.long)]
)
def test_check_and_compile_reach_every_kernel(monkeypatch, command):
    from jax_msa.kernels.compiler import KERNELS

    launched = set()

    def record(programs):
        for program in programs:
            text = program.trace().lower(lowering_platforms=("cuda",)).as_text()
            launched.update(re.findall(r'kernel_name = "msa_(\w+)"', text))

    monkeypatch.setenv("JAX_MSA_ARCH", "sm_90a")
    monkeypatch.setattr(COMMANDS[command[0]], "fill_cache", record)
    # One kernel adds up the KV heads that share an index head.
    assert main([*command, *GROUP4_OPTIONS, "--kv-heads", "4", "--index-heads", "2"]) == 0
    beyond_check = FILTER if "check" in command else set()
    assert launched == set(KERNELS) - beyond_check  # The filter needs a very long sequence.


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("", [], "JAX_MSA_ARCH names no target"),
        ("sm_80", [], "use one of sm_90a"),
        ("sm_90a", ["--head-size", "96"], "need 64, 128 or 256"),
        ("sm_90a", ["--kv-heads", "3"], "divide"),
        ("sm_90a", ["--index-heads", "0"], "index_query"),
    ],
)
def test_compile_says_what_it_cannot_serve(monkeypatch, capsys, architecture, options, message):
    monkeypatch.setattr(support, "nvidia_gpu", lambda: None)
    monkeypatch.setenv("JAX_MSA_ARCH", architecture)
    assert main(["compile", *options]) == 2
    assert message in capsys.readouterr().err


def test_check_explains_a_machine_without_a_gpu(tmp_path):
    result = python("-m", "jax_msa", "check", cache_folder=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "implementation  xla, because JAX has no NVIDIA GPU" in result.stdout
    assert "nothing to compare" in result.stdout


def test_check_names_a_missing_launcher(monkeypatch, capsys):
    monkeypatch.setattr(machine, "gpu_obstacle", lambda: None)
    monkeypatch.setattr(check, "_facts", list)
    monkeypatch.setattr(ffi, "launcher_obstacle", "the launcher cannot be loaded")
    assert main(["check"]) == 2
    assert "error: the launcher cannot be loaded" in capsys.readouterr().err


@pytest.mark.gpu
def test_check_passes_on_the_kernels(capsys, pytestconfig):
    if pytestconfig.getoption("--compile-kernels"):
        assert main(["check", "--compile-only", *GROUP4_OPTIONS]) == 0
        pytest.skip("its kernels are compiled")
    assert main(["check", *GROUP4_OPTIONS]) == 0
    assert "All results agree" in capsys.readouterr().out


def test_check_accepts_rounding(capsys):
    assert check.report(check.programs(TINY, "xla")) == 0
    assert capsys.readouterr().out.count(" ok\n") == 1 + 7 + 7 + 7 + 1 + 1 + 7


@pytest.mark.parametrize(("token", "error"), [(1, 0.03), (700, 0.3 / np.sqrt(1.792))])
def test_check_judges_a_row_that_cancels_by_the_rows_at_its_place(token, error):
    """Rows have size 10 at the first 8 tokens and 1 after, so their mean square is 1.792."""
    expected = np.where(np.arange(1000) < 8, 10.0, 1.0).repeat(64).reshape(1, 1000, 64, 1)
    expected[0, token, 0] = 0
    found = expected.copy()
    found[0, token, 0] = 0.3
    assert check._worst_row_error(found, expected, np.arange(1000)) == pytest.approx(error, 0.01)


@pytest.mark.long
def test_check_accepts_the_rounding_of_a_long_document_s_first_tokens():
    """One head's query gradient nearly cancels there, and is off by 3.6% of the average row."""
    shape = shapes.SHAPES["m3"]._replace(head_size=64)
    assert check.report(check.programs(shape, "xla")[1:2]) == 0


@pytest.mark.parametrize("factor", [0, 1.3, np.nan])
@pytest.mark.parametrize(
    ("name", "token"),
    [("out", 5), ("d key", 5), ("d query", 5), ("d query", 108)],  # 108 ends the first document
)
def test_check_finds_one_wrong_row(monkeypatch, capsys, name, token, factor):
    by_name = check._by_name

    def spoil_the_implementation(gradients, results):
        arrays = by_name(gradients, results)
        if results["out"].dtype != np.float32:
            arrays[name][0, token, 1] *= factor
        return arrays

    monkeypatch.setattr(check, "_by_name", spoil_the_implementation)
    assert check.report(check.programs(TINY, "xla")[1:2]) == 1
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "MISMATCH" in line]
    assert name in line


@pytest.mark.parametrize("faulty", [False, True])
def test_check_compares_a_build_s_selection_with_the_default_s(monkeypatch, capsys, faulty):
    select_blocks = jax_msa.select_blocks

    @functools.wraps(select_blocks)
    def one_block_off_on_tcgen05(*arguments, **options):
        wrong = faulty and os.environ.get("JAX_MSA_MATRIX") == "tcgen05"
        return select_blocks(*arguments, **options).at[0, 50, 0, 0].add(int(wrong))

    monkeypatch.setenv("JAX_MSA_MATRIX", "tcgen05")
    monkeypatch.setattr(jax_msa, "select_blocks", one_block_off_on_tcgen05)
    assert check.report_builds(check.programs(TINY, "xla")[:1]) == int(faulty)
    assert ("MISMATCH" in capsys.readouterr().out) == faulty
