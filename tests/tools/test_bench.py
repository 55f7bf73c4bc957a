"""`python -m jax_msa bench`, at sizes that a CPU can run, and the plot of its results."""

import json

import jax
import numpy as np
import pytest

import plot_lengths
from jax_msa.cli import bench, cases, inputs, machine, main, measure, programs, shapes
from jax_msa.cli.cases import Case
from jax_msa.cuda import support

TINY = shapes.Shape(4, 2, 2, head_size=16, index_size=16, block_size=4, top_k_blocks=4)


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    """Adds a shape that needs no GPU, and hides the GPU if there is one."""
    monkeypatch.setitem(shapes.SHAPES, "tiny", TINY)
    monkeypatch.setattr(support, "nvidia_gpu", lambda: None)
    monkeypatch.setattr(measure, "_LEAST_SECONDS", 0)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.75")


def run(capsys, *arguments):
    status = main(["bench", *arguments, "--json", "-"])
    return status, [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_variants_differ_from_the_step_as_named():
    def lowered(variant):
        return Case("tiny", 256, variant).program("xla").trace().lower().as_text()

    step = lowered("")
    for variant, sign in [("fp8", "f8E4M3FN"), ("donated", "tf.aliasing_output")]:
        assert sign in lowered(variant)
        assert sign not in step
    assert Case("tiny", 256, "deterministic").program("xla").deterministic


def test_each_kind_of_case_runs(capsys):
    variants = "donated", "attention", "select", "select-fp8", "select-packed", "random", "pool"
    names = [Case("tiny", 256, variant).name for variant in variants]
    status, rows = run(capsys, *names)
    assert [(row["case"], row["failures"]) for row in rows] == [(name, {}) for name in names]
    assert status == 0
    rows = {row["variant"]: row for row in rows}
    for row in rows.values():
        assert len(row["times_ms"]) == 3
        assert row["ms"] == np.median(row["times_ms"])
        assert 0 < row["workspace_gib"] < row["total_gib"]
    assert rows["pool"]["relative_time"] == rows["pool"]["ms"] / rows["random"]["ms"]
    assert 0.8 < rows["select-fp8"]["recall"] < 1


def test_failures_cost_no_other_figure(capsys, monkeypatch, tmp_path):
    """With a GPU pretended, cuDNN and the profiler both fail; so does a shape with odd heads."""
    monkeypatch.setattr(support, "nvidia_gpu", object)
    monkeypatch.setattr(machine, "gpu_obstacle", lambda: "this is a test")
    monkeypatch.setattr(programs, "dense_attention", None)
    monkeypatch.setattr(measure, "profile", lambda _: jax.profiler.ProfileData.from_text_proto(""))
    monkeypatch.setitem(shapes.SHAPES, "odd", TINY._replace(kv_heads=3))
    path = tmp_path / "results.jsonl"
    path.write_text('{"earlier": "run"}\n')

    assert main(["bench", "odd-256", "tiny-256", "--json", str(path)]) == 1
    earlier, odd, row = map(json.loads, path.read_text().splitlines())
    assert earlier == {"earlier": "run"}
    assert "case" in odd["failures"]
    assert list(row["failures"]) == ["cuDNN", "profiler"]
    table = capsys.readouterr().out
    assert f" {row['ms']:.2f} " in table
    assert "profiler failed: RuntimeError: the trace holds no GPU kernels" in table


def test_dense_attention_is_timed_once_and_within_its_limit(capsys, monkeypatch):
    dense = programs.dense_attention
    monkeypatch.setattr(support, "nvidia_gpu", object)
    monkeypatch.setattr(machine, "gpu_obstacle", lambda: "this is a test")
    monkeypatch.setattr(
        programs,
        "dense_attention",
        lambda query, key, value: dense(query, key, value, implementation="xla"),
    )
    names = "tiny-256", "tiny-256-warmup", "tiny-256-select"
    _, (step, warmup, select) = run(capsys, *names, "--no-stages")
    assert step["dense_ms"] == warmup["dense_ms"]
    assert step["speedup"] == step["dense_ms"] / step["ms"]
    assert "dense_ms" not in select
    _, (step,) = run(capsys, "tiny-256", "--no-stages", "--dense-limit", "255")
    assert "dense_ms" not in step


def test_a_decoding_row_is_for_one_step_and_can_list_its_kernels(capsys, monkeypatch):
    dense = programs.dense_attention
    monkeypatch.setattr(support, "nvidia_gpu", object)
    monkeypatch.setattr(machine, "gpu_obstacle", lambda: "this is a test")
    monkeypatch.setattr(
        programs,
        "dense_attention",
        lambda query, key, value: dense(query, key, value, implementation="xla"),
    )
    monkeypatch.setattr(measure, "milliseconds", lambda prepare, *_: prepare()() and [8.0])
    monkeypatch.setattr(measure, "profile", lambda _: gpu_trace())
    assert main(["bench", "tiny-2x256-decode4-drifting", "--kernels", "--dense-limit", "4"]) == 0
    row, _, *kernels = (line.split() for line in capsys.readouterr().out.splitlines()[2:])
    assert row[:4] == ["tiny-2x256-decode4-drifting", "2.00", "2.00", "1.00"]  # 4 steps in 8 ms
    assert kernels[0] == ["1.00", "0.5", "backward"]
    assert kernels[-1] == ["1.00", "0.25", "xla:", "fusion_3"]


def test_a_slow_baseline_is_timed_once():
    calls = []
    assert len(measure.milliseconds(lambda: lambda: calls.append(1), 3, most_seconds=1e-12)) == 1
    assert len(calls) == 2


def gpu_trace():
    kernels = ["kernel_msa_backward_Map_0", "msa_index_backward_1", "msa_backward", "fusion_3"]
    names = "".join(
        f'event_metadata {{ key: {i} value {{ id: {i} name: "{name}" }} }}'
        for i, name in enumerate(kernels, 1)
    )
    events = "".join(
        f"events {{ metadata_id: {i} duration_ps: {i}000000000 }}" for i in range(1, 5)
    )
    return jax.profiler.ProfileData.from_text_proto(f"""
        planes {{ name: "/host:CPU" {names} lines {{ name: "Stream" {events} }} }}
        planes {{ name: "/device:GPU:0" {names}
            lines {{ name: "Stream #13(Compute)" {events} }} lines {{ name: "XLA Ops" {events} }} }}
    """)


def test_stages_sum_gpu_events_by_kernel_name():
    trace = gpu_trace()
    assert measure.stages(trace) == {
        "stages_ms": {"backward": 4, "index_backward": 2, "xla": 4},
        "xla_kernels_ms": {"fusion_3": 4},
        "launches": {"backward": 2, "index_backward": 1, "xla": 1, "fusion_3": 1},
    }
    assert measure.stages(trace, steps=4)["stages_ms"]["backward"] == 1


def test_a_profile_can_be_read():
    trace = measure.profile(lambda: jax.numpy.ones(3).block_until_ready())
    assert "/host:CPU" in [plane.name for plane in trace.planes]


@pytest.mark.parametrize(
    ("name", "floor_ms"), [("m3-8K", 2.2), ("m3-128K", 49), ("small-32K", 3.2), ("small-1M", 788)]
)
def test_useful_flops_give_the_known_floors(name, floor_ms):
    (case,) = cases.parse([name])
    at_798_tflops = cases.useful_flops(case.program("cuda")) / 798e9
    assert round(at_798_tflops, 1 if floor_ms < 10 else 0) == floor_ms


def test_inputs_need_no_large_temporary():
    generator = inputs._normal.lower(0, (1, 2**20, 64, 128), jax.numpy.bfloat16).compile()
    memory = generator.memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes / 16


def test_skewed_selections_keep_the_number_of_blocks():
    def selection(variant):
        return np.asarray(cases.given_arrays(Case("tiny", 256, variant), "xla")["block_indices"][0])

    random, first, recent, pool = map(selection, ["random", "first", "recent", "pool"])
    for blocks in (first, recent, pool):
        np.testing.assert_array_equal(blocks >= 0, random >= 0)
        np.testing.assert_array_equal(blocks.max(axis=-1), random.max(axis=-1))
        assert (np.diff(blocks)[blocks[..., 1:] >= 0] > 0).all()
    assert (first[..., 0] == 0).all()
    assert recent[-1].tolist() == [[60, 61, 62, 63]] * 2
    assert set(pool[128:, :, :-1].flat) == set(range(32))


def test_packed_documents_fill_the_sequence():
    lengths = inputs.document_lengths(2**17)
    assert (sum(lengths), min(lengths), max(lengths)) == (2**17, 100, 60_000)
    assert [sum(inputs.document_lengths(total)) for total in (1, 101, 256)] == [1, 101, 256]


def test_recall_leaves_out_the_own_block():
    exact = np.array([[[[0, 2, 5, 9]], [[0, -1, -1, -1]]]])
    found = np.array([[[[0, 3, 4, 9]], [[0, -1, -1, -1]]]])
    assert bench.recall(found, exact) == pytest.approx(1 / 3)


def test_groups_name_each_case_once():
    names = [case.name for case in cases.parse(["m3-131072", "all", "lengths"])]
    assert names[0] == "m3-128K"
    assert len(names) == len(set(names))
    assert {"m3-1M-donated", "m3-32K-warmup", "small-1K"} <= set(names)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["m4-8K"], "'m4-8K' is not a case"),
        (["m3-8K-fast"], "a variant of gradient"),
        (["m3"], "'m3' is not a case"),
        (["m3-0"], "a length from 1 to 16M"),
        (["m3-8K-recorded"], "pass --recorded"),
        (["m3-0x8K"], "is not a"),
        (["m3-1000-ring8"], "a multiple of 16"),
        (["m3-1K-prefill4K"], "longer than its 4096 queries"),
        (["m3-8G"], "'8G' is not a length"),
        (["--repeats", "0"], "must be at least 1"),
        (["--implementation", "cuda"], "JAX has no NVIDIA GPU"),
        (["--json", "/"], "Is a directory"),
    ],
)
def test_bad_arguments_fail_before_anything_is_timed(capsys, arguments, message):
    assert main(["bench", *arguments]) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert not output.out


def test_the_plot_shows_the_latest_step_of_each_length(tmp_path):
    def line(length, variant="", **figures):
        row = {"shape": "m3", "length": length, "variant": variant, "device": "GPU", "build": "a"}
        return json.dumps(row | figures) + "\n"

    path = tmp_path / "results.jsonl"
    path.write_text(
        line(2048, ms=9)
        + line(1024, ms=1, dense_ms=3)
        + line(2048, ms=2)
        + line(2048, "select", ms=7)
        + line(4096)
    )
    (panel,) = plot_lengths.draw(plot_lengths.read_steps([path])).axes
    assert [curve.get_xydata().tolist() for curve in panel.lines] == [
        [[1024, 3]],
        [[1024, 1], [2048, 2]],
    ]

    path.write_text(line(1024, ms=1) + line(2048, ms=2, build="b"))
    with pytest.raises(ValueError, match=r"several setups: GPU \(a\), GPU \(b\)"):
        plot_lengths.read_steps([path])
