"""`af.Tokenizer`, on a small WordPiece vocabulary."""

import json
import pickle
import random
import sys

import numpy as np
import pytest

import asyncflow as af
from asyncflow.frontend import tokenizer as tokenizer_module
from asyncflow.frontend.calling.compiled_function import signature_of
from asyncflow.frontend.interface import Interface
from asyncflow.frontend.tokenizer import token_counter
from tests.bytecode.programs import HOME

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "tea", "milk", "cup", "##s", "é"]
VECTORS = np.cos(np.arange(len(WORDS) * 3).reshape(-1, 3) ** 2)
TEXTS = af.Spec(["n"], "string")


def definition(**changes):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    wordpiece = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": at, "content": WORDS[at], "special": True, **flags} for at in range(4)],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", "vocab": {word: at for at, word in enumerate(WORDS)}, **wordpiece},
        **changes,
    }


@pytest.fixture
def make(tmp_path):
    def make(max_length=None, **changes):
        (tmp_path / "tokenizer.json").write_text(json.dumps(definition(**changes)))
        return af.Tokenizer(tmp_path / "tokenizer.json", max_length=max_length)

    return make


def pooled(input_ids, attention_mask, token_type_ids):
    vectors = af.constant(VECTORS)[input_ids] + token_type_ids[:, :, None]
    return (vectors * attention_mask[:, :, None]).sum(axis=1)


def lists(encoded):
    return [array.tolist() for array in encoded.values()]


@pytest.mark.parametrize("wrap", [lambda f: f, af.function])
def test_encode_pads_to_the_longest_and_decode_undoes_it(make, wrap):
    tokenizer, texts = make(), np.array(["Tea cups", "é"])
    encoded = wrap(lambda x: tokenizer.encode(x))(texts)
    assert list(encoded) == ["input_ids", "attention_mask", "token_type_ids"]
    assert lists(encoded) == [[[1, 4, 6, 7, 2], [1, 8, 2, 3, 3]], [[1] * 5, [1, 1, 1, 0, 0]], [[0] * 5] * 2]
    assert wrap(lambda x: tokenizer.decode(x))(encoded["input_ids"]).tolist() == [b"tea cups", "é".encode()]
    ids, _, types = lists(wrap(lambda x: tokenizer.encode("milk", x))(texts))
    assert (ids[1], types[1]) == ([1, 5, 2, 8, 2, 3, 3], [0, 0, 0, 1, 1, 0, 0])


def test_the_files_padding_is_ignored_and_its_truncation_is_the_default(make):
    padding = {
        "strategy": {"Fixed": 9},
        "direction": "Left",
        "pad_id": 3,
        "pad_type_id": 0,
        "pad_token": "[PAD]",
    }
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    for max_length, ids in [(None, [1, 4, 5, 2]), (3, [1, 4, 2]), (50, [1, 4, 5, 6, 2])]:
        tokenizer = make(max_length, padding=padding, truncation=truncation)
        assert tokenizer.encode(["tea milk cup"])["input_ids"].tolist() == [ids]


