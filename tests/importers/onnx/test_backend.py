"""The `onnx.backend` interface."""

import numpy as np
import pytest
from onnx import helper

import asyncflow as af
from asyncflow import onnx_backend
from tests.importers.onnx.peer import one_node, parsed, reals, texts

MODEL = parsed(
    "g (float[n] a, float[n] b) => (float[n] sum, float[n] less) { sum = Add (a, b)  less = Sub (a, b) }"
)
A, B = reals(5, 7), reals(1, 2)


def test_inputs_and_outputs_go_by_position_or_by_name():
    prepared = onnx_backend.prepare(MODEL)
    assert [output.tolist() for output in prepared.run([A, B])] == [[6, 9], [4, 5]]
    assert prepared.run({"b": B, "a": A})["less"].tolist() == [4, 5]


def test_a_model_may_be_a_path_or_bytes(tmp_path):
    (tmp_path / "m.onnx").write_bytes(MODEL.SerializeToString())
    for model in tmp_path / "m.onnx", str(tmp_path / "m.onnx"), MODEL.SerializeToString():
        assert onnx_backend.run_model(model, [A, B])[0].tolist() == [6, 9]


def test_strings_come_back_as_text():
    model, _ = one_node("StringConcat", texts("é"), texts("!"))
    assert onnx_backend.run_model(model, texts("café", "")).y0.tolist() == ["café!", "!"]


def test_an_optional_input_may_be_left_out_of_a_dict():
    prepared = onnx_backend.prepare(
        parsed("g (optional(float) x) => (bool y) { y = OptionalHasElement (x) }")
    )
    assert [prepared.run(inputs).y for inputs in ({}, {"x": np.float32(1)})] == [False, True]


def test_a_node_runs_alone_at_any_opset():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 2), np.float32)
    assert onnx_backend.run_node(node, [x])[0].max() == 0.5
    assert onnx_backend.run_node(node, [x], opset_version=11)[0].max() == 0.25
    with pytest.raises(af.SignatureError, match="takes 1 inputs, not 2"):
        onnx_backend.run_node(node, [x, x])


def test_only_the_cpu_is_offered():
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA:0")
    with pytest.raises(af.Error, match="runs on 'CPU'"):
        onnx_backend.prepare(MODEL, "CUDA")


def test_compatibility_is_whether_the_model_loads():
    assert onnx_backend.is_compatible(MODEL)
    assert not onnx_backend.is_compatible(one_node("local.Unknown", A)[0])


def test_inputs_that_do_not_fit_are_a_signature_error():
    with pytest.raises(af.SignatureError):
        onnx_backend.run_model(MODEL, [A[None], B])
