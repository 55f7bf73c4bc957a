"""Counts that are huge or zero, and dtypes at the edge of what is allowed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_msa
from tests.support import cases
from tests.support.programs import jit

OPERANDS = [cases.normal(n, (1, 24, heads, 4)) for n, heads in enumerate((2, 1, 1, 1, 1))]
attention = functools.partial(jax_msa.sparse_attention, block_size=8, implementation="xla")


@pytest.mark.parametrize(
    "counts", [{}, {"local_blocks": 2**15, "init_blocks": 2**14}], ids=["scored", "forced"]
)
def test_blocks_that_cannot_exist_cost_nothing(counts):
    def program(**counts):
        return jit(lambda *x: attention(*x, **counts)).lower(*OPERANDS).as_text()

    assert program(top_k_blocks=2**16, **counts) == program(top_k_blocks=3)


def test_a_selection_longer_than_the_keys_is_padded():
    ids = np.repeat([[0, 1]], [7, 17], axis=1)
    blocks = jax_msa.select_blocks(*OPERANDS[3:], top_k_blocks=5, block_size=8, segment_ids=ids)
    own = np.concatenate([np.arange(7), np.arange(17)])[:, None] // 8
    np.testing.assert_array_equal(blocks[0, :, 0], np.where(np.arange(5) <= own, np.arange(5), -1))


def test_an_empty_vmap_axis():
    def objective(*operands):
        out, loss = attention(*operands, top_k_blocks=2)
        return out.sum() + loss.sum()

    empty = [np.zeros((0, *x.shape), x.dtype) for x in OPERANDS]
    gradients = jit(jax.vmap(jax.grad(objective, range(5))))(*empty)
    assert [each.shape for each in gradients] == [each.shape for each in empty]


def test_fp8_operands_with_sinks():
    narrow = [jnp.asarray(x, jnp.float8_e4m3fn) for x in OPERANDS]
    function = jit(lambda *x: attention(*x, sinks=np.float32([0.5, -1]))[0])
    out, wanted = function(*narrow), function(*(x.astype(jnp.float32) for x in narrow))
    assert out.dtype == jnp.float8_e4m3fn
    np.testing.assert_allclose(out.astype(jnp.float32), wanted, rtol=2**-3, atol=2**-8)


def test_a_mask_is_two_segment_ids_and_an_index_key_may_be_rounded_already():
    query, key = OPERANDS[3:]
    mask = np.arange(24)[None] >= 5
    options = {"top_k_blocks": 2, "block_size": 4, "selection_dtype": jnp.float8_e4m3fn}
    select = jit(lambda key, ids: jax_msa.select_blocks(query, key, segment_ids=ids, **options))
    rounded = key.astype(jnp.float8_e4m3fn)
    np.testing.assert_array_equal(select(rounded, mask), select(key, mask.astype(np.int32)))


@pytest.mark.parametrize("reorder", [jax_msa.zigzag, jax_msa.unzigzag])
def test_zigzag_of_an_empty_batch_and_of_64_bit_ids(reorder):
    assert reorder(np.zeros((0, 8, 3)), 2).shape == (0, 8, 3)
    with pytest.raises(ValueError, match="4294967296, which does not fit"):
        reorder(np.array([[2**32, 2**32, 2**33, 2**33]]), 1)
    with pytest.raises(TypeError, match=r"shards must be an int, but got 2\.0"):
        reorder(np.zeros((1, 8)), 2.0)
