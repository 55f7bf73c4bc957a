"""From a data set's records to packed batches."""

import json

import numpy as np
import pytest

from jax_msa import models
from jax_msa.models import records
from jax_msa.models.packing import Corpus, Epochs, Piece

BEGIN, END = 256, 257
USER, ASSISTANT = ({"role": role, "content": role[:2]} for role in ("user", "assistant"))


@pytest.fixture(scope="module")
def tokenizer():
    """It reads bytes, and itself puts `<s>` before a text and `</s>` after it."""
    saved = json.loads(dict(models.Tokenizer.of_bytes().files)["tokenizer.json"])
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    special = {"<s>": BEGIN, "</s>": END}
    saved["added_tokens"] = [
        {"id": n, "content": text, "special": True, **flags} for text, n in special.items()
    ]
    saved["post_processor"] = {
        "type": "BertProcessing",
        "cls": ["<s>", BEGIN],
        "sep": ["</s>", END],
    }
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    files = {"tokenizer.json": saved, "tokenizer_config.json": settings}
    return models.Tokenizer(tuple((name, json.dumps(x).encode()) for name, x in files.items()))


def pieces(tokenizer, record):
    return list(records.encode(tokenizer, records.record_parts(tokenizer, record)))


def spelt(tokens):
    return "".join({BEGIN: "^", END: "$"}.get(token, chr(token)) for token in tokens)


def test_a_text_has_one_begin_and_one_end_token_whatever_it_spells(tokenizer):
    tokens = np.concatenate([piece.tokens for piece in pieces(tokenizer, {"text": "<s>a</s>"})])
    assert spelt(tokens) == "^<s>a</s>$"
    stretches = records.encode(tokenizer, records.text_parts(tokenizer, ["a\n", "b"]))
    assert spelt(np.concatenate([piece.tokens for piece in stretches])) == "^a\nb$"


@pytest.mark.parametrize(
    ("record", "text", "answers"),
    [
        ({"messages": [USER, ASSISTANT] * 2}, "u:us$a:as$" * 2, "as$" * 2),
        ({"prompt": [USER, ASSISTANT, USER], "completion": [ASSISTANT]}, "u:us$a:as$" * 2, "as$"),
        ({"prompt": [USER], "completion": "yes", "messages": None}, "u:us$a:yes$", "yes$"),
        ({"prompt": "1+1=", "completion": "2"}, "^1+1=2$", "2$"),
        ({"prompt": None, "completion": "2"}, "^2$", "2$"),  # an empty cell
        (
            {"input_ids": [*b"ab0"], "labels": [-100, 98, 48], "attention_mask": [1, 1, 0]},
            "ab",
            "b",
        ),
    ],
)
def test_only_answers_are_marked(record, text, answers, tokenizer):
    ((tokens, _, is_answer),) = pieces(tokenizer, record)
    assert (spelt(tokens), spelt(tokens[is_answer])) == (text, answers)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "unshifted"),
        ({"input_ids": "[1, 2, 3]"}, "no text, messages or token ids"),
        ({"prompt": [1, 2], "completion": [3]}, "need input_ids and labels"),
        ({"messages": [USER, ASSISTANT | {"role": "gpt"}]}, r"no answer.*\['user', 'gpt'\]"),
        ({"prompt": [USER, ASSISTANT], "completion": [USER]}, "no answer"),
    ],
)
def test_records_that_would_be_misread_are_refused(record, cause, tokenizer):
    with pytest.raises(ValueError, match=cause):
        pieces(tokenizer, record)


def counting_corpus(folder, sizes, *, conversations=False, begin_tokens=()):
    """Tokens count up within a document, and jump between documents. Odd ones are answers."""
    documents = [1000 * n + np.arange(size) for n, size in enumerate(sizes, start=1)]
    marks = [each % 2 == 1 if conversations else None for each in documents]
    Corpus.write(folder / "corpus", map(Piece, documents, [True] * len(sizes), marks))
    return Corpus.open(folder / "corpus", begin_tokens)


@pytest.mark.parametrize("sizes", [[200], [1, 30, 69, 1, 99]])
def test_batches_keep_documents_apart(sizes, tmp_path):
    batches = counting_corpus(tmp_path, sizes).batches(4, 500)
    batch = batches(7)
    np.testing.assert_array_equal(batch.mask, batch.targets == batch.tokens + 1)
    np.testing.assert_array_equal(np.diff(batch.segment_ids) == 0, batch.mask[:, :-1])
    assert not np.array_equal(batches(8).tokens, batch.tokens)
    np.testing.assert_array_equal(batches(7).tokens, batch.tokens)


def test_a_window_that_cuts_into_a_text_starts_with_the_begin_token(tmp_path):
    _, held_out = counting_corpus(tmp_path, [900], begin_tokens=(BEGIN,)).split(0.1)
    for batch in held_out.first_batches(8, 2, 60):
        is_first = np.diff(batch.segment_ids, prepend=0) != 0
        np.testing.assert_array_equal(batch.tokens == BEGIN, is_first)
        assert BEGIN not in batch.targets[batch.mask]


def test_each_epoch_has_every_conversation_once_and_from_its_start(tmp_path):
    sizes = [*np.random.default_rng(0).integers(2, 30, 100), 64, 65]
    epochs = Epochs(counting_corpus(tmp_path, sizes, conversations=True), 1, 64)
    assert epochs.shortened == 1
    assert epochs.rows < 1.1 * sum(sizes) / 64
    expected = [[1000 * n + i for i in range(min(size, 64))] for n, size in enumerate(sizes, 1)]
    orders = []
    for epoch in range(2):
        found = []
        for batch in map(epochs, range(epochs.steps(epoch), epochs.steps(epoch + 1))):
            tokens, ids, is_real = batch.tokens, batch.segment_ids, batch.tokens > 0
            found += [tokens[ids == each].tolist() for each in np.unique(ids[is_real])]
            is_answer = (batch.targets == tokens + 1) & (batch.targets % 2 == 1)
            np.testing.assert_array_equal(batch.mask, is_answer)
            np.testing.assert_array_equal(batch.index_mask, is_real)
        assert sorted(found) == expected
        orders.append(found)
    assert orders[0] != orders[1]


def test_no_conversation_is_cut_to_hold_some_out(tmp_path):
    training, held_out = counting_corpus(tmp_path, [40] * 3, conversations=True).split(0.1)
    assert (len(training.stored), len(held_out.stored)) == (80, 40)


def test_a_mixture_of_texts_and_conversations_leaves_no_corpus(tmp_path):
    tokens = np.arange(3)
    with pytest.raises(ValueError, match="mixes conversations and plain texts"):
        Corpus.write(tmp_path / "corpus", [Piece(tokens), Piece(tokens, True, tokens > 0)])
    assert not any(tmp_path.iterdir())
