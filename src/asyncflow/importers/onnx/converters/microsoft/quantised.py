"""Quantised operators that the standard lacks, and weights packed into a few bits each."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.errors import UnsupportedError
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.importers.common import layers, narrow_weights, quantisation
from asyncflow.importers.common.folding import at_load
from asyncflow.importers.common.operands import astype, scalar
from asyncflow.importers.onnx.converters import activations, products, quantised, recurrent, windows
from asyncflow.importers.onnx.converters.microsoft.fused import embed_layer_norm
from asyncflow.importers.onnx.converters.quantised import integer_matmul, spread
from asyncflow.importers.onnx.registry import MICROSOFT, NodeUse, chosen, converts
from asyncflow.importers.onnx.values import moved, part
from asyncflow.ir.dtypes import FLOAT32, dtype_name, is_float

# What the sixteen codes of bitsandbytes stand for, by `quant_type`: FP4, and the normal quantiles of NF4.
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_BNB4_LEVELS = {
    0: [*_FP4, *-_FP4],
    1: [
        -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
    ],
}  # fmt: skip


def _real(x: Any, scale: Any, zero: Any) -> Any:
    return quantisation.dequantise(x, scalar(scale), zero if zero is None else scalar(zero))


def _whole(x: Any, scale: Any, zero: Any, dtype: Any) -> Any:
    return quantisation.quantise(x, scalar(scale), 0 if zero is None else scalar(zero), dtype)


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    def convert(
        x: Any,
        x_scale: Any,
        x_zero: Any,
        scale: Any,
        zero: Any = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Any:
        result = function(_real(moved(x, -1, 1) if channels_last else x, x_scale, x_zero), **attributes)
        return _whole(moved(result, 1, -1) if channels_last else result, scale, zero, x.dtype)

    return convert


def _binary(ufunc: np.ufunc) -> Callable[..., Any]:
    def convert(
        a: Any, a_scale: Any, a_zero: Any, b: Any, b_scale: Any, b_zero: Any, scale: Any, zero: Any = None
    ) -> Any:
        return _whole(ufunc(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), scale, zero, a.dtype)

    return convert


def _softmax(x: Any, *, opset: int, axis: int = -1) -> Any:
    return activations.softmax(NodeUse(opset, (True,)), x, axis=axis)


converts("QLinearAdd", domain=MICROSOFT)(_binary(np.add))
converts("QLinearMul", domain=MICROSOFT)(_binary(np.multiply))
converts("QLinearAveragePool", domain=MICROSOFT)(_unary(windows.average_pool))
converts("QLinearGlobalAveragePool", domain=MICROSOFT)(_unary(windows.global_average_pool))
converts("QLinearLeakyRelu", domain=MICROSOFT)(_unary(activations.leaky_relu))
converts("QLinearSigmoid", domain=MICROSOFT)(_unary(layers.sigmoid))
converts("QLinearSoftmax", domain=MICROSOFT)(_unary(_softmax))


@converts("QLinearConcat", domain=MICROSOFT)
def concatenate(scale: Any, zero: Any, *inputs: Any, axis: int) -> Any:
    parts = map(_real, inputs[::3], inputs[1::3], inputs[2::3])
    return _whole(ops.concatenate(*parts, axis=axis), scale, zero, zero.dtype)


@converts("QLinearWhere", domain=MICROSOFT)
def where(condition: Any, *inputs: Any) -> Any:
    yes, no, (scale, zero) = inputs[:3], inputs[3:6], inputs[6:]
    return _whole(ops.where(condition, _real(*yes), _real(*no)), scale, zero, zero.dtype)


@converts("QGemm", domain=MICROSOFT)
def gemm(
    a: Any,
    a_scale: Any,
    a_zero: Any,
    b: Any,
    b_scale: Any,
    b_zero: Any,
    bias: Any = None,
    scale: Any = None,
    zero: Any = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    totals = integer_matmul(a.T if transA else a, a_zero, b.T if transB else b, b_zero)
    totals, units = totals if bias is None else astype(totals, np.int32) + bias, alpha * a_scale * b_scale
    return (
        astype(totals, np.float32) * units
        if scale is None
        else quantised.requantised(totals, units, scale, zero)
    )


@converts("MatMulInteger16", domain=MICROSOFT)
def matmul_integer16(a: Any, b: Any) -> Any:
    return astype(
        astype(integer_matmul(a, None, b, None), np.int64),
        np.uint32 if a.dtype == b.dtype == np.uint16 else np.int32,
    )


@converts("MatMulIntegerToFloat", domain=MICROSOFT)
def scaled_matmul(
    a: Any, b: Any, a_scale: Any, b_scale: Any, a_zero: Any = None, b_zero: Any = None, bias: Any = None
) -> Any:
    units = layers.widened(spread(a_scale, a, -1)) * layers.widened(spread(b_scale, b, -1))
    result = astype(integer_matmul(a, a_zero, b, b_zero), np.float32) * units
    return astype(result if bias is None else result + layers.widened(bias), b_scale.dtype)


@converts("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_matmul(a: Any, b: Any, b_scale: Any, b_zero: Any = None, bias: Any = None) -> Any:
    a, a_scale, a_zero = quantised.quantise_by_range(a)
    return scaled_matmul(a, b, a_scale, b_scale, a_zero, b_zero, bias)


@converts("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_lstm(x: Any, w: Any, r: Any, *inputs: Any, **attributes: Any) -> Any:
    """The weights are dequantised, and the activations stay floats."""
    *others, w_scale, w_zero, r_scale, r_zero = inputs

    def real(weights: Any, scale: Any, zero: Any) -> Any:
        scale, zero = (ops.reshape(values, weights.shape[0], 1, -1) for values in (scale, zero))
        return moved(quantisation.dequantise(weights, scale, zero), 2, 1)

    return recurrent.lstm(x, real(w, w_scale, w_zero), real(r, r_scale, r_zero), *others, **attributes)


@converts("QEmbedLayerNormalization", domain=MICROSOFT)
def quantised_embedding(ids: Any, segment_ids: Any, *inputs: Any, epsilon: float = 1e-12) -> Any:
    tables, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    real = (x if x is None else _real(x, scale, zero) for x, scale, zero in zip(tables, scales, zeros))
    return embed_layer_norm(*(ids, segment_ids, *real, mask), epsilon=epsilon)[:2]


def _unpacked(packed: Any, bits: int) -> Any:
    """The fields of the bytes along the last axis, low bits first."""
    if 8 % bits:
        raise UnsupportedError(f"bits={bits} is not one of 2, 4 and 8")
    fields = (ops.expand_dims(packed, axes=(-1,)) >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(
        2**bits - 1
    )
    return ops.reshape(fields, *packed.shape[:-1], packed.shape[-1] * (8 // bits))


@converts("MatMulNBits", domain=MICROSOFT, widens=True)
def packed_matmul(
    a: Any,
    packed: Any,
    scales: Any,
    zeros: Any = None,
    groups: Any = None,
    bias: Any = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Any:
    if weight_prepacked:
        raise UnsupportedError(
            "its weights are packed for one processor; export them with weight_prepacked=0"
        )

    known = not any(isinstance(each, Tracer) for each in (packed, scales, zeros))
    if known and groups is None and a.dtype == FLOAT32 and bits in (2, 4, 8) and min(K, N, block_size) > 0:
        # Level 4 asks for activations in bytes. The others allow at least bfloat16, and get float32.
        weights = narrow_weights.in_blocks(packed, scales, zeros, (K, N), bits, block_size)
        if weights is not None:
            result = narrow_weights.multiplied(a, weights, rounds=accuracy_level == 4)
            return result if bias is None else result + bias

    def expanded(packed: Any, scales: Any, zeros: Any, groups: Any) -> Any:
        codes = ops.ensure_shape(part(_unpacked(ops.reshape(packed, N, -1), bits), 0, K), N, K)
        groups = ops.iota(K) // block_size if groups is None else part(groups, 0, K)
        if zeros is None:
            zeros = np.array(2 ** (bits - 1))
        else:
            zeros = ops.reshape(zeros, N, -1)
            zeros = ops.take(zeros if is_float(zeros.dtype) else _unpacked(zeros, bits), groups, axis=1)
        return quantisation.dequantise(codes, ops.take(ops.reshape(scales, N, -1), groups, axis=1), zeros)

    result = products.matmul(a, at_load(expanded, packed, scales, zeros, groups).T)
    return result if bias is None else result + bias


@converts("MatMulBnb4", domain=MICROSOFT, widens=True)
def levelled_matmul(
    a: Any,
    packed: Any,
    scales: Any,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Any:
    """Blocks run on from one row of the weights to the next, and a byte's high bits come first."""
    levels = np.array(chosen(_BNB4_LEVELS, quant_type, "quant_type"), a.dtype)

    is_known = not any(isinstance(each, Tracer) for each in (packed, scales)) and packed.dtype == np.uint8
    if is_known and transB and a.dtype == FLOAT32 and min(K, N, block_size) > 0 and K % block_size == 0:
        swapped = np.asarray(packed) << 4 | np.asarray(packed) >> 4
        if narrow := narrow_weights.in_blocks(swapped, scales, None, (K, N), 4, block_size):
            return narrow_weights.multiplied(a, narrow._replace(levels=tuple(levels.tolist())))

    def expanded(packed: Any, scales: Any) -> Any:
        codes = ops.reshape(layers.flipped(_unpacked(ops.reshape(packed, -1, 1), 4), 1), -1)
        values = ops.take(levels, part(codes, 0, N * K), axis=0)
        return ops.reshape(values * spread(scales, values, 0, block_size), N, K)

    weights = at_load(expanded, packed, scales)
    return products.matmul(a, weights.T if transB else weights)


