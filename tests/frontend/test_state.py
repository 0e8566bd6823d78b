import numpy as np
import pytest

import asyncflow as af


def test_a_variable_is_shared_by_functions_and_saved_with_its_current_value(tmp_path):
    total = af.Variable(np.zeros(2, np.float32))
    add, read = af.function(lambda x: total.assign_add(x)), af.function(lambda: total.read())
    add(1)
    total.assign_add([1, 2])
    assert read().tolist() == [2, 3]

    af.save(tmp_path / "m.afb", {"add": add, "read": read})
    module = af.load(tmp_path / "m.afb")
    af.function(lambda: module["add"](10))()
    assert (module["read"]().tolist(), total.read().tolist()) == ([12, 13], [2, 3])


def test_a_loop_carries_a_variable_in_order():
    digits = af.Variable(0)
    f = af.function(lambda xs: af.map(lambda x: digits.assign(digits.read() * 10 + x), xs))
    assert f(np.array([1, 2, 3])).tolist() == [1, 12, 123]


@pytest.mark.parametrize("value", [np.ones(3, int), 0.5, "text"])
def test_a_variable_keeps_its_type(value):
    variable = af.Variable([1, 2])
    with pytest.raises(af.SignatureError, match="the variable is int64"):
        variable.assign(value)
    with pytest.raises(af.TraceError, match="the variable is int64"):
        af.function(lambda x: variable.assign(x))(value)
    assert variable.read().tolist() == [1, 2]


def test_a_size_that_turns_out_wrong_leaves_the_variable_alone():
    variable = af.Variable([1, 2])
    with pytest.raises(af.OpError, match=r"int64\[2\], not int64\[3\]"):
        af.function(lambda x: variable.assign(x)).trace(af.Spec(["n"], "int64"))(np.arange(3))
    assert variable.read().tolist() == [1, 2]


def test_a_variable_is_never_frozen_into_a_trace():
    variable = af.Variable(1.0)
    with pytest.raises(af.TraceError, match=r"\.read\(\)"):
        af.function(lambda x: x * variable)(np.ones(2))


@pytest.mark.parametrize(
    "keys",
    [["b", "né", "?"], [b"b", "né".encode(), b"?"], np.array(["b", "né", "?"], np.dtypes.StringDType())],
)
def test_a_table_takes_any_kind_of_string(keys, tmp_path):
    table = af.Table(["né", "b"], [[1, 2], [3, 4]], default=0)
    af.save(tmp_path / "m.afb", af.function(lambda x: table.lookup(x)).trace(af.Spec(["n"], "string")))
    for lookup in (table.lookup, af.load(tmp_path / "m.afb")["main"]):
        assert lookup(np.array(keys)).tolist() == [[3, 4], [1, 2], [0, 0]]
        assert lookup([]).shape == (0, 2)


def test_a_table_gives_strings_as_bytes():
    f = af.function(lambda x: af.Table([7, 9], ["seven", "nine"], "?").lookup(x))
    np.testing.assert_array_equal(
        f(np.array([[9, 8]], np.int32)), np.array([[b"nine", b"?"]], object), strict=True
    )
    np.testing.assert_array_equal(f(7), np.array(b"seven", object), strict=True)


def test_a_lookup_of_failed_keys_can_be_recovered():
    table = af.Table([1], [10], 0)
    assert af.function(lambda x, i: af.recover(table.lookup(x[i]), -1))(np.array([1]), 5) == -1


@pytest.mark.parametrize(
    ("keys", "values", "default", "message"),
    [
        ([1, 1], [2, 3], 0, "1 is there 2 times"),
        ([1.5], [2], 0, "strings or integers"),
        ([1, 2], [3], 0, "one value for each"),
        ([1], [2], [0, 0], "doesn't fit"),
        ([1], [2], "none", "int64, not string"),
    ],
)
def test_a_bad_table_is_refused(keys, values, default, message):
    with pytest.raises(af.Error, match=message):
        af.Table(keys, values, default)
