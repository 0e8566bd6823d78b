"""Quantised arithmetic that rounds as LiteRT's reference kernels do.

A difference of one step in each layer would grow through a deep model, so these are exact.
"""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tflite.tensors import Tensor
from asyncflow.ir import Array
from asyncflow.ops.arrays.quantised import is_integer_within

# The range of each fused activation that clamps.
_CLAMPS = {
    "NONE": (None, None),
    "RELU": (0.0, None),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU_0_TO_1": (0.0, 1.0),
}
_PACKED_RANGES = {"int4": (-8, 7), "int2": (-2, 1), "uint4": (0, 15)}


def clamp_of(activation: str) -> tuple[float | None, float | None]:
    if activation not in _CLAMPS:
        raise Unsupported(f"the fused activation {activation}")
    return _CLAMPS[activation]


def round_away(x: Any) -> Any:
    """C's `round`. With a whole half, the number just below 0.5 would round up."""
    nearly_half = np.nextafter(x.dtype.type(0.5), x.dtype.type(0))
    return np.trunc(x + np.copysign(nearly_half, x))


def stored_range(tensor: Tensor) -> tuple[int, int]:
    limits = np.iinfo(tensor.dtype)
    return _PACKED_RANGES.get(tensor.type_name, (limits.min, limits.max))


def _along_axis(parameters: Array, tensor: Tensor) -> Any:
    if tensor.quantisation is None:
        raise ValueError(f"tensor '{tensor.name}' is not quantised")
    if parameters.size == 1:
        return parameters.flat[0]
    if tensor.quantisation.block:
        raise Unsupported(f"block-wise zero points, in '{tensor.name}'")
    return parameters.reshape(-1, *[1] * (len(tensor.shape or ()) - 1 - tensor.quantisation.axis))


def centred(stored: Any, tensor: Tensor, dtype: Any = np.int64) -> Any:
    """The stored integers less their zero point."""
    if tensor.quantisation is None or not tensor.quantisation.zero_points.any():
        return stored.astype(dtype)
    return stored.astype(dtype) - _along_axis(tensor.quantisation.zero_points.astype(dtype), tensor)


def zero_point_of(tensor: Tensor) -> Array | None:
    """As a scalar of its dtype, or None if it has several, or one that doesn't fit."""
    points = {0} if tensor.quantisation is None else set(tensor.quantisation.zero_points.tolist())
    limits = np.iinfo(tensor.dtype)
    fits = len(points) == 1 and limits.min <= min(points) <= limits.max
    return np.array(min(points), tensor.dtype) if fits else None


def centred_weights(stored: Any, tensor: Tensor, dtype: Any) -> Any:
    """`centred`, as floats, for weights that a saved file should hold as they are stored."""
    if not is_integer_within(stored.dtype, 4) or (zero := zero_point_of(tensor)) is None:
        return centred(stored, tensor, dtype)
    return ops.dequantise(stored, np.ones((), dtype), zero)


def dequantise_blocks(stored: Any, scales: Any, zero_points: Any, block: tuple[int, ...]) -> Any:
    """`scales`, and `zero_points` unless it is None, have an entry for each block."""
    split = [size for pair in zip(scales.shape, block) for size in pair]
    steps, inner = ops.reshape(stored.astype(np.float32), *split), tuple(range(1, len(split), 2))
    if zero_points is not None:
        steps = steps - ops.expand_dims(zero_points.astype(np.float32), axes=inner)
    return ops.reshape(steps * ops.expand_dims(scales, axes=inner), *stored.shape)


def dequantise(stored: Any, tensor: Tensor) -> Any:
    if (given := tensor.quantisation) and given.block:
        zero_points = given.zero_points if given.zero_points.any() else None
        return dequantise_blocks(stored, given.scales, zero_points, given.block)
    return centred(stored, tensor, np.float32) * _along_axis(tensor.scales, tensor)


def quantise(real: Any, tensor: Tensor) -> Any:
    if tensor.quantisation is None:
        raise ValueError(f"tensor '{tensor.name}' is not quantised")
    steps = round_away(real.astype(np.float32) / _along_axis(tensor.scales, tensor))
    shifted = steps + _along_axis(tensor.quantisation.zero_points.astype(np.float32), tensor)
    return np.clip(shifted, *stored_range(tensor)).astype(tensor.dtype)


