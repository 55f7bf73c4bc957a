"""The conversion's recipe, and the suite that measures what a model finds."""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_msa import core, models
from jax_msa.models import lookups, retrieval_tasks
from jax_msa.models.retrieval import is_found
from jax_msa.models.retrieval_tasks import TASKS, Trial, make_trial
from jax_msa.recall import oracle_blocks
from tests.models.checkpoints import LLAMA, TOKENS, arrays
from tests.support.layer_cases import assert_close

BYTES = models.Tokenizer.of_bytes()
WRITER = SimpleNamespace(tokenizer=BYTES, config=SimpleNamespace(vocabulary=256))
TEXT = np.random.default_rng(0).integers(1, 9, 4000)  # control characters, which no fact holds


@pytest.mark.parametrize("depth", [0, 0.3, 1])
@pytest.mark.parametrize("task", TASKS)
def test_a_trial_has_its_length_and_its_answer_at_its_depth(task, depth):
    tokens, count = make_trial(task, BYTES, TEXT, 4000, depth, np.random.default_rng(0))
    text = BYTES.decode(tokens)
    assert (len(tokens), text.count(text[-count:])) == (4001, 2)
    assert text.index(text[-count:]) / 4000 == pytest.approx(depth, abs=0.07)
    with pytest.raises(ValueError, match=r"needs \d+ tokens"):
        make_trial(task, BYTES, TEXT, 100, depth, np.random.default_rng(0))


