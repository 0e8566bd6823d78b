"""A kernel that passes its unit test on `str` gives the same answer in a function, or names `text=True`."""

import collections
import contextlib
import pickle
import types

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction import DictVectorizer
from sklearn.preprocessing import MultiLabelBinarizer

import asyncflow as af

BLOCKED = {"crypto", "café"}
SCORES = {"crypto": 1, "café": 1}
SETTINGS = types.SimpleNamespace(lists=types.SimpleNamespace(blocked=BLOCKED))
NESTED = {"en": {"words": BLOCKED}}
BY_LANGUAGE = [{}, SCORES]
FRAME = pd.DataFrame({"score": SCORES})
WORDS, FROZEN, SCORE_OF = ["crypto", "café"], types.MappingProxyType(SCORES), SCORES.get
PAIRS = {(word, 1) for word in WORDS}
VECTORIZER, BINARIZER = DictVectorizer(sparse=False).fit([SCORES]), MultiLabelBinarizer().fit([WORDS])


def blocked():
    return set(WORDS)


TESTS = {
    "in a set that it makes": lambda m: [x in set(WORDS) for x in m],
    "in a helper's set": lambda m: [x in blocked() for x in m],
    "in a mapping proxy": lambda m: [x in FROZEN for x in m],
    "a bound method": lambda m: [bool(SCORE_OF(x)) for x in m],
    "in a pair": lambda m: [(x, 1) in PAIRS for x in m],
    "text in a table of them": lambda m: [any(collections.Counter(m)[word] for word in WORDS)],
    "a vectorizer": lambda m: VECTORIZER.transform([{x: 1} for x in m]).any(axis=1),
    "a binarizer": lambda m: BINARIZER.transform([list(m)]).any(axis=1),
    "==": lambda m: [x == "crypto" or "café" == x for x in m],  # noqa: SIM300
    "!=": lambda m: [x != "crypto" and x != "café" for x in m],
    "in a tuple": lambda m: [x in ("crypto", "café") for x in m],
    "in a list, after tolist": lambda m: [x in ["crypto", "café"] for x in m.tolist()],
    "in a literal set": lambda m: [x in {"crypto", "café"} for x in m],
    "in a global set": lambda m: [x in BLOCKED for x in m],
    "in an attribute": lambda m: [x in SETTINGS.lists.blocked for x in m],
    "in a nested dict": lambda m: [x in NESTED["en"]["words"] for x in m],
    "in a list's dict": lambda m: [x in BY_LANGUAGE[1] for x in m],
    "in an Index": lambda m: [x in FRAME.index for x in m],
    "Series.get": lambda m: [bool(FRAME.score.get(x)) for x in m],
    "Series.map": lambda m: pd.Series(m).map(FRAME.score).notna().to_numpy(),
    "Series.map of a dict": lambda m: pd.Series(m).map(SCORES).notna().to_numpy(),
    "Series.isin": lambda m: pd.Series(m).isin(["crypto", "café"]).to_numpy(),
    "reindex": lambda m: FRAME.reindex(m).score.notna().to_numpy(),
    "merge": lambda m: pd.DataFrame({"index": m}).merge(FRAME.reset_index(), "left").score.notna().to_numpy(),
    "dict.get": lambda m: [bool(SCORES.get(x, 0)) for x in m],
    "a set of them": lambda m: [bool(set(m.tolist()) & BLOCKED)],
    "array ==": lambda m: (m == "crypto") | (m == "café"),
    "against an array": lambda m: (m[:, None] == np.array(["crypto", "café"])).any(axis=1),
    "against NumPy's str": lambda m: [any(word == x for word in np.array(["crypto", "café"])) for x in m],
    "np.isin": lambda m: np.isin(m, ["crypto", "café"]),
    "after methods": lambda m: [x.strip().lower().split()[0] in ("crypto", "café") for x in m],
    "a slice": lambda m: [x[:2] in ("cr", "ca") for x in m],
    "startswith": lambda m: [x.startswith("c") for x in m],
    "a substring": lambda m: ["c" in x for x in m],
    "ordered": lambda m: [x < "d" for x in m],
}


def compiled(test, **options):
    kernel = af.op(test, returns=lambda m: af.Spec(m.shape, "bool"), name="test", **options)
    return af.function(lambda m: kernel(m))


@pytest.mark.filterwarnings("ignore:unknown class")
@pytest.mark.parametrize("name", TESTS)
def test_bytes_are_never_quietly_unequal_to_their_text(name):
    plain, text = compiled(TESTS[name]), compiled(TESTS[name], text=True)
    for word in ("crypto", "café", "other", "naïve"):
        words = np.array([word])
        expected = np.asarray(TESTS[name](words)).tolist()
        assert text(words).tolist() == expected
        try:
            assert plain(words).tolist() == expected
        except af.OpError as error:
            assert "text=True" in str(error)


def test_a_lookup_that_cannot_succeed_is_not_recovered():
    kernel = af.op(TESTS["in a global set"], returns=lambda m: af.Spec(m.shape, "bool"), name="test")
    with pytest.raises(af.OpError, match="text=True"):
        af.function(lambda m: af.recover(kernel(m), False))(np.array(["café"]))


def test_a_kernel_that_expects_bytes_still_gets_them():
    table = {"café".encode(): True}

    def test(m):
        assert type(pickle.loads(pickle.dumps(m[0]))) is bytes
        return [table[x] and x.decode() in BLOCKED and x == "café".encode() for x in m]

    assert compiled(test)(np.array(["café"])).tolist() == [True]
    assert compiled(lambda m: pd.Series(m).map(table).notna().to_numpy())(np.array(["café"])).tolist() == [
        True
    ]
    assert compiled(lambda m: [x in table for x in m])(np.array(["café", "é"])).tolist() == [True, False]


@pytest.mark.parametrize("count", [1, 5000])
async def test_text_keeps_bytes_that_are_not_utf_8(count):
    @af.op(returns=lambda m: m, text=True)
    async def shout(m):
        assert not m.flags.writeable
        return [[x + "!" for x in row] for row in m]

    result = await af.function(lambda m: shout(m)).acall(np.array([[b"\xff", "é".encode()]] * count, object))
    assert result.tolist() == [[b"\xff!", "é!".encode()]] * count


def test_a_table_is_found_in_what_a_kernel_needs_and_after_it_grows():
    @af.op(returns=lambda m: af.Spec(m.shape, "bool"), needs=lambda: contextlib.nullcontext(VECTORIZER))
    def is_known(vectorizer, m):
        return vectorizer.transform([{x: 1} for x in m]).any(axis=1)

    table = set()
    growing = compiled(lambda m: [x in table for x in m])
    assert not growing(np.array(["café"]))
    table.add("café")
    for function in af.function(lambda m: is_known(m)), growing:
        with pytest.raises(af.OpError, match="text=True"):
            function(np.array(["café"]))


def test_text_that_a_kernel_also_holds_as_bytes_is_found_as_bytes():
    both = types.SimpleNamespace(words=WORDS, ids={word.encode(): at for at, word in enumerate(WORDS)})
    assert compiled(lambda m: [*map(set(both.ids).__contains__, m)])(np.array(WORDS)).all()
