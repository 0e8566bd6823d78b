"""Elementwise builtins, activations and reductions. Each family yields small models."""

import numpy as np

from tests.importers.tflite.building import like, one, steps, text
from tests.importers.tflite.writer import Tensor, fixed

ACTIVATIONS = ("NONE", "RELU", "RELU6", "RELU_N1_TO_1")
QUANTISED = ("int8", "uint8", "int16")
COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")


def unary(n):
    names = "ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LOGISTIC NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1"
    for name in [*names.split(), "ROUND", "SIGN", "SIN", "SQUARE", "TANH", "ZEROS_LIKE"]:
        yield one(name, np.concatenate([n.normal(2, 4, scale=3), np.float32([[0, 0.5, -1.5, 2.5]])]))
        yield one(name, n.normal(0, 3))
    for name in ("LOG", "SQRT", "RSQRT"):
        yield one(name, n.positive(2, 5))
    for name in ("ABS", "NEG", "SIGN", "ZEROS_LIKE"):
        yield one(name, n.integers(-5, 5, 2, 4))
    yield one("GELU", n.normal(2, 5), approximate=True)
    yield one("LEAKY_RELU", n.normal(2, 5), alpha=1.5)
    yield one("PRELU", n.normal(2, 3, 4), fixed(n.normal(1, 4)))
    yield one("LOGICAL_NOT", n.flags(2, 3))
    for name in ("REAL", "IMAG", "COMPLEX_ABS"):
        yield one(name, n.normal(2, 6).view(np.complex64), out="float32")
    yield one("BUCKETIZE", np.float32([[-3, -1, 0, 0.5, 2, 9]]), out="int32", boundaries=[-1, 0.5, 2])
    yield one("BUCKETIZE", n.integers(-3, 4, 2, 5), out="int32", boundaries=[-1, 0.5, 2])


def binary(n):
    for name in ("ADD", "SUB", "MUL", "DIV"):
        for activation in ACTIVATIONS:
            yield one(name, n.normal(2, 3, 4, scale=4), n.normal(3, 1), activation=activation)
        yield one(name, n.integers(-20, 20, 2, 6), np.int32([1, -2, 3, -4, 5, 7]))
        yield one(name, n.normal(0, 3), n.normal())
    for name in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD"):
        yield one(name, n.normal(2, 4, scale=4), n.normal(4))
        yield one(name, n.integers(-20, 20, 2, 4), np.int32([3, -3, 7, -1]))
    yield one("ADD", n.integers(0, 2**40, 2, 2, dtype="int64"), n.integers(0, 9, 2, dtype="int64"))
    yield one("POW", n.positive(2, 3), n.normal(3))
    yield one("POW", n.integers(-4, 4, 2, 3), np.int32([0, 2, 3]))
    yield one("ATAN2", n.normal(2, 3), n.normal(2, 3))
    yield one("ADD_N", *(n.normal(2, 3) for _ in range(3)))
    yield one("BITWISE_XOR", n.stored("int16", 2, 3), n.stored("int16", 3))
    yield one("RIGHT_SHIFT", n.stored("int32", 2, 3), np.int32([0, 5, 31]))
    for name in ("LOGICAL_AND", "LOGICAL_OR"):
        yield one(name, n.flags(3, 4), n.flags(4))
    for name in COMPARISONS:
        yield one(name, n.integers(0, 3, 3, 4), n.integers(0, 3, 4), out="bool")
        yield one(name, n.normal(3, 4), n.normal(), out="bool")
        yield one(name, n.quantised("int8", 3, 4), n.quantised("int8", 4, scale=0.02), out="bool")
    yield one("EQUAL", text("a", "b", ""), text("b"), out="bool")
    yield one("SELECT", n.flags(3, 2), n.normal(3, 2), n.normal(3, 2), out="float32")
    yield one("SELECT", n.flags(3), n.normal(3, 2), n.normal(3, 2), out="float32")
    yield one("SELECT_V2", n.flags(3, 1), n.integers(0, 9, 2), n.integers(10, 19), out="int32")


