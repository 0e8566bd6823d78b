"""The node cases of the ONNX standard, and other ways of stating each one."""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from asyncflow.importers.onnx.cases import MAX_OPEN_RANK
from asyncflow.ir.dtypes import as_array, is_float

# Their expected values are one generator's draws, so only the dtypes and shapes can match.
RANDOM = {
    *(f"test_bernoulli{kind}{form}" for kind in ("", "_double", "_seed") for form in ("", "_expanded")),
    *(f"test_training_dropout{kind}{mask}" for kind in ("", "_default") for mask in ("", "_mask")),
}


@cache
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Making the expected values overflows on purpose.
        return {case.name: case for case in load_model_tests(kind="node")}


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value if value is None else np.asarray(value)


def assert_matches(got, want, rtol, atol, values=True):
    if want is None or isinstance(want, list):
        assert (got is None) == (want is None)
        assert len(got or ()) == len(want or ())
        for a, b in zip(got or (), want or ()):
            assert_matches(a, b, rtol, atol, values)
        return
    got, want = as_array(got), as_array(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if values and is_float(want.dtype):
        # As the standard's own runner does, bfloat16 is allowed two of its steps.
        rtol = max(rtol, 2**-6) if want.dtype.name == "bfloat16" else rtol
        np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol)
    elif values and want.dtype.kind == "c":
        np.testing.assert_allclose(got, want, rtol, atol)
    elif values:
        np.testing.assert_array_equal(got, want)


def _with_constants(model, inputs, kept):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    del copy.graph.input[:]
    remaining = []
    for at, (declared, value) in enumerate(zip(model.graph.input, inputs)):
        if at < kept or not declared.type.HasField("tensor_type"):
            copy.graph.input.append(declared)
            remaining.append(value)
        else:
            copy.graph.initializer.append(numpy_helper.from_array(value, declared.name))
    return copy, remaining


def all_constant(model, inputs):
    return _with_constants(model, inputs, kept=0)


def sizes_unknown(model, inputs):
    """As exporters write it: the first input has free sizes, and the rest are weights."""
    copy, inputs = _with_constants(model, inputs, kept=1)
    for declared in copy.graph.input:
        for size in declared.type.tensor_type.shape.dim:
            size.Clear()
    return copy, inputs


def rank_unknown(model, inputs):
    copy, inputs = _with_constants(model, inputs, kept=1)
    for declared in copy.graph.input:
        if (
            declared.type.HasField("tensor_type")
            and len(declared.type.tensor_type.shape.dim) <= MAX_OPEN_RANK
        ):
            declared.type.tensor_type.ClearField("shape")
    return copy, inputs
