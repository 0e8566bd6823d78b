"""Weights that a model stores in a few bits stay so, and give ONNX Runtime's answers."""

import numpy as np
import onnx
import pytest

import asyncflow as af
from asyncflow.ir.dtypes import DTYPES
from tests.importers.onnx.peer import floats, one_node, session_of, whole
from tests.passes.test_encoding import onnx_model
from tests.passes.test_precision import op_names, saved_size

DEPTH, COLUMNS = 256, 300
X = floats(2, 3, DEPTH)


def check(model, tmp_path, bytes_per_weight, x=X, tolerance=1e-5, peer=None):
    onnx.save(model, tmp_path / "model.onnx")
    feeds = {model.graph.input[0].name: x}
    (wanted,) = session_of(peer or model).run(None, feeds)
    for jit in (False, True):
        function = af.load(tmp_path / "model.onnx", jit=jit)["main"]
        (result,) = function(**feeds).values()
        np.testing.assert_allclose(result, wanted, 0, tolerance * np.abs(wanted).max(), strict=True)
    assert saved_size(function, tmp_path) < DEPTH * COLUMNS * bytes_per_weight * 1.08 + 3000
    return function, np.abs(result - wanted).max() / np.abs(wanted).max()


def packed_product(bits, block, zeros=None, dtype=np.float32, **attributes):
    count = -(-DEPTH // block)
    inputs = [whole(np.uint8, COLUMNS, count, block * bits // 8), floats(COLUMNS, count).astype(dtype) / 16]
    inputs += {
        "packed": [whole(np.uint8, COLUMNS, -(-count * bits // 8))],
        "float": [floats(COLUMNS, count) + 8],
    }.get(zeros, [])
    sizes = {"K": DEPTH, "N": COLUMNS, "bits": bits, "block_size": block}
    return one_node("com.microsoft.MatMulNBits", X.astype(dtype), *inputs, **sizes, **attributes)[0]


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "size"),
    [
        (4, 32, None, 0.625),
        (4, 128, "packed", 0.54),
        (4, 32, "float", 0.75),
        (8, 256, "packed", 1.02),
        (2, 32, None, 0.66),
    ],
)
def test_matmul_n_bits(tmp_path, bits, block, zeros, size):
    check(packed_product(bits, block, zeros), tmp_path, size)


def test_half_precision_scales_stay_short(tmp_path):
    check(packed_product(4, 32, dtype=np.float16), tmp_path, 0.5625, X.astype(np.float16), 2e-3)


def test_activations_are_rounded_only_where_the_model_asks(tmp_path):
    model = packed_product(4, 32, accuracy_level=4)
    assert check(model, tmp_path, 0.625, tolerance=0.02, peer=packed_product(4, 32))[1] > 1e-3


@pytest.mark.parametrize("kind", [0, 1])
def test_bitsandbytes(tmp_path, kind):
    inputs = whole(np.uint8, COLUMNS * DEPTH // 2), floats(COLUMNS * DEPTH // 64)
    sizes = {"K": DEPTH, "N": COLUMNS, "block_size": 64, "quant_type": kind}
    check(one_node("com.microsoft.MatMulBnb4", X, *inputs, **sizes)[0], tmp_path, 0.5625)


def codes(dtype, *shape):
    return (whole(np.uint8, *shape) % (16 if "4" in dtype else 255)).astype(DTYPES[dtype])


@pytest.mark.parametrize(
    ("dtype", "layout", "scales", "has_zeros", "size"),
    [
        ("int8", "", (), False, 1.02),
        ("uint8", "<axis = 1>", (COLUMNS,), True, 1.03),
        ("int8", "<axis = 0, block_size = 64>", (4, COLUMNS), True, 1.08),
        ("int4", "<axis = 0, block_size = 32>", (8, COLUMNS), False, 0.625),
        ("uint4", "<axis = 0, block_size = 96>", (3, COLUMNS), True, 0.63),
    ],
)
def test_weights_that_are_dequantised_for_a_product(tmp_path, dtype, layout, scales, has_zeros, size):
    weights = {"w": codes(dtype, DEPTH, COLUMNS), "s": np.abs(floats(*scales)) + np.float32(0.1)}
    weights |= {"z": codes(dtype, *scales)} if has_zeros else {}
    nodes = f"real = DequantizeLinear{layout}({', '.join(weights)})  y = MatMul(x, real)"
    model = onnx_model(f"(float[2, 3, {DEPTH}] x) => (float[2, 3, {COLUMNS}] y) {{ {nodes} }}", **weights)
    model.opset_import[0].version, model.ir_version = 21, 10
    assert op_names(check(model, tmp_path, size)[0]) == {"constant", "narrow_matmul"}


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_a_table_of_nibbles(tmp_path, dtype):
    tables = {"w": codes(dtype, COLUMNS, DEPTH), "s": floats(COLUMNS, 8), "z": codes(dtype, COLUMNS, 8)}
    node = "y = com.microsoft.GatherBlockQuantized<block_size = 32>(w, x, s, z)"
    model = onnx_model(f"(int64[3] x) => (float[3, {DEPTH}] y) {{ {node} }}", **tables)
    model.opset_import.add(domain="com.microsoft", version=1)
    model.opset_import[0].version, model.ir_version = 21, 10
    check(model, tmp_path, 0.66, np.array([0, 299, -2]))