def conversions(n):
    for source, target in [
        ("float32", "int32"),
        ("int64", "float32"),
        ("float32", "bool"),
        ("bool", "uint8"),
    ]:
        yield one("CAST", n.normal(2, 5, scale=2).astype(source), out=target)
    yield one("CAST", n.normal(2, 3), out="complex64")
    yield one("BITCAST", n.normal(2, 3), out="int32")
    yield one("BITCAST", n.stored("int32", 2, 3), out="uint8")
    yield one("BITCAST", n.stored("uint8", 3, 4), out="uint32")
    yield one("DEQUANTIZE", n.normal(2, 5).astype(np.float16), out="float32")
    yield one("DEQUANTIZE", n.weights(3, 4, 2, axis=1), out="float32")
    yield one("DEQUANTIZE", n.weights(3, 5, type="int4"), out="float32")
    for dtype in QUANTISED:
        yield one("DEQUANTIZE", n.quantised(dtype, 4, 8), out="float32")
        yield one("QUANTIZE", n.normal(8, 16, scale=4), out=steps(dtype))
        yield one("QUANTIZE", n.quantised("int8", 8, 16), out=steps(dtype))
    yield one("QUANTIZE", np.float32([[0.25, -0.25, 0.75, 0.24999999]]), out=Tensor("int8", None, 0.5))
    yield one("QUANTIZE", n.quantised("uint8", 8, 16), out=steps("int8", 0.031, -11))
    for bits in (8, 4):
        yield one("FAKE_QUANT", n.normal(4, 8), min=-1.1, max=0.9, bits=bits)


def quantised_arithmetic(n):
    for dtype in QUANTISED:
        for name in ("ADD", "SUB", "MUL"):
            for activation, shape in [("NONE", (16, 16)), ("RELU6", (16,))]:
                a, b = n.quantised(dtype, 16, 16), n.quantised(dtype, *shape, scale=0.013, shift=30)
                extra = {} if name == "MUL" else {"power_of_two_scale": False}
                yield one(name, a, b, out=steps(dtype), activation=activation, **extra)
        for name in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"):
            if dtype != "int16" or name == "RELU":
                yield one(name, n.quantised(dtype, 16, 16), out=steps(dtype))
        yield one("LEAKY_RELU", n.quantised(dtype, 16, 16), out=steps(dtype), alpha=0.2)
        for name in ("MAXIMUM", "MINIMUM"):
            yield one(name, n.quantised(dtype, 4, 4), n.quantised(dtype, 4))
        for name in ("MEAN", "SUM"):
            yield one(
                name,
                n.quantised(dtype, 4, 3, 5, 16),
                [1, 2],
                out=steps(dtype, 0.02 if name == "MEAN" else 0.3),
            )
            yield one(name, n.quantised(dtype, 32, 7), [-1], keep_dims=True)
        yield one("REDUCE_MAX", n.quantised(dtype, 4, 7), [1])
    for dtype in ("int8", "uint8"):
        for scale in (0.004, 0.031, 0.3):
            yield one(
                "HARD_SWISH", n.quantised(dtype, 32, 16, scale=scale), out=steps(dtype, scale / 2, -100)
            )
        yield one("PRELU", n.quantised(dtype, 16, 16), n.quantised(dtype, 16, scale=0.005), out=steps(dtype))
        yield one("LOGISTIC", n.quantised(dtype, 16, 16), out=steps(dtype, 1 / 256, -128))
        yield one("TANH", n.quantised(dtype, 16, 16), out=steps(dtype, 1 / 128, 0))
        yield one("GELU", n.quantised(dtype, 16, 16), out=steps(dtype))
    for name in ("ELU", "EXP", "ABS"):
        yield one(name, n.quantised("int8", 16, 16), out=steps("int8"))
    yield one(
        "SQUARED_DIFFERENCE",
        n.quantised("int8", 16, 16),
        n.quantised("int8", 16, scale=0.02),
        out=steps("int8", 0.1, -128),
    )


