"""Tokenizers and chat templates."""

import io
import json

import pytest
import sentencepiece

from jax_msa import models
from tests.models.checkpoints import TEMPLATE, write_checkpoint

END = 256
BYTES = json.loads(dict(models.Tokenizer.of_bytes().files)["tokenizer.json"])
CHAT = [
    {"role": role, "content": content}
    for role, content in zip(["user", "assistant"] * 2, ["q", "one", "r", "two"], strict=True)
]


def special(content, **flags):
    names = ("single_word", "lstrip", "rstrip", "normalized")
    return {"content": content, "special": True} | dict.fromkeys(names, False) | flags


def make(template=TEMPLATE, settings=None, **changes):
    """Bytes, and an end token that only tokenizer_config.json declares."""
    declared = {"eos_token": "<end>", "added_tokens_decoder": {END: special("<end>")}}
    settings = {"chat_template": template} | (declared if settings is None else settings)
    contents = {"tokenizer.json": BYTES | changes, "tokenizer_config.json": settings}
    return models.Tokenizer(tuple((n, json.dumps(each).encode()) for n, each in contents.items()))


def test_the_chat_template_and_the_end_tokens(tmp_path):
    (write_checkpoint(tmp_path) / "generation_config.json").write_text('{"eos_token_id": [3, 36]}')
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "$"}', "utf-8-sig")
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    tokenizer = models.Tokenizer.from_folder(tmp_path)
    tokens = tokenizer.encode_chat([{"role": "user", "content": "{{ 1 + 1 }} é"}])
    assert bytes(tokens.tolist()).decode() == "[user]{{ 1 + 1 }} é$[assistant]"
    assert tokenizer.end_tokens == (ord("$"), 3)


def test_a_special_token_is_one_token_in_a_prompt_and_text_in_a_document():
    tokenizer = make()
    assert tokenizer.encode("a<end>").tolist() == [97, END]
    assert tokenizer.encode_texts(["a<end>"])[0].tolist() == list(b"a<end>")
    assert tokenizer.end_tokens == (END,)
    assert tokenizer.decode([97, END]) == "a"


def test_a_text_gets_the_begin_token_and_never_the_end_token():
    pieces = [{"SpecialToken": {"id": name, "type_id": 0}} for name in ("<s>", "<end>")]
    pieces.insert(1, {"Sequence": {"id": "A", "type_id": 0}})
    ids = {"<end>": END, "<s>": 257}
    tokenizer = make(
        added_tokens=[{"id": n, **special(name)} for name, n in ids.items()],
        post_processor={
            "type": "TemplateProcessing",
            "single": pieces,
            "pair": pieces,
            "special_tokens": {s: {"id": s, "ids": [n], "tokens": [s]} for s, n in ids.items()},
        },
    )
    assert tokenizer.encode("a").tolist() == [257, 97]
    assert tokenizer.encode("a", special_tokens=False).tolist() == [97]
    assert (tokenizer.begin_tokens, tokenizer.end_tokens) == ((257,), (END,))


@pytest.mark.parametrize("normalized", [False, True])
def test_a_special_token_that_a_message_spells_out_stays_text(normalized):
    tokenizer = make(
        settings={"eos_token": "<end>"},
        added_tokens=[{"id": END, **special("<end>", normalized=normalized)}],
        normalizer={"type": "Lowercase"},
    )
    parts = [{"type": "text", "text": text} for text in ("A<end><e", "nd>b")]
    for content in ("A<end><end>b", parts):
        tokens = tokenizer.encode_chat([{"role": "user", "content": content}])
        assert tokens.tolist() == [*b"[user]a<end><end>b", END, *b"[assistant]"]


def test_parts_and_tools_stay_text_in_a_template_that_reads_them():
    parts = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    tokenizer = make(parts + "{% if tools is not none %}{{ tools[0].name }}{% endif %}")
    chat = [{"role": "user", "content": [{"type": "text", "text": t} for t in ("<en", "d>")]}]
    assert tokenizer.encode_chat(chat).tolist() == list(b"<end>")
    assert tokenizer.encode_chat(chat, tools=[{"name": "<end>"}]).tolist() == list(b"<end><end>")


@pytest.mark.parametrize(
    "turn",
    [
        "{{ m.content }}<end>",
        "{% if m.role == 'user' %}{{ m.content }}<end>{% else %}"
        "{% generation %}{{ m.content }}<end>{% endgeneration %}{% endif %}",
        # As in Qwen3's template, a turn changes once another follows it.
        "{{ m.content }}<end>{% if loop.last %}!{% endif %}",
        "{{ m.content }}<end>{% if not loop.last %}?{% endif %}",
    ],
)
def test_answers_run_from_the_header_through_the_end_token(turn):
    header = "{% if add_generation_prompt %}[assistant]{% endif %}"
    tokenizer = make("{% for m in messages %}[{{ m.role }}]" + turn + " {% endfor %}" + header)
    tokens, is_answer = tokenizer.encode_conversation(CHAT)
    assert tokens[is_answer].tolist() == [*b"one", END, *b"two", END]
    tokens, is_answer = tokenizer.encode_conversation(CHAT, prompt_messages=3)
    assert tokens[is_answer].tolist() == [*b"two", END]


def test_a_sentencepiece_model_alone_is_a_tokenizer(tmp_path):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat"] * 9),
        model_writer=trained,
        model_type="bpe",
        vocab_size=20,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(trained.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    expected = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    tokenizer = models.Tokenizer.from_folder(tmp_path)
    assert tokenizer.encode("the cat").tolist() == expected.encode("the cat", add_bos=True)
    assert tokenizer.end_tokens == (expected.eos_id(),)


def test_a_tokenizer_stays_itself_beside_another_familys_config(tmp_path):
    """Qwen2's class would take each digit alone."""
    merged = {"vocab": BYTES["model"]["vocab"] | {"12": 256}, "merges": ["1 2"]}
    tokenizer = make(settings={"tokenizer_class": "GPT2Tokenizer"}, model=BYTES["model"] | merged)
    tokenizer.save(tmp_path, "qwen2")
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    for each in (tokenizer, models.Tokenizer.from_folder(tmp_path)):
        assert each.encode("12").tolist() == [256]


@pytest.mark.parametrize("name", ["tokenizer_config.json", "chat_template.jinja"])
def test_a_file_that_is_not_utf_8_is_named(name, tmp_path):
    (write_checkpoint(tmp_path) / name).write_text("{}", "utf-16")
    with pytest.raises(models.CheckpointError, match=f"{name}: 'utf-8' codec can't decode"):
        models.Tokenizer.from_folder(tmp_path)


def test_a_saved_truncation_or_padding_is_ignored():
    truncation = {"max_length": 4, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    padding = {"strategy": {"Fixed": 20}, "direction": "Right", "pad_token": "a"}
    tokenizer = make(truncation=truncation, padding=padding | {"pad_id": 97, "pad_type_id": 0})
    assert tokenizer.encode("import").tolist() == list(b"import")


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, CHAT, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", CHAT, "roles must alternate"),
        (TEMPLATE, [], "not empty"),
        (TEMPLATE, [{"from": "human", "value": "a"}], "must have a 'role'"),
        (TEMPLATE, [{"role": "user", "content": [{"type": "image"}]}], "list of text parts"),
        (TEMPLATE, [{"role": "user", "content": "\udc80"}], "not valid UTF-8"),
    ],
)
def test_a_chat_that_cannot_be_encoded_is_named(template, messages, message):
    with pytest.raises(ValueError, match=message):
        make(template).encode_chat(messages)
