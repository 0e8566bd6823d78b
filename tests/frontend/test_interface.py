import numpy as np
import pytest

import asyncflow as af
from asyncflow.frontend.interface import Interface, default_signature

ROWS = af.Spec(["n", 2], "float32")
X = np.arange(4, dtype="float32").reshape(2, 2)


def test_a_bare_result_is_called_output():
    interface = Interface(af.function(lambda x: x * 2).trace(ROWS))
    assert {name: port.spec for name, port in interface.inputs.items()} == {"x": ROWS}
    assert list(interface.outputs) == ["output"]
    np.testing.assert_array_equal(interface.call({"x": X})["output"], X * 2)


def test_nested_structures_are_named_by_path():
    @af.function
    def nested(features, *rest, scale=2.0):
        return {"sum": features["a"] + features["b"][0], "pair": (rest[0] * scale, None, rest[0] + 1)}

    interface = Interface(nested.trace({"a": ROWS, "b": [ROWS]}, ROWS))
    assert list(interface.inputs) == ["features.a", "features.b.0", "rest.0", "scale"]
    assert [port.optional for port in interface.inputs.values()] == [False, False, False, True]
    outputs = interface.call({"features.a": X, "features.b.0": X * 10, "rest.0": X * 100})
    expected = {"sum": X * 11, "pair.0": X * 200, "pair.2": X * 100 + 1}
    np.testing.assert_equal(outputs, expected)


def test_a_call_never_makes_a_new_trace():
    interface = Interface(af.function(lambda x: x * 2).trace(ROWS))
    with pytest.raises(af.SignatureError, match=r"should be float32\[n, 2\]"):
        interface.call({"x": np.zeros((2, 3), "float32")})


@pytest.mark.parametrize(("inputs", "message"), [({}, "'x' is missing"), ({"x": X, "y": X}, "no input 'y'")])
def test_wrong_names_are_listed_with_the_right_ones(inputs, message):
    with pytest.raises(af.SignatureError, match=f"{message}. The inputs are: x"):
        Interface(af.function(lambda x: x * 2).trace(ROWS)).call(inputs)


def test_names_that_flatten_alike_are_refused():
    with pytest.raises(af.SignatureError, match=r"flatten to 'a\.b'"):
        Interface(af.function(lambda x: {"a.b": x, "a": {"b": x}}).trace(ROWS))


def test_the_default_signature_is_serving_default_or_the_only_one():
    assert default_signature(["a", "serving_default"]) == "serving_default"
    assert default_signature(["a"]) == "a"
    assert default_signature(["a", "b"]) is None


def test_rows_are_counted_only_in_calls_that_the_proof_covers():
    interface = Interface(af.function(lambda x, y, k: (x + y) * k).trace(ROWS, ROWS, af.Spec([], "float32")))
    k = np.array(2, "float32")
    assert (interface.why_not_per_row, interface.shared_inputs) == (None, {"k"})
    assert interface.rows_in({"x": X, "y": X, "k": k}) == 2
    assert interface.rows_in({"x": X, "y": X[:1], "k": k}) is None
    assert interface.rows_in({"x": X, "y": X.astype("float64"), "k": k}) is None
    assert interface.rows_in({"x": X, "y": X[:, :1], "k": k}) is None


def test_a_function_that_mixes_rows_says_where():
    assert "test_interface.py" in Interface(af.function(lambda x: x - x.sum(0)).trace(ROWS)).why_not_per_row
