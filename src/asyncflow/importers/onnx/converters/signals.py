"""Fourier transforms. ONNX holds a complex number as a last axis of size 2."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.arrays import along, positions
from asyncflow.importers.common.operands import astype, integer, same, scalar
from asyncflow.importers.onnx.cases import with_axes
from asyncflow.importers.onnx.converters.slicing import padded
from asyncflow.importers.onnx.registry import NodeUse, converts
from asyncflow.importers.onnx.tensors import dtype_of
from asyncflow.importers.onnx.values import moved, part
from asyncflow.ops.arrays.elementwise import from_parts
from asyncflow.ops.maths import signals


def _numbers(x: Any) -> Any:
    """Reals if the last axis is known to have size 1, and complex numbers otherwise."""
    real = ops.take(x, 0, axis=-1)
    if same(x.shape[-1], 1):
        return real
    return from_parts(real, ops.reduce_sum(part(x, 1, 2), axes=(-1,), keepdims=False))


def _as_complex(x: Any) -> Any:
    return x if x.dtype.kind == "c" else from_parts(x, np.zeros_like(x))


def _parts(x: Any) -> Any:
    return (
        np.stack([ops.real(x), ops.imag(x)], axis=-1)
        if x.dtype.kind == "c"
        else ops.expand_dims(x, axes=(-1,))
    )


def _with_length(x: Any, length: Any) -> Any:
    """Cut, or padded with zeros, along the last axis."""
    afters = [0] * (x.ndim - 1) + [length - x.shape[-1]]
    return ops.ensure_shape(padded(x, [0] * x.ndim, afters, np.zeros((), x.dtype)), *x.shape[:-1], length)


def _forward(x: Any, onesided: int) -> Any:
    if onesided and x.dtype.kind != "c":
        return signals.rfft(x)
    spectrum = signals.fft(_as_complex(x), inverse=False)
    return part(spectrum, 0, x.shape[-1] // 2 + 1) if onesided else spectrum


@converts("DFT", widens=True)
def transform(
    node: NodeUse,
    x: Any,
    length: Any = None,
    given_axis: Any = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Any:
    def along_axis(axis: int) -> Any:
        signal = moved(_numbers(x), axis, -1)
        count = 2 * (signal.shape[-1] - 1) if inverse and onesided else signal.shape[-1]
        count = count if length is None else integer(length)
        if not inverse:
            return _parts(moved(_forward(_with_length(signal, count), onesided), -1, axis))
        if onesided:
            return _parts(moved(np.fft.irfft(_as_complex(signal), count), -1, axis))
        return _parts(moved(np.fft.ifft(_as_complex(signal), count), -1, axis))

    axis = axis if node.opset < 20 else -2 if given_axis is None else given_axis
    return with_axes(axis, x.ndim, lambda axes: along_axis(*axes))


@converts("STFT", widens=True)
def short_time_transform(
    x: Any, step: Any, window: Any = None, length: Any = None, *, onesided: int = 1
) -> Any:
    signal, step = x if x.ndim == 2 else _numbers(x), integer(step)
    length = window.shape[0] if window is not None else signal.shape[1] if length is None else integer(length)
    starts = ops.iota((signal.shape[1] - length) // step + 1) * step
    # In single precision a steady signal cancels to exact zeros in some bins, where the true values are tiny.
    # Exported vocoders then find the phase as atan(0 / 0), and all their audio is NaN.
    precise = astype(signal, np.promote_types(signal.dtype, np.float64))
    frames = ops.take(precise, along(starts, 0, 2) + ops.iota(length), axis=1)
    return astype(_parts(_forward(frames if window is None else frames * window, onesided)), x.dtype)


@converts("MelWeightMatrix")
def mel_weights(
    bands: Any, length: Any, rate: Any, lowest: Any, highest: Any, *, output_datatype: int = 1
) -> Any:
    bands, length = integer(bands), integer(length)
    # The mel scale's constant factor cancels on the way back to hertz.
    low, high = (np.log1p(astype(scalar(edge), np.float64) / 700) for edge in (lowest, highest))
    hertz = 700 * np.expm1(low + ops.iota(bands + 2) * ((high - low) / (bands + 2)))
    corners = np.floor((length + 1) * hertz / integer(rate))
    left, centre, right = (part(corners, at, at + bands) for at in range(3))
    bins = positions(length // 2 + 1, 0, 2)
    slopes = np.where(bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre))
    return astype(np.where(bins == centre, 1, np.maximum(slopes, 0)), dtype_of(output_datatype))
