"""Builtins that make, reshape, join, split and pad arrays."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.operands import cast, length_is_known, scalar, zero
from asyncflow.importers.stablehlo.converters.slicing import spaced
from asyncflow.importers.tensorflow.operands import integers, is_ranked
from asyncflow.importers.tflite.builtins.activations import activate
from asyncflow.importers.tflite.quantisation import dequantise, quantise
from asyncflow.importers.tflite.registry import Invocation, as_tensorflow, builtin, same_as_tensorflow

same_as_tensorflow(
    {
        "BROADCAST_ARGS": "BroadcastArgs", "BROADCAST_TO": "BroadcastTo", "EXPAND_DIMS": "ExpandDims",
        "FILL": "Fill", "MATRIX_DIAG": "MatrixDiag", "MATRIX_SET_DIAG": "MatrixSetDiag", "RANGE": "Range",
        "RANK": "Rank", "REVERSE_V2": "ReverseV2", "TILE": "Tile", "TRANSPOSE": "Transpose",
        "ZEROS_LIKE": "ZerosLike",
    },
    stored=True,
)  # fmt: skip


@builtin("SHAPE", stored=True)
def shape_of(node: Invocation, x: Any) -> Any:
    return cast(ops.shape(x), node.output.dtype)


@builtin("RESHAPE", stored=True)
def reshape(node: Invocation, x: Any, shape: Any = None) -> Any:
    if shape is not None and not length_is_known(shape):
        return ops.reshape_to(x, shape)
    if shape is not None and shape.ndim == 1:
        return ops.reshape(x, *integers(shape))
    # Old files give the shape as an option, and a scalar's as [0].
    return ops.reshape(x, *(() if node.options.new_shape == (0,) else node.options.new_shape))


@builtin("SQUEEZE", stored=True)
def squeeze(node: Invocation, x: Any) -> Any:
    return as_tensorflow("Squeeze", x, squeeze_dims=node.options.axes)


def _in_output_steps(node: Invocation, operands: tuple[Any, ...]) -> list[Any]:
    """Old uint8 models join arrays of different scales."""
    target = node.output
    if target.quantisation is None:
        return list(operands)
    return [
        x if (source.scale, source.zero_point) == (target.scale, target.zero_point)
        else quantise(dequantise(x, source), target)
        for x, source in zip(operands, map(node.input, range(len(operands))))
    ]  # fmt: skip


@builtin("CONCATENATION", stored=True)
def concatenate(node: Invocation, *operands: Any) -> Any:
    joined = ops.concatenate(*_in_output_steps(node, operands), axis=node.options.axis)
    if node.output.quantisation is None or node.options.activation == "NONE":
        return activate(joined, node.options.activation)
    return quantise(activate(dequantise(joined, node.output), node.options.activation), node.output)


@builtin("PACK", stored=True)
def pack(node: Invocation, *operands: Any) -> Any:
    return as_tensorflow("Pack", *operands, axis=node.options.axis)


@builtin("UNPACK", stored=True)
def unpack(node: Invocation, x: Any) -> Any:
    return as_tensorflow("Unpack", x, num=len(node.operator.outputs), axis=node.options.axis)


@builtin("SPLIT", stored=True)
def split(node: Invocation, axis: Any, x: Any) -> Any:
    return as_tensorflow("Split", axis, x, num_split=len(node.operator.outputs))


@builtin("SPLIT_V", stored=True)
def split_unevenly(node: Invocation, x: Any, sizes: Any, axis: Any) -> Any:
    return as_tensorflow("SplitV", x, sizes, axis, num_split=len(node.operator.outputs))


def stored_zero(node: Invocation) -> Any:
    target = node.output
    return np.array(target.zero_point, target.dtype) if target.quantisation else zero(target.dtype)


@builtin("PAD", "PADV2", stored=True)
def pad(node: Invocation, x: Any, widths: Any, fill: Any = None) -> Any:
    fill = stored_zero(node) if fill is None else scalar(fill)
    return ops.pad(x, fill, *integers(widths, 2 * x.ndim if is_ranked(x) else None), mode="constant")


@builtin("MIRROR_PAD", stored=True)
def mirror_pad(node: Invocation, x: Any, widths: Any) -> Any:
    return as_tensorflow("MirrorPad", x, widths, mode=node.options.mode.upper())


@builtin("ONE_HOT", stored=True)
def one_hot(node: Invocation, *operands: Any) -> Any:
    indices, *scalars = operands
    return as_tensorflow("OneHot", indices, *map(scalar, scalars), axis=node.options.axis)


@builtin("DILATE", stored=True)
def dilate(node: Invocation, x: Any, dilations: Any, fill: Any) -> Any:
    for axis, gap in enumerate(integers(dilations)):
        x = spaced(x, scalar(fill), axis, gap - 1)
    return x
