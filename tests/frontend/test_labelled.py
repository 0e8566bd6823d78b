"""pandas objects and matrices get their own meaning, or a refusal that names the remedy."""

import numpy as np
import pandas as pd
import pytest

import asyncflow as af
from tests.frontend.numpy.comparing import assert_same, reloaded

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")

SERIES = pd.Series([1.0, np.nan, 4.0, 9.0])
NAMED = pd.Series([1.0, 2.0, 3.0, 5.0], index=list("dcba"))
FRAME = pd.DataFrame({"a": [1.0, 3, np.nan], "b": [10.0, 30, 35]})
MIXED = pd.DataFrame({"n": [1, 2, 7], "amount": [0.5, 1.5, 4], "name": list("xyz"), "day": pd.Timestamp(0)})
LARGE = pd.DataFrame({"n": [2**53 + 1, 2], "amount": [0.5, 1.5]})
MEANS = FRAME.mean()
REDUCTIONS = "sum prod mean median min max std var argmin argmax any all cumsum cumprod count"


def shifted(frame):
    frame = frame[frame["n"] > 0]
    frame += 0.5
    return frame["n"]


AGREE = [
    *[(lambda s, name=name: getattr(s * 2, name)(), SERIES) for name in REDUCTIONS.split()],
    (lambda s: (np.mean(s), np.std(s), np.max(s), np.median(s), np.cumsum(s), s.std(ddof=0)), SERIES),
    (lambda s: (np.log1p(s).mean(), s.clip(2, 5).round().std(), abs(-s).astype("f4").sum()), SERIES),
    (lambda s: (s.to_numpy().mean(), s.values.std(), np.asarray(s).sum(), np.where(s > 2, s, 0)), SERIES),
    (lambda s: (s.fillna(0).mean(), s.isna().sum(), s[2], s[s > 2].std(), s[1:].mean(), len(s)), SERIES),
    (lambda s: (s - s.mean()) / s.std() + np.arange(4), NAMED),
    (lambda s: (isinstance(s, pd.Series), isinstance(s, np.ndarray), hasattr(s, "to_numpy")), NAMED),
    (lambda s: af.function(lambda t: t * t.std())(s), NAMED),
    (lambda d: (d - d.mean()) / d.std(), FRAME),
    (lambda d: (d.sum(axis=1), d.fillna(0) @ np.ones(2), d - MEANS, d.shape), FRAME),
    (lambda d: (d["a"] * d.b + 1, d[["b", "a"]], d[d["b"] > 20]["a"].mean(), "a" in d), FRAME),
    (lambda d: np.stack([d[name] for name in d.columns]), FRAME),
    (
        lambda d: (d["n"] * 2, d["amount"] / d["n"], d["name"] == "y", d[["n", "amount"]].mean(), len(d)),
        MIXED,
    ),
    (lambda d: d[d["n"] > 1]["amount"].sum(), MIXED),
    (lambda d: ((d % 2)["n"], (d + d)["n"], d.copy()["n"], d.astype(np.int64)["n"], d / 2), LARGE),
    (shifted, LARGE[1:]),
    (lambda m: (m * m, 2 * m + 1, m.T * np.exp(m), np.asarray(m) * m.A), np.matrix([[1.0, 2], [3, 4]])),
]


@pytest.mark.parametrize(("f", "argument"), AGREE)
def test_it_gives_the_answer_of_the_class(f, argument):
    assert_same(af.function(f, jit=False)(argument), f(argument))


@pytest.mark.parametrize(
    ("f", "args"),
    [
        (lambda a, b: a - b, (NAMED, NAMED.sort_index())),
        (lambda a, b: a @ b, (NAMED, NAMED.sort_index())),
        (lambda a, b: a[b > 1], (NAMED, NAMED.sort_index())),
        (lambda s: s[1:] - s[:-1], (SERIES,)),
        (lambda s: s - NAMED, (SERIES,)),
        (lambda s: s[0], (SERIES[::-1],)),
        (lambda s: s.argsort(), (SERIES,)),
        (lambda s: np.flip(s) - s, (SERIES,)),
        (lambda s: s.rolling(2), (SERIES,)),
        (lambda s: np.add.reduce(s), (SERIES,)),
        (lambda d: np.sum(d), (FRAME,)),
        (lambda d: d - d["a"], (FRAME,)),
        (lambda d: d.T, (FRAME,)),
        (lambda x: (x - MEANS).rank(), (np.ones(2),)),
    ],
)
def test_another_meaning_is_refused(f, args):
    with pytest.raises(af.TraceError, match=r"test_labelled.py:\d+: .*\.to_numpy\(\)"):
        af.function(f)(*args)


@pytest.mark.parametrize("f", [lambda m: m**2, lambda m: m[0], lambda m: m.sum(axis=0), np.ravel])
def test_another_meaning_of_a_matrix_is_refused(f):
    with pytest.raises(af.TraceError, match=r"np\.asarray"):
        af.function(lambda m: f(m))(np.matrix(np.eye(2)))


def test_arrays_and_series_never_share_a_trace(tmp_path):
    compiled = af.function(lambda a, b: (a - b).std(), jit=False)
    calls = [(NAMED, NAMED * 3), (NAMED.to_numpy(), NAMED.to_numpy() * 3), (SERIES, SERIES * 3)]
    for function in (compiled, None):
        function = function or reloaded(compiled, tmp_path)
        for a, b in calls * 2:
            assert_same(function(a, b), (a - b).std())
    with pytest.raises(af.TraceError, match="labels that differ"):
        compiled(NAMED, NAMED.sort_index())


def test_columns_go_by_name(tmp_path):
    compiled = af.function(lambda d: d["a"] - d["b"], jit=False)
    swapped = FRAME[["b", "a"]]
    expected = compiled(FRAME)
    with pytest.raises(af.SignatureError, match="columns"):
        reloaded(compiled, tmp_path)(swapped)
    assert_same(compiled(swapped), expected)
    mixed = af.function(lambda d: d["amount"] * d["n"], jit=False)
    assert_same(mixed(MIXED), MIXED.amount * MIXED.n)
    assert_same(reloaded(mixed, tmp_path)(MIXED[MIXED.columns[::-1]]), MIXED.amount * MIXED.n)
    whole = af.function(lambda d: d.to_numpy()[0], jit=False)
    whole(MIXED[["n", "amount"]])
    with pytest.raises(af.SignatureError, match="as a whole"):
        reloaded(whole, tmp_path)(MIXED[["amount", "n"]])
    assert_same(whole(MIXED[["amount", "n"]]), np.array([0.5, 1]))


def test_a_loaded_function_takes_series(tmp_path):
    spec = af.Spec(["n"], "float64")
    loaded = reloaded(af.function(lambda a, b: a * b).trace(spec, spec), tmp_path)
    assert_same(loaded(NAMED, NAMED), NAMED**2)


def test_a_loaded_function_refuses_labels_that_would_change_its_answer(tmp_path):
    series = pd.Series([1.0, 2.0, 4.0])
    difference, first = af.function(lambda a, b: a - b), af.function(lambda a: a[0])
    difference(series, series), first(series)
    difference, first = reloaded(difference, tmp_path), reloaded(first, tmp_path)
    backwards = series[::-1]
    assert difference(backwards, 2 * backwards).tolist() == [-4, -2, -1]
    with pytest.raises(af.SignatureError, match="b should have the index of a"):
        difference(series, backwards)
    assert first(series) == 1
    with pytest.raises(af.SignatureError, match="takes a label for a position"):
        first(backwards)
