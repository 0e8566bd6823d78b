"""Builtins that work element by element."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.tflite.builtins.activations import activate
from asyncflow.importers.tflite.quantisation import centred, dequantise, rescale, saturate
from asyncflow.importers.tflite.registry import (
    Invocation,
    as_tensorflow,
    builtin,
    integer_form,
    same_as_tensorflow,
)

_UFUNCS: dict[str, np.ufunc] = {
    "ABS": np.absolute, "ATAN2": np.arctan2, "BITWISE_XOR": np.bitwise_xor, "CEIL": np.ceil,
    "COMPLEX_ABS": np.absolute, "COS": np.cos, "EQUAL": np.equal, "EXP": np.exp, "FLOOR": np.floor,
    "GREATER": np.greater, "GREATER_EQUAL": np.greater_equal, "LESS": np.less, "LESS_EQUAL": np.less_equal,
    "LOG": np.log, "LOGICAL_AND": np.logical_and, "LOGICAL_NOT": np.logical_not, "LOGICAL_OR": np.logical_or,
    "MAXIMUM": np.maximum, "MINIMUM": np.minimum, "NEG": np.negative, "NOT_EQUAL": np.not_equal,
    "POW": np.power, "ROUND": np.rint, "SIGN": np.sign, "SIN": np.sin, "SQRT": np.sqrt, "SQUARE": np.square,
    "TANH": np.tanh,
}  # fmt: skip
_FUSING: dict[str, np.ufunc] = {"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply}

same_as_tensorflow(
    {
        "ADD_N": "AddN", "FLOOR_MOD": "FloorMod", "IMAG": "Imag", "REAL": "Real", "RIGHT_SHIFT": "RightShift",
        "SELECT": "Select", "SELECT_V2": "SelectV2",
    }
)  # fmt: skip


@builtin(*_UFUNCS)
def ufunc(node: Invocation, *operands: Any) -> Any:
    return ops.UFUNCS[_UFUNCS[node.operator.name]](*operands)


@builtin(*_FUSING)
def with_activation(node: Invocation, a: Any, b: Any) -> Any:
    return activate(ops.UFUNCS[_FUSING[node.operator.name]](a, b), node.options.activation)


def _wide_enough(x: Any) -> Any:
    """A dtype for the steps between stored integers. Vectors hold twice as many of the narrower."""
    return np.int32 if x.dtype.itemsize == 1 else np.int64


def _on_common_scale(node: Invocation, a: Any, b: Any, headroom: int) -> tuple[Any, Any, float]:
    """Both operands in one finer step, and twice the larger of their scales."""
    common = 2 * float(max(node.input(0).scale, node.input(1).scale))
    a, b = (
        rescale(centred(x, tensor, _wide_enough(x)) << headroom, float(tensor.scale) / common)
        for x, tensor in ((a, node.input(0)), (b, node.input(1)))
    )
    return a, b, common


@integer_form("ADD", "SUB")
def quantised_sum(node: Invocation, a: Any, b: Any) -> Any:
    headroom = 20 if node.output.dtype.itemsize == 1 else 15
    a, b, common = _on_common_scale(node, a, b, headroom)
    steps = rescale(_FUSING[node.operator.name](a, b), common / (2**headroom * float(node.output.scale)))
    return saturate(steps, node.output, node.options.activation)


@integer_form("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", bits=8)
def quantised_comparison(node: Invocation, a: Any, b: Any) -> Any:
    a, b = (rescale(centred(x, node.input(at)) << 8, node.input(at).scale) for at, x in enumerate((a, b)))
    return ufunc(node, a, b)


@integer_form("MUL")
def quantised_product(node: Invocation, a: Any, b: Any) -> Any:
    first, second = node.input(0), node.input(1)
    steps = rescale(
        centred(a, first, _wide_enough(a)) * centred(b, second, _wide_enough(a)),
        float(first.scale) * float(second.scale) / float(node.output.scale),
    )
    return saturate(steps, node.output, node.options.activation)


@builtin("SQUARED_DIFFERENCE")
def squared_difference(node: Invocation, a: Any, b: Any) -> Any:
    return np.square(a - b)


@integer_form("SQUARED_DIFFERENCE")
def quantised_squared_difference(node: Invocation, a: Any, b: Any) -> Any:
    headroom = 7 if node.output.dtype.itemsize == 1 else 0
    a, b, common = _on_common_scale(node, a, b, headroom)
    factor = common * common / (4**headroom * float(node.output.scale))
    return saturate(rescale(np.square(a - b), factor), node.output)


@integer_form("ABS")
def quantised_absolute(node: Invocation, x: Any) -> Any:
    steps = np.absolute(centred(x, node.input(0)))
    return saturate(rescale(steps, float(node.input(0).scale) / float(node.output.scale)), node.output)


@integer_form("SQRT")
def quantised_root(node: Invocation, x: Any) -> Any:
    """LiteRT rounds it down."""
    real = np.maximum(dequantise(x, node.input(0)), 0)
    return saturate(np.floor(np.sqrt(real) / node.output.scale), node.output)


@builtin("DIV")
def divide(node: Invocation, a: Any, b: Any) -> Any:
    return activate(as_tensorflow("Div", a, b), node.options.activation)


@builtin("FLOOR_DIV")
def floor_divide(node: Invocation, a: Any, b: Any) -> Any:
    return (
        as_tensorflow("FloorDiv", a, b)
        if a.dtype.kind in "iu"
        else np.floor(a.astype(np.float64) / b).astype(a.dtype)
    )


@builtin("RSQRT")
def reciprocal_root(node: Invocation, x: Any) -> Any:
    return np.reciprocal(np.sqrt(x))
