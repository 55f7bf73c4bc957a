"""The reference agrees with autodiff of the definition, and the judge notices what it should."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import cases, judge, reference
from tests.support.configurations import GROUP4, Configuration

TINY = Configuration("tiny", np.float64, 5, 3, 4, 8, 2, 4, 2, 3)


def definition(case):
    """The output, LSE and loss, as directly as they can be written."""
    ids, blocks, size = case.segment_ids, case.block_indices, case.configuration.block_size
    heads, index_heads = case.query.shape[2], case.index_query.shape[2]
    attended = np.zeros((len(ids), index_heads, case.query.shape[1], ids.shape[1]), bool)
    for b, h, t in np.ndindex(attended.shape[:3]):
        start = position = case.query_offset[b] + t
        while start and ids[b, start - 1] == ids[b, position]:
            start -= 1
        for j in range(start, position + 1):
            attended[b, h, t, j] = (j - start) // size in blocks[b, t, h]

    def scores(query, key):
        key = key.repeat(query.shape[2] // key.shape[2], axis=2)
        products = jnp.einsum("bthd,bshd->bhts", query, key) / query.shape[3] ** 0.5
        return jnp.where(attended.repeat(query.shape[2] // index_heads, axis=1), products, -1e4)

    logits = scores(case.query, case.key)
    lse = jnp.logaddexp(jax.nn.logsumexp(logits, axis=-1), case.sinks[:, None])
    value = case.value.repeat(heads // case.value.shape[2], axis=2)
    out = jnp.einsum("bhts,bshd->bthd", jnp.exp(logits - lse[..., None]), value)
    grouped = jax.nn.softmax(logits).reshape(len(ids), index_heads, -1, *logits.shape[2:])
    teacher = jax.lax.stop_gradient(grouped.mean(axis=2))
    log_student = jax.nn.log_softmax(scores(case.index_query, case.index_key))
    divergence = (jax.scipy.special.xlogy(teacher, teacher) - teacher * log_student).sum(-1)
    return {"out": out, "lse": lse.swapaxes(1, 2), "loss": divergence.mean(axis=1)}


@pytest.mark.parametrize("kv_heads", [2, 8])
def test_reference_matches_autodiff(kv_heads):
    case = cases.draw(TINY._replace(kv_heads=kv_heads), 2, 70, 80)
    case = case.replace(
        segment_ids=cases.documents([3, 50, 1, 26], [80]),
        query_offset=np.array([10, 4]),
        sinks=cases.normal(2, 8, np.float64),
        d_lse=cases.normal(3, (2, 70, 8), np.float64),
        d_loss=case.d_loss.astype(np.float64),
    )
    case = case.replace(block_indices=reference.select(case))
    with jax.enable_x64():
        expected = jax.jit(lambda: cases.differentiate(definition, case))()
    actual = reference.attend(case, case.block_indices, np.float64)
    assert actual.keys() == expected.keys()
    for name in actual:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-11, err_msg=name)


def test_reference_selection_on_a_worked_example():
    configuration = Configuration("example", np.float32, 1, 1, 2, 1, 1, 1, 1, 3, 1, 1)
    products = [9, 0, 0, 1, 1, 5, 2, 0, 5, 3, 0, 0]
    case = cases.draw(configuration, 1, 12, segment_ids=cases.documents([1, 11])).replace(
        index_query=np.ones((1, 12, 1, 1)), index_key=np.reshape(products, (1, 12, 1, 1))
    )
    # The second document's blocks score 0, 1, 5, 5, 3 and 0.
    rows = [[0, -1, -1], [0, 1, -1], [0, 1, 2], [0, 2, 3], [0, 2, 4], [0, 2, 5]]
    assert reference.select(case)[0, 1::2, 0].tolist() == rows


@pytest.fixture(scope="module")
def judged():
    case = cases.draw(GROUP4._replace(query_heads=4), 1, 768)
    blocks = reference.select(case)
    return case, blocks, *judge.references(case, blocks)


def test_judge_names_every_wrong_array(judged):
    _, _, exact, rough = judged
    assert judge.faults(rough, exact, rough, jnp.bfloat16) == []
    wrong = {name: x.copy() for name, x in rough.items()}
    wrong["out"][0, 5, 1, 7] = np.nan
    wrong["loss"][0, 700] *= 1.02
    wrong["d_value"][0, 736:] *= 0.8  # The first key's rounding error is larger.
    out, loss, d_value = judge.faults(wrong, exact, rough, jnp.bfloat16)
    assert out.startswith("out[0, 5, 1, 7] is nan")
    assert loss.startswith("loss[0, 700] is")
    assert d_value.startswith("d_value[0, 7")


def test_judge_refuses_a_missing_or_extra_result(judged):
    _, _, exact, rough = judged
    partial = {name: x for name, x in rough.items() if name != "d_key"}
    assert judge.faults(partial, exact, rough, jnp.bfloat16) == ["d_key is missing"]
    assert judge.faults(partial, exact, rough, jnp.bfloat16, without=["d_key"]) == []
    assert judge.faults(rough, partial, partial, jnp.bfloat16) == ["d_key is extra"]
    with pytest.raises(AssertionError, match="d_key is missing"):
        judge.check_identical(partial, rough)


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ([0, 1, 1, 5], "do not ascend"),
        ([0, 1, 2, 3], "lack a forced block"),
        ([0, 1, 5, 6], "out of range"),
        ([0, 1, 5, -1], "out of range"),
        (None, "score gap"),
    ],
)
def test_judge_refuses_a_wrong_selection(judged, row, complaint):
    case, blocks, _, _ = judged
    assert judge.case_selection_faults(case, blocks) == []
    wrong = blocks.copy()
    worst_three = np.argsort(reference.block_scores(case)[0, 767, 2, :5])[:3]
    wrong[0, 767, 2] = row or [*sorted(worst_three), 5]
    assert complaint in "\n".join(judge.case_selection_faults(case, wrong))