@pytest.mark.parametrize("suffix", [".afb", ".aft"])
def test_a_rows_answer_is_the_same_alone_and_among_strangers(make, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(tokenizer_module, "GROUP_TOKENS", 32)
    tokenizer, chance = make(max_length=30), random.Random(0)

    def both(**tokens):
        # The width is what a model that ignores its mask would see.
        return {"vector": pooled(**tokens), "width": np.ones_like(tokens["input_ids"]).sum(axis=1)}

    f = af.function(lambda query, texts: tokenizer.map(both, query, texts)).trace(
        af.Spec([], "string"), TEXTS
    )
    af.save(tmp_path / f"f{suffix}", f)
    (tmp_path / "tokenizer.json").unlink()
    loaded = af.load(tmp_path / f"f{suffix}")["main"]
    assert Interface(loaded).why_not_per_row is None
    texts = np.array([" ".join(chance.choices(WORDS[4:7], k=chance.randrange(40))) for _ in range(30)])
    together = loaded("tea", texts)
    np.testing.assert_allclose(together["vector"], pooled(**tokenizer.encode("tea", texts)), atol=1e-12)
    assert together["width"].tolist() == [loaded("tea", [text])["width"][0] for text in texts]
    assert set(together["width"]) == {8, 16, 24, 30}
    assert lists(pickle.loads(pickle.dumps(tokenizer)).map(both, "tea", texts))[1] == lists(together)[1]
    assert loaded("tea", texts[:0])["vector"].shape == (0, 3)
    count = token_counter([signature_of(loaded).traces[0].graph])
    assert count(["tea", "tea cups"]).tolist() == [3, 5]


async def test_the_function_may_call_a_kernel_and_leave_out_token_types(make):
    @af.op(returns=lambda ids: af.Spec([ids.shape[0]], "int64"), per_row=True)
    async def second(ids):
        return ids[:, 1]

    tokenizer = make()
    f = af.function(lambda x: tokenizer.map(lambda input_ids, attention_mask: second(input_ids), x)).trace(
        TEXTS
    )
    assert (await f.acall(["cup " * 20, "tea", "milk " * 9])).tolist() == [6, 4, 5]
    assert Interface(f).why_not_per_row is None


@pytest.mark.parametrize(
    ("f", "op"),
    [
        (lambda t, x: t.encode(x)["input_ids"].sum(axis=1), "pad_tokens"),
        (lambda t, x: t.map(lambda **k: pooled(**k) - pooled(**k).sum(axis=0), x), "reduce_sum"),
        (lambda t, x: t.map(lambda **k: pooled(**k) + np.strings.str_len(x).sum(), x), "str_length"),
        (lambda t, x: t.map(lambda **k: pooled(**k)[::-1], x), "slice"),
        (lambda t, x: af.recover(t.map(pooled, x), 0.0), "recover"),
    ],
)
def test_rows_that_see_each_other_are_not_proved(make, f, op):
    tokenizer = make()
    assert Interface(af.function(lambda x: f(tokenizer, x)).trace(TEXTS)).why_not_per_row.startswith(op)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda t, x: t.map(lambda **k: k["input_ids"], x), "a result for each token"),
        (lambda t, x: t.map(lambda **k: k["input_ids"].sum(), x), "a row for each text"),
        (lambda t, x: t.encode(np.strings.str_len(x)), "a string or a vector of them"),
    ],
)
def test_what_cannot_work_is_refused_while_tracing(make, f, message):
    tokenizer = make()
    with pytest.raises(af.TraceError, match=message):
        af.function(lambda x: f(tokenizer, x)).trace(TEXTS)


def test_bad_input_gets_a_clear_error(make, tmp_path, monkeypatch):
    tokenizer = make()
    f = af.function(lambda x: tokenizer.map(pooled, x)).trace(TEXTS)
    for text, message in [(b"a" * 2**21, "the limit is 1,048,576"), (b"caf\xe9", "not UTF-8, at byte 3")]:
        with pytest.raises(af.OpError, match=message):
            f([b"tea", text])
    with pytest.raises(af.OpError, match="no token -100"):
        af.function(lambda ids: tokenizer.decode(ids))(np.array([4, -100]))
    with pytest.raises(af.Error, match="no room"):
        make(max_length=2)
    with pytest.raises(af.FormatError, match=r"not a Hugging Face tokenizer\.json"):
        make(model=None)
    with pytest.raises(af.Error, match="No such file"):
        af.Tokenizer(tmp_path / "missing.json")
    af.save(tmp_path / "f.afb", f)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(af.Error, match=r"\[text\]") as raised:
        af.load(tmp_path / "f.afb")
    assert not isinstance(raised.value, af.FormatError)


def test_a_frozen_file_gives_the_same_answers():
    results = af.load(HOME / "v1" / "tokenizer.afb")["main"](["Tea cups", "milk " * 9])
    np.testing.assert_allclose(
        results["vector"], [VECTORS[row].sum(0) for row in ([1, 4, 6, 7, 2], [1, *[5] * 9, 2])]
    )
    assert results["text"].tolist() == [b"tea cups", b" ".join([b"milk"] * 9)]


@pytest.mark.parametrize("id", [2**20, 2**31 - 1])
def test_an_id_that_would_take_far_more_memory_than_the_file_is_refused(make, id):
    model = definition()["model"]
    with pytest.raises(af.FormatError, match="id must be under"):
        make(model=model | {"vocab": model["vocab"] | {"rare": id}})


def test_ids_may_have_gaps(make):
    model = definition()["model"]
    tokenizer = make(model=model | {"vocab": model["vocab"] | {"rare": 60_000}})
    assert tokenizer.encode(["rare"])["input_ids"].tolist() == [[1, 60_000, 2]]


def test_a_loaded_tokenizer_is_parsed_before_any_kernel_starts_its_timeout(make, tmp_path, monkeypatch):
    tokenizer, parsed = make(), {}

    @af.op(returns=lambda texts: af.Spec(texts.shape, "string"), timeout=60)
    async def lookup(texts):
        assert parsed
        return texts

    af.save(tmp_path / "f.afb", af.function(lambda texts: tokenizer.encode(lookup(texts))).trace(TEXTS))
    monkeypatch.setattr("asyncflow.ops.strings.tokenizers._LOADED", parsed)
    assert af.load(tmp_path / "f.afb")["main"](["tea"])["input_ids"].tolist() == [[1, 4, 2]]
