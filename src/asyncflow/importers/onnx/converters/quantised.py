"""Quantised ops: QuantizeLinear and DequantizeLinear around float ops, and the integer operators."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers, quantisation
from asyncflow.importers.common.arrays import along
from asyncflow.importers.common.narrow_weights import in_bytes
from asyncflow.importers.common.operands import astype, same, scalar
from asyncflow.importers.onnx.converters.casting import converted
from asyncflow.importers.onnx.converters.products import matmul, with_vectors
from asyncflow.importers.onnx.converters.windows import channels_last_conv
from asyncflow.importers.onnx.registry import MICROSOFT, converts
from asyncflow.importers.onnx.tensors import dtype_of
from asyncflow.importers.onnx.values import moved
from asyncflow.ir.dtypes import FLOAT32, UINT8, is_float


def spread(parameter: Any, x: Any, axis: int, block_size: int = 0) -> Any:
    """A scale or a zero point, for the whole of `x`, an axis of it or blocks, shaped to broadcast."""
    if parameter is None or parameter.ndim == 0:
        return parameter
    if block_size:
        return ops.take(parameter, ops.iota(x.shape[axis]) // block_size, axis=axis)
    if parameter.ndim > 1:
        return parameter
    return scalar(parameter) if same(parameter.shape[0], 1) else along(parameter, axis, x.ndim)


@converts("QuantizeLinear")
@converts("QuantizeLinear", domain=MICROSOFT)
def quantise(
    x: Any,
    scale: Any,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    dtype = dtype_of(output_dtype) if output_dtype else UINT8 if zero is None else zero.dtype
    working = dtype_of(precision) if precision else scale.dtype
    if not is_float(working) or working.itemsize == 1:
        working = FLOAT32
    scale = astype(spread(scale, x, axis, block_size), working)
    zero = np.zeros((), dtype) if zero is None else spread(zero, x, axis, block_size)
    if not is_float(dtype):
        return quantisation.quantise(astype(x, working), scale, zero, dtype)
    ratio = layers.widened(astype(x, working) / scale)
    return converted(ratio + astype(zero, ratio.dtype), dtype, bool(saturate))


@converts("DequantizeLinear")
@converts("DequantizeLinear", domain=MICROSOFT)
def dequantise(
    x: Any, scale: Any, zero: Any = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Any:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    x, zero = in_bytes(x), in_bytes(zero)
    scale, zero = (spread(parameter, x, axis, block_size) for parameter in (layers.widened(scale), zero))
    return astype(quantisation.dequantise(x, scale, zero), dtype)


@converts("DynamicQuantizeLinear")
def quantise_by_range(x: Any) -> Any:
    # The range always holds zero, which also gives an empty array one.
    values = ops.pad(ops.reshape(x, -1), np.zeros((), x.dtype), 0, 1, mode="constant")
    low, high = (op(values, axes=None, keepdims=False) for op in (ops.reduce_min, ops.reduce_max))
    scale = np.where(high == low, 1, (high - low) / 255)
    zero = quantisation.quantise(-low, scale, 0, UINT8)
    return quantisation.quantise(x, scale, zero, zero.dtype), scale, zero


def _zero_of(factor: Any, given: Any, axis: int) -> Any:
    """A zero point as the integer products take it: a scalar, or of the factor's rank."""
    zero = quantisation.zero_point_of(factor, spread(given, factor, axis))
    missing = tuple(range(factor.ndim - zero.ndim))
    return ops.expand_dims(zero, axes=missing) if zero.ndim and missing else zero


def integer_matmul(a: Any, a_zero: Any, b: Any, b_zero: Any) -> Any:
    """The exact product. Zero points are for the whole, or per row of `a` and per column of `b`."""
    if quantisation.are_bytes(a, b) and (b_zero is None or b_zero.ndim < 2):
        return with_vectors(
            lambda a, b: ops.integer_matmul(a, b, _zero_of(a, a_zero, -2), _zero_of(b, b_zero, -1)), a, b
        )
    a_zero, b_zero = spread(a_zero, a, -2), spread(b_zero, b, -1)
    return matmul(quantisation.centred(a, a_zero, np.float64), quantisation.centred(b, b_zero, np.float64))


def _integer_conv(x: Any, x_zero: Any, weights: Any, zero: Any, attributes: dict[str, Any]) -> Any:
    """The result has its channels last."""
    x_zero = quantisation.zero_point_of(x, x_zero if x_zero is None else scalar(x_zero))
    return channels_last_conv(moved(x, 1, -1), weights, x_zero, _zero_of(weights, zero, -1), **attributes)


def requantised(totals: Any, scale: Any, output_scale: Any, zero: Any) -> Any:
    """Integer totals in units of `scale`, in the output's units."""
    scaled = astype(totals, np.float32) * (layers.widened(scale) / layers.widened(output_scale))
    if is_float(zero.dtype):
        return converted(scaled + astype(zero, np.float32), zero.dtype, saturate=True)
    return quantisation.quantise(scaled, np.ones((), np.float32), zero, zero.dtype)


@converts("MatMulInteger")
def matmul_integer(a: Any, b: Any, a_zero: Any = None, b_zero: Any = None) -> Any:
    return astype(integer_matmul(a, a_zero, b, b_zero), np.int32)


@converts("ConvInteger")
def conv_integer(x: Any, weights: Any, x_zero: Any = None, weight_zero: Any = None, **attributes: Any) -> Any:
    return moved(_integer_conv(x, x_zero, weights, weight_zero, attributes), -1, 1)


@converts("QLinearMatMul")
def quantised_matmul(
    a: Any, a_scale: Any, a_zero: Any, b: Any, b_scale: Any, b_zero: Any, scale: Any, zero: Any
) -> Any:
    units = layers.widened(spread(a_scale, a, -2)) * layers.widened(spread(b_scale, b, -1))
    return requantised(integer_matmul(a, a_zero, b, b_zero), units, spread(scale, a, -2), spread(zero, a, -2))


@converts("QLinearConv")
@converts("QLinearConv", domain=MICROSOFT)
def quantised_conv(
    x: Any,
    x_scale: Any,
    x_zero: Any,
    weights: Any,
    weight_scale: Any,
    weight_zero: Any,
    scale: Any,
    zero: Any,
    bias: Any = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Any:
    totals = _integer_conv(moved(x, -1, 1) if channels_last else x, x_zero, weights, weight_zero, attributes)
    totals = totals if bias is None else totals + bias
    result = requantised(totals, scalar(x_scale) * weight_scale, scalar(scale), scalar(zero))
    return result if channels_last else moved(result, -1, 1)
