"""A call whose form has fitted before skips the checks, and must behave just as the first did."""

from unittest import mock

import numpy as np
import pytest

import asyncflow as af
from asyncflow.frontend.calling import fitting

A, B = np.arange(3.0), np.arange(3.0) * 10 + 1


def test_nested_arguments_numbers_and_defaults_reach_the_right_parameters_unchecked():
    def plain(weights, x, rate=0.5, *, mode="add", extra=None):
        return np.tanh(weights["a"] - weights["b"][0] * x) * rate + (mode == "add")

    f = af.function(plain)
    for call in [
        lambda g, a, b, n: g({"a": a, "b": [b]}, n),
        lambda g, a, b, n: g({"b": [b], "a": a}, np.float32(n), n + 1),
        lambda g, a, b, n: g(x=a, mode="other", weights={"b": (b,), "a": a}, extra=None),
    ]:
        call(f, A, A, 1.0), call(f, A, A, 1.0)
        with mock.patch.object(fitting, "fit", side_effect=AssertionError("checked again")):
            np.testing.assert_allclose(call(f, A / 9, B / 99, 3.0), call(plain, A / 9, B / 99, 3.0))


def test_static_numbers_strings_and_lists_are_not_mistaken_for_the_last_ones():
    repeat = af.function(lambda x, n: np.tile(x, n), static=["n"])
    assert [len(repeat(A, n)) for n in (1, 1, 2, 0)] == [3, 3, 6, 0]
    double = af.function(lambda x: x * 2).trace(af.Spec([2], "float32"))
    assert [double(x).tolist() for x in ([1, 2], [1, 2], [3, 4])] == [[2, 4], [2, 4], [6, 8]]
    same = af.function(lambda text: text).trace(af.Spec([], "string"))
    assert [same(text).item() for text in ("a", "a", np.array("b"), np.array("c"))] == [
        b"a",
        b"a",
        b"b",
        b"c",
    ]


def test_an_array_of_bytes_is_not_mistaken_for_one_of_other_objects():
    same = af.function(lambda text: text).trace(af.Spec([1], "string"))
    for item in (b"a", b"a", "a"):
        given = np.array([item], object)
        assert same(given).tolist() == [b"a"] and not np.shares_memory(same(given), given)
    with pytest.raises(af.SignatureError, match="only str and bytes"):
        same(np.array([1], object))


def test_a_number_is_still_checked_against_its_range(tmp_path):
    for dtype, too_large in (("int8", 300), ("int64", 2**63), ("int64", 2**70)):
        af.save(tmp_path / "f.afb", {"f": af.function(lambda n: n + n).trace(af.Spec([], dtype))})
        f = af.load(tmp_path / "f.afb")["f"]
        assert [f(1), f(2)] == [2, 4] and f(3).dtype == dtype
        with pytest.raises(af.SignatureError, match="argument 'n'"):
            f(too_large)


def test_a_function_that_is_one_native_call_gives_results_of_its_own_and_still_fails_exactly():
    @af.function
    def f(unused, indices, x):
        y = np.tanh(x[indices]) + 1
        return {"late": y * 2, "early": y}

    first, second = (f(A, np.array([2, 0]), B) for _ in range(2))
    np.testing.assert_allclose(second["late"], (np.tanh(B[[2, 0]]) + 1) * 2)
    np.testing.assert_array_equal(second["late"], first["early"] * 2)
    assert not np.shares_memory(first["early"], second["early"])
    with pytest.raises(af.OpError, match="out of bounds"):
        f(A, np.array([3, 0]), B)
    with af.profile() as profile:
        f(A, np.array([2, 0]), B)
    assert "native" in profile.summary()

    twice = af.function(lambda x: (np.tanh(x),) * 2)
    twice(A)
    assert not np.shares_memory(*twice(A))


def test_a_numpy_key_is_not_compared_with_the_items_of_a_tuple_key():
    total = af.function(lambda items: sum(items.values()), jit=False)
    assert [total({key: 2.0}) for key in (np.int8(1), (1, 2), (1,))] == [2, 2, 2]