def quantised_normalisations(n):
    for dtype in ("int8", "uint8"):
        for scale, beta, length in [(0.031, 1.0, 10), (0.3, 1.0, 3), (0.004, 0.5, 100)]:
            x = n.quantised(dtype, 16, length, scale=scale)
            yield one("SOFTMAX", x, out=steps(dtype, 1 / 256, -128), beta=beta)
        yield one("L2_NORMALIZATION", n.quantised(dtype, 16, 10), out=steps(dtype, 1 / 128, 0))
    yield one("SOFTMAX", n.quantised("int8", 16, 10), out=Tensor("int16", None, 2**-16, -(2**15)), beta=1.0)
    yield one("EXP", n.quantised("int16", 16, 16), out=steps("int16", 0.3))
    for name in ("SQRT", "RSQRT"):
        yield one(name, fixed(n.integers(1, 2**15, 16, 16, dtype="int16"), 1e-4), out=steps("int16"))
    yield one("SQRT", n.quantised("int8", 16, 16, shift=-128), out=steps("int8", 0.012, -128))
    for scale in (0.031, 1e-4):
        x = n.quantised("int8", 16, 16, scale=scale, shift=-128)
        yield one("RSQRT", x, out=steps("int8", 0.003 / scale**0.5, -128))


def within_a_step(n):
    """LiteRT approximates these in fixed point."""
    for dtype in ("int8", "uint8"):
        yield one("LOG_SOFTMAX", n.quantised(dtype, 16, 10), out=steps(dtype, 1 / 16, 127))
    yield one("SOFTMAX", n.quantised("int16", 16, 10), out=Tensor("int16", None, 2**-15), beta=0.7)
    for name in ("GELU", "LOG"):
        yield one(name, n.quantised("int16", 16, 16), out=steps("int16"))
    yield one("LOGISTIC", n.quantised("int16", 16, 16), out=Tensor("int16", None, 2**-15))
    yield one("REDUCE_PROD", n.quantised("int8", 16, 2), [1], out=steps("int8", 0.1))


def normalisations(n):
    yield one("SOFTMAX", n.normal(2, 3, 5, scale=30), beta=1.0)
    yield one("SOFTMAX", n.normal(5), beta=0.3)
    yield one("LOG_SOFTMAX", n.normal(2, 5, scale=30))
    yield one("L2_NORMALIZATION", np.concatenate([n.normal(2, 5), np.zeros((1, 5), np.float32)]))


def default_kernels(n):
    """The reference kernel leaves out each window's last channel, unlike LiteRT's default one."""
    yield one("LOCAL_RESPONSE_NORMALIZATION", n.normal(2, 2, 2, 6), radius=2, bias=2.0, alpha=0.3, beta=0.75)


def reductions(n):
    for name in ("SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"):
        for axes, keep_dims in [([1], False), ([0, -1], True), ([1, -2], False), (2, False)]:
            yield one(name, n.normal(2, 3, 4), axes, keep_dims=keep_dims)
        yield one(name, n.integers(-9, 9, 4, 3), [1])
        yield one(name, n.normal(0, 3), [1])
    yield one("SUM", n.normal(2, 0), [1])
    for name in ("REDUCE_ALL", "REDUCE_ANY"):
        yield one(name, n.flags(6, 2), [1])
    for name in ("ARG_MAX", "ARG_MIN"):
        yield one(name, n.integers(0, 3, 4, 5), [-1], out="int32", output_type=2)
        yield one(name, n.normal(3, 4, 2), 1, out="int64", output_type=4)
        yield one(name, n.quantised("int8", 3, 4), 1, out="int64", output_type=4)
    for exclusive in (False, True):
        for reverse in (False, True):
            yield one("CUMSUM", n.normal(2, 4), -1, exclusive=exclusive, reverse=reverse)
    yield one("TOPK_V2", n.integers(0, 4, 3, 7), 4, out=["int32", "int32"])
    yield one("TOPK_V2", n.normal(2, 3, 7), np.array(2, np.int32), out=["float32", "int32"])
    yield one("TOPK_V2", x := n.quantised("int8", 2, 7), 3, out=[like(x), "int32"])
    yield one("UNIQUE", n.integers(0, 5, 9), out=["int32", "int32"])
    yield one("UNIQUE", np.float32([2, 1, 2, 0]), out=["float32", "int64"], index_type=4)