def test_a_fact_is_found_only_if_greedy_decoding_gives_all_of_it(model):
    prompt = TOKENS[0, :20].tolist()
    answer = models.generate(model, [prompt, [0]], 12, end_tokens=[])[0][:6]
    answers = [answer, [answer[0] ^ 1, *answer[1:]], [*answer[:-1], answer[-1] ^ 1]]
    trials = [Trial(np.array(prompt + each), 6) for each in answers]
    assert [is_found(model, trial, "sparse") for trial in trials] == [True, False, False]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ([1.5], {}, "text must be integers"),
        ([1], {"modes": "dense"}, "modes must be a list"),
        ([1], {"modes": ["dense", "orcale"]}, "modes must be a list"),
    ],
)
def test_the_suite_names_what_it_cannot_use(text, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        models.measure_retrieval(WRITER, text, 400, **options)


@pytest.mark.parametrize("token", [-100, 256])
def test_an_unknown_token_is_an_error_and_no_missed_fact(token):
    with pytest.raises(ValueError, match=f"the text has token {token}"):
        is_found(WRITER, Trial(np.array([1, token, 2, 3]), 1), "dense")


def test_the_oracle_takes_the_forced_blocks_and_those_of_greatest_mass():
    rng = np.random.default_rng(0)
    query, key = 3 * rng.normal(size=(2, 30, 4, 8)), rng.normal(size=(2, 30, 1, 8))
    options = core.Options(top_k_blocks=4, block_size=4, init_blocks=1)
    blocks = np.asarray(jax.jit(lambda *a: oracle_blocks(*a, 2, options))(query, key))
    for b, t, h in np.ndindex(2, 30, 2):
        weights = np.exp(query[b, t, 2 * h : 2 * h + 2] @ key[b, : t + 1, 0].T / 8**0.5)
        mass = np.add.reduceat((weights / weights.sum(1, keepdims=True)).sum(0), range(0, t + 1, 4))
        best = 1 + np.argsort(-mass[1:-1])[:2]
        assert {each for each in blocks[b, t, h] if each <= t // 4} == {0, t // 4, *best}


def test_the_oracle_is_nearer_to_dense_attention_than_an_untrained_index(model):
    dense, sparse, oracle = (
        model.last_logits(TOKENS, 8, mode=mode) for mode in ("dense", "sparse", "oracle")
    )
    assert 0 < np.abs(oracle - dense).mean() < np.abs(sparse - dense).mean()


def test_every_planted_answer_stands_earlier_in_one_long_document():
    """The documents are 10 tokens long, and the row ends in padding."""
    real = np.arange(4000) < 3500
    tokens = np.where(real, TEXT, 0)[None]
    batch = models.Batch(tokens, np.roll(tokens, -1), np.arange(4000)[None] // 10, real, real)
    distances = []
    for seed in range(12):
        planted = models.with_lookups(batch, WRITER, seed)
        assert planted.segment_ids is None
        assert planted.tokens.shape == tokens.shape
        assert planted.tokens.all()
        np.testing.assert_array_equal(planted.tokens[:, 1:], planted.targets[:, :-1])
        text, is_answer = bytes(planted.targets[0].tolist()), planted.mask[0] > 1
        assert (planted.index_mask[0, is_answer] > 1).all()
        for answer in re.finditer(b"\x01+", is_answer.tobytes()):
            distances.append(answer.start() - text.index(text[slice(*answer.span())]))
    assert min(distances) > 0
    assert np.mean(np.array(distances) > 2000) > 0.3
    jax.tree.map(np.testing.assert_array_equal, planted, models.with_lookups(batch, WRITER, seed))


@pytest.mark.parametrize("length", [1, 5, 400])
def test_a_row_of_padding_alone_gets_no_weight(length):
    tokens = np.resize(TEXT, (2, length))
    batch = models.Batch(tokens, tokens, index_mask=np.resize([1, 0], (length, 2)).T)
    planted = models.with_lookups(batch, WRITER, 0)
    assert planted.index_mask[0].all()
    assert not planted.index_mask[1].any()
    assert not planted.mask[1].any()


@pytest.mark.parametrize(
    ("fields", "vocabulary", "message"),
    [
        ({"tokens": TEXT, "targets": TEXT}, 256, r"must be \[batch, tokens\]"),
        ({"tokens": TEXT[None] / 2}, 256, "tokens must be integers"),
        ({"mask": np.ones(3)}, 256, r"mask must be \[1, 4000\]"),
        ({}, 60, "needs words"),
        ({}, 100, "the model has 100"),
    ],
)
def test_planting_names_what_it_cannot_use(fields, vocabulary, message):
    batch = models.Batch(TEXT[None], TEXT[None])._replace(**fields)
    writer = SimpleNamespace(tokenizer=BYTES, config=SimpleNamespace(vocabulary=vocabulary))
    with pytest.raises((TypeError, ValueError), match=message):
        models.with_lookups(batch, writer, 0)


def test_the_warm_up_shares_no_phrase_with_the_suite():
    def word_pairs(text):
        words = re.findall(r"\w+", text.lower())
        return {tuple(words[n : n + 2]) for n in range(len(words) - 1)}

    rng = np.random.default_rng(0)
    suite = " ".join(str(retrieval_tasks._wording(task, rng)) for task in TASKS)
    suite += retrieval_tasks._OPENING + retrieval_tasks._FILLER
    assert not word_pairs(suite) & word_pairs(str(lookups._WORDINGS))


@pytest.mark.parametrize("index_head_dim", [None, 16])
def test_a_new_index_has_the_mean_key_and_in_further_channels_each_heads_slowest(
    index_head_dim, tmp_path
):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    options = {} if index_head_dim else {"index_head_dim": None}  # 16 is the default
    models.save_pretrained(models.from_config(LLAMA | sizes, index_branch=False), tmp_path)
    model = models.from_pretrained(tmp_path, **options)
    kernels = arrays(model)["blocks"]["attention"]
    query, key, index_query, index_key = (
        kernels[name]["kernel"][0] for name in ("query", "key", "index_query", "index_key")
    )
    query, key = query.reshape(-1, 2, 2, 8).mean(axis=2), key.reshape(-1, 2, 8)
    slow = [2, 3, 6, 7] if index_head_dim else []
    for h, own in enumerate(np.split(index_query, 2, axis=1)):
        expected = query[:, h] @ key.mean(axis=1).T + query[:, h, slow] @ key[:, h, slow].T
        assert_close(own @ index_key.T, expected)


def test_the_warm_up_moves_a_matrix_alike_in_all_directions_and_by_its_own_size(dense_folder):
    model = models.from_pretrained(dense_folder)
    optimizer = models.make_optimizer(model, 0.1, 10, index_only=True)  # The first rate is 0.01.
    before = arrays(model)["blocks"]["attention"]["index_key"]["kernel"]
    gradients = jax.tree.map(jnp.zeros_like, nnx.state(model, optimizer.wrt))
    uneven = np.broadcast_to(np.diag(np.geomspace(1, 30, 16, dtype=np.float32)), before.shape)
    gradients["blocks"]["attention"]["index_key"]["kernel"].set_value(uneven)
    optimizer.update(model, gradients)
    steps = np.diagonal(before - model.blocks.attention.index_key.kernel[...], axis1=1, axis2=2)
    sizes = np.linalg.norm(before, axis=(1, 2))[:, None] / 4
    np.testing.assert_allclose(steps / sizes, 0.01, rtol=0.35)