@converts("GatherBlockQuantized", domain=MICROSOFT)
def packed_gather(
    data: Any,
    indices: Any,
    scales: Any,
    zeros: Any = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Any:
    is_packed = data.dtype == np.uint8
    gather_axis, quantize_axis, size = (
        gather_axis % data.ndim,
        quantize_axis % data.ndim,
        data.shape[gather_axis],
    )
    inside = (indices >= -size) & (indices < size)
    rows = np.where(inside, indices % size, 0)
    is_nibbles = isinstance(data, np.ndarray) and dtype_name(data.dtype) in ("int4", "uint4")
    if is_nibbles and gather_axis < data.ndim - 1 and data.shape[-1] % 2 == 0:
        # An array of these takes a byte for each.
        shift = np.uint8(8 * (dtype_name(data.dtype) == "int4"))
        pairs = narrow_weights.two_to_a_byte(np.asarray(data).astype(np.int8).view(np.uint8) + shift)
        picked = astype(_unpacked(ops.take(pairs, rows, axis=gather_axis), 4), np.int8) - np.int8(shift)
        zeros = None if zeros is None else astype(zeros, np.int8)
    else:
        picked = ops.take(data, rows, axis=gather_axis)
        picked = _unpacked(picked, bits) if is_packed else picked

    def per_element(values: Any) -> Any:
        # An axis of size 1 serves every row.
        blocks = rows // (block_size or size) if gather_axis == quantize_axis else rows
        values = ops.take(values, np.minimum(blocks, values.shape[gather_axis] - 1), axis=gather_axis)
        axis = quantize_axis + (indices.ndim - 1) * (quantize_axis > gather_axis)
        return values if gather_axis == quantize_axis else spread(values, picked, axis, block_size)

    if zeros is not None:
        zeros = per_element(_unpacked(zeros, bits) if is_packed else zeros)
    elif is_packed:
        zeros = np.array(2 ** (bits - 1))
    result = quantisation.dequantise(picked, per_element(scales), zeros)
    inside = ops.expand_dims(inside, axes=tuple(range(indices.ndim, result.ndim - gather_axis)))
    return ops.where(inside, result, np.zeros((), result.dtype))