def saturate(steps: Any, tensor: Tensor, activation: str = "NONE") -> Any:
    """Stores a whole number of the tensor's steps, within its dtype and a fused activation's range."""
    low, high = stored_range(tensor)
    bounds = [
        limit if real is None else min(max(tensor.zero_point + _steps(real, tensor), low), high)
        for real, limit in zip(clamp_of(activation), (low, high))
    ]
    return np.clip(steps + tensor.zero_point, bounds[0], bounds[1]).astype(tensor.dtype)


def _steps(real: float, tensor: Tensor) -> int:
    return int(round_away(np.float32(real) / tensor.scale))


def fixed_point(factor: Any) -> tuple[Array, Array]:
    """A 31-bit multiplier and a shift, such that `factor` is about `multiplier * 2 ** (shift - 31)`."""
    fraction, shift = np.frexp(np.asarray(factor, np.float64))
    multiplier = round_away(np.asarray(fraction * 2**31)).astype(np.int64)
    carried = multiplier == 2**31
    multiplier, shift = np.where(carried, 2**30, multiplier), shift.astype(np.int64) + carried
    vanishes = shift < -31
    return np.where(vanishes, 0, multiplier), np.where(vanishes, 0, shift)


def rescale(x: Any, factor: Any, activation: str = "NONE") -> Any:
    """`x * factor`, for int32, or int64 values that fit it. `factor` is one number, or one per last index."""
    multiplier, shift = fixed_point(factor)
    if x.dtype == np.int32 and (shift <= 0).all():
        # It is quicker to round all halves up, where the activation will make 0 of negative results.
        is_rectified = clamp_of(activation)[0] == 0
        return ops.rescale(x, multiplier.astype(np.int32), (-shift).astype(np.int32), halves_up=is_rectified)
    return multiply(x.astype(np.int64), multiplier, shift)


def multiply(x: Any, multiplier: Any, shift: Any) -> Any:
    """Rounds twice: halves up after the multiplier, then halves away from zero in the shift."""
    high = (x * (multiplier << np.maximum(shift, 0)) + 2**30) >> 31
    return shift_right(high, np.maximum(-shift, 0))


def shift_right(x: Any, count: Any) -> Any:
    """Divides by `2 ** count`, rounding halves away from zero."""
    # `x >> 63` is -1 where x is negative.
    return (x + ((1 << count) >> 1) + ((x >> 63) & -np.minimum(count, 1))) >> count


def rescale_wide(x: Any, factor: Any) -> Any:
    """`x * factor`, for the 48-bit sums of 16-bit models. The multiplier keeps 15 bits."""
    multiplier, shift = fixed_point(factor)
    reduced = np.minimum((multiplier + 2**15) >> 16, 2**15 - 1)
    return (x.astype(np.int64) * reduced + (1 << (14 - shift))) >> (15 - shift)


def quantise_samples(x: Any, axes: tuple[int, ...], asymmetric: bool) -> tuple[Any, Any, Any]:
    """Dynamic-range quantisation over `axes`: int8, with each sample's zero point and scale."""

    def stored(real: Any, lowest: int) -> Any:
        return np.clip(round_away(real), lowest, 127).astype(np.int8)

    if not asymmetric:
        reach = np.max(np.absolute(x), axes, keepdims=True)
        reach = np.where(reach == 0, 127, reach)
        return stored(x * (127 / reach), -127), np.zeros((), np.int8), reach / 127
    # A row of a quantised table is full of ties, which this order of rounding decides as LiteRT's does.
    low = np.minimum(np.min(x, axes, keepdims=True), 0)
    high = np.maximum(np.max(x, axes, keepdims=True), 0)
    exact = np.where(low == high, 1, (high - low).astype(np.float64) / 255)
    below, above, scale = -low / exact, high / exact, exact.astype(np.float32)
    zero_point = stored(np.where(128 + below < 127 + above, below - 128, 127 - above), -128)
    steps = round_away(x * (1 / scale)) + zero_point
    return np.clip(steps, -128, 127).astype(np.int8), zero_point, scale
