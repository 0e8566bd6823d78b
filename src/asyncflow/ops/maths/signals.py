"""Fourier transforms along the last axis, in which the inverse divides by the length; and convolution."""

from functools import partial
from typing import Any, Literal

import numpy as np

from asyncflow.ir import Array, Op, Size, TensorType, Value, dims, tensor
from asyncflow.ops.arrays.elementwise import define_elementwise
from asyncflow.ops.arrays.shapes import iota
from asyncflow.ops.registry import define
from asyncflow.ops.rules import (
    require,
    rows_before_last,
    same_dtype,
    same_size,
    size_of,
    with_axis,
)

# A transform takes about this many steps for each element.
STEPS_PER_ELEMENT = 16

Overlap = Literal["full", "same", "valid"]


def _transform_cost(op: Op) -> Size:
    return dims.product(op.operands[0].shape) * STEPS_PER_ELEMENT


_define_transform = partial(define, cost=_transform_cost, rows=rows_before_last)


def _fft_type(x: Value, *, inverse: bool) -> TensorType:
    require(x.dtype.kind == "c" and x.ndim, f"expected an array of complex numbers, not {x.type}")
    return x.tensor


def _fft(x: Array, *, inverse: bool) -> Array:
    return np.fft.ifft(x) if inverse else np.fft.fft(x)


def _fft_gradient(g: Any, result: Any, x: Any, *, inverse: bool) -> Any:
    return fft(g, inverse=inverse)


fft = _define_transform("fft", _fft_type, _fft, gradient=_fft_gradient)


def _rfft_type(x: Value) -> TensorType:
    require(x.dtype in (np.float32, np.float64) and x.ndim, f"expected float32 or float64 axes, not {x.type}")
    return tensor(with_axis(x.shape, -1, x.shape[-1] // 2 + 1), np.result_type(x.dtype, np.complex64))


def _rfft_gradient(g: Any, result: Any, x: Any) -> Any:
    return np.fft.fft(g, x.shape[-1]).real


rfft = _define_transform("rfft", _rfft_type, np.fft.rfft, gradient=_rfft_gradient)


def _irfft_type(x: Value, length: Value) -> TensorType:
    _fft_type(x, inverse=True)
    size = size_of(length)
    same_size(x.shape[-1], size // 2 + 1)
    return tensor(with_axis(x.shape, -1, size), np.finfo(x.dtype).dtype)


def _irfft(x: Array, length: Array) -> Array:
    require(x.shape[-1] == int(length) // 2 + 1, f"{x.shape[-1]} frequencies don't fit length {length}")
    return np.fft.irfft(x, int(length))


def _irfft_gradient(g: Any, result: Any, x: Any, length: Any) -> Any:
    """Every frequency but the lowest and the Nyquist stands for its mirror image too."""
    frequencies, spectrum = iota(x.shape[-1]), np.conjugate(rfft(g / length))
    return np.where((frequencies == 0) | (2 * frequencies == length), spectrum, 2 * spectrum)


irfft = _define_transform("irfft", _irfft_type, _irfft, gradient=_irfft_gradient)


def _convolve_type(a: Value, v: Value, *, mode: Overlap) -> TensorType:
    require(a.ndim == v.ndim == 1, f"can convolve only vectors, not {a.type} and {v.type}")
    longer, shorter = dims.maximum(*a.shape, *v.shape), dims.minimum(*a.shape, *v.shape)
    size = {"full": dims.relu(longer + shorter - 1), "same": longer, "valid": longer - shorter + 1}[mode]
    return tensor([size], same_dtype(a, v))


def _convolve_gradient(g: Any, result: Any, a: Any, v: Any, *, mode: Overlap) -> tuple[Any, Any]:
    missing = a.shape[0] + v.shape[0] - 1 - g.shape[0]
    g = np.pad(g, (missing // 2, missing - missing // 2))
    return lambda: convolve(g, v[::-1], mode="valid"), lambda: convolve(g, a[::-1], mode="valid")


convolve = define(
    "convolve",
    _convolve_type,
    np.convolve,
    cost=lambda op: op.operands[0].shape[0] * op.operands[1].shape[0],
    gradient=_convolve_gradient,
)


def _bessel_i0_type(x: Value) -> TensorType:
    require(x.dtype.kind == "f", f"expected floats, not {x.type}")
    return x.tensor


# The modified Bessel function of order 0, which shapes the Kaiser window.
bessel_i0 = define_elementwise("bessel_i0", _bessel_i0_type, np.i0)
