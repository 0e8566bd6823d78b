"""Builds small models, and compares what they give with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from asyncflow import onnx_backend
from tests.importers.onnx.standard_cases import assert_matches

IR_VERSION = 10


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(
        model if isinstance(model, str) else model.SerializeToString(), options
    )


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def whole(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def ints(*values, dtype=np.int64):
    return np.array(values, dtype)


def reals(*values):
    return np.array(values, np.float32)


def texts(*values):
    return np.array(values, object)


def parsed(text, opset=21):
    """A model from ONNX's text syntax, less its header."""
    imports = f'"": {opset}, "ai.onnx.ml": 3, "com.microsoft": 1, "local": 1'
    return onnx.parser.parse_model(f"<ir_version: {IR_VERSION}, opset_import: [{imports}]>\n{text}")


def one_node(op, *inputs, opset=21, outputs=1, given=1, **attributes):
    """A model of one node, and its arguments: the first `given` inputs. The rest are weights."""
    domain, _, name = op.rpartition(".")
    names = ["" if value is None else f"x{at}" for at, value in enumerate(inputs)]
    results = [f"y{at}" for at in range(outputs)] if isinstance(outputs, int) else outputs
    arrays = [(name, np.asarray(value)) for name, value in zip(names, inputs) if name]
    arguments = {name: array for name, array in arrays if int(name[1:]) < given}
    graph = helper.make_graph(
        [helper.make_node(name, names, results, domain=domain, **attributes)],
        name,
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim
            )
            for name, array in arguments.items()
        ],
        [onnx.ValueInfoProto(name=result) for result in results if result],
        [numpy_helper.from_array(array, name) for name, array in arrays if name not in arguments],
    )
    versions = (
        {"": 21, "ai.onnx.ml": opset if opset < 6 else 3}
        if domain == "ai.onnx.ml"
        else {"": opset, "com.microsoft": 1}
    )
    opsets = [helper.make_opsetid(*entry) for entry in versions.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION), arguments


def assert_agrees(model, *calls, rtol=1e-4, atol=1e-5, jit=False):
    ours, theirs = onnx_backend.prepare(model, jit=jit), session_of(model)
    for inputs in calls:
        assert_matches(
            list(ours.run(inputs)), [as_matrix(output) for output in theirs.run(None, inputs)], rtol, atol
        )


def as_matrix(output):
    """ZipMap's dicts, as the matrix that we give."""
    is_zipped = isinstance(output, list) and output and isinstance(output[0], dict)
    return np.array([list(row.values()) for row in output], np.float32) if is_zipped else output


def case(op, *inputs, **settings):
    """One entry of a table of nodes, named for its op and its scalar attributes."""
    shown = [f"{key}={value}" for key, value in settings.items() if isinstance(value, int | str)]
    return pytest.param(op, inputs, settings, id="-".join([op.rpartition(".")[2], *shown]))
