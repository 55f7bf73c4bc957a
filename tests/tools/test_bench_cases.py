"""What the benchmark's cases are: their names, programs and inputs."""

import jax
import numpy as np
import pytest

from jax_msa.cli import cases, inputs, main, programs, shapes
from jax_msa.cli.cases import Case

TINY = shapes.Shape(4, 2, 2, head_size=16, index_size=16, block_size=4, top_k_blocks=4)
RECORDING = np.arange(300 * 2 * 4, dtype=np.int16).reshape(300, 2, 4) % 7 - 1


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "tiny", TINY)


def program(name):
    (case,) = cases.parse([name])
    return case.program("xla")


def test_names_read_back():
    assert cases.parse(["qwen-0.6b-32x2K-gradient-drifting"]) == [
        Case("qwen-0.6b", 2048, "gradient-drifting", 32)
    ]
    everything = cases.parse(["all"], with_recorded=True)
    assert cases.parse(case.name for case in everything) == everything
    assert cases.parse(["all"]) == [case for case in everything if "recorded" not in case.name]


@pytest.mark.parametrize(
    ("name", "gradients", "results"),
    [
        ("tiny-2x64-gradient", 5, {"out"}),
        ("tiny-64-gradient-recorded", 5, {"out", "block_indices"}),
        ("tiny-64-forward-drifting", 0, {"out"}),
        ("tiny-64-ring8", 5, {"out", "index_loss"}),
        ("tiny-2x256-decode-fp8", 0, {"out"}),
    ],
)
def test_what_a_case_returns(name, gradients, results):
    returned = program(name).trace().out_info
    assert (len(returned[0]), set(returned[1])) == (gradients, results)


def test_decoding_ends_with_the_last_tokens_of_the_cache():
    """The step before nudges the queries, which may change a selection here and there."""
    case = Case("tiny", 128, "decode4", 2)
    decoding = case.program("xla")
    assert decoding.steps == 2
    assert cases.given_arrays(case, "xla")["query_offset"].tolist() == [120, 120]
    operands, _ = decoding.random_inputs()
    out = programs.compiled(decoding)(operands, {}, cases.given_arrays(case, "xla"))[1]["out"]
    last = {name: x[:, -4:] if "query" in name else x for name, x in operands.items()}
    single = programs.Program("sparse_attention", TINY, 128, "xla", batch=2, queries=4)
    expected = jax.jit(single._forward)(last, {})["out"]
    assert np.median(np.abs(np.float32(out) - np.float32(expected))) < 0.01


def test_drifting_index_queries_select_as_trained_models_do():
    """Among the 512 blocks that a token halfway through 128K sees, with the own block forced."""
    kind = jax.ShapeDtypeStruct((1, 256, 2, 128), np.float32)
    queries = np.asarray(inputs.normal_arrays({"index_query": kind}, True)["index_query"])[0]
    assert queries.var() == pytest.approx(1, abs=0.1)
    keys = np.random.default_rng(0).standard_normal((128, 512 * 128), np.float32)
    scores = (queries.swapaxes(0, 1).reshape(-1, 128) @ keys).reshape(-1, 512, 128).max(axis=-1)
    best = np.argsort(-scores)[:, :15]
    for tile, distinct in [(4, 23), (8, 26), (16, 31)]:
        counts = [1 + len(np.unique(ids)) for ids in best.reshape(-1, tile * 15)]
        assert np.mean(counts) == pytest.approx(distinct, abs=1.5)


@pytest.mark.parametrize(
    ("save", "blocks"),
    [(np.savez, RECORDING), (np.savez_compressed, RECORDING[None].astype(">i8"))],
)
def test_a_recording_serves_with_its_first_tokens(tmp_path, save, blocks):
    save(tmp_path / "a b.npz", blocks=blocks, other=1)
    recording = inputs.read_recording(str(tmp_path / "a b.npz"))
    given = cases.given_arrays(Case("tiny", 256, "recorded", 2), "xla", recording)
    np.testing.assert_array_equal(given["block_indices"], [RECORDING[:256]] * 2)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (None, "not a readable .npz"),
        ({"arr_0": RECORDING}, "holds the arrays ['arr_0'], and none named 'blocks'"),
        ({"blocks": RECORDING * 1.0}, "must be integers"),
        ({"blocks": RECORDING[:100]}, "needs [256, 2, 4] or more tokens"),
        ({"blocks": RECORDING.swapaxes(0, 1)}, "have shape [2, 300, 4]"),
    ],
)
def test_a_wrong_recording_is_refused_before_anything_is_timed(capsys, tmp_path, arrays, message):
    path = tmp_path / "blocks.npz"
    if arrays:
        np.savez(path, **arrays)
    else:
        path.write_text("1,2,3")
    assert main(["bench", "tiny-256", "tiny-256-recorded", "--recorded", str(path)]) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert not output.out


def test_useful_work_follows_the_case():
    def flops(name):
        return cases.useful_flops(program(name))

    assert flops("m3-8K-recorded") == flops("m3-8K-gradient") == flops("m3-8K-ring8")
    assert flops("m3-3x8K") == 3 * flops("m3-8K")
    assert 7 * flops("m3-8K-forward") == 2 * flops("m3-8K-attention")
    assert flops("m3-2K-select") == 0 < flops("m3-4K-select")
    one_token = 2 * 128 * (4 * 2**17 + 2 * 64 * 16 * 128)
    assert flops("m3-128K-decode") == pytest.approx(one_token, rel=0.01)


def test_cases_of_one_size_share_a_dense_program():
    steps = {program(f"m3-8K{each}").dense() for each in ("", "-gradient-recorded", "-ring8")}
    decoding = {program(f"m3-8K-decode{each}").dense() for each in ("", "-fp8", "-xla")}
    assert len(steps) == len(decoding) == 1
    assert len(steps | decoding | {program("m3-8K-forward").dense()}) == 3
