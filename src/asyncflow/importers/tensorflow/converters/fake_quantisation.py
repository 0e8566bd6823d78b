"""Ops that round floats as if they were quantised, which quantisation-aware training leaves in a model."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.limits import bounded
from asyncflow.importers.common.operands import cast, integer, is_constant
from asyncflow.importers.tensorflow.model import Tensor
from asyncflow.importers.tensorflow.operands import rank_of
from asyncflow.importers.tensorflow.registry import converts


@converts("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantise(
    x: Tensor, low: Tensor, high: Tensor, *, num_bits: int = 8, narrow_range: bool = False
) -> Tensor:
    """The range is first moved so that zero is one of its steps."""
    first, last = int(narrow_range), 2 ** bounded(num_bits, "num_bits", 16) - 1
    scale, inverse = (high - low) / (last - first), (last - first) / (high - low)
    zero_point = np.floor(np.clip(first - low / scale, first, last) + 0.5)
    bottom, top = (first - zero_point) * scale, (last - zero_point) * scale
    steps = np.floor((np.clip(x, bottom, top) - bottom) * inverse - np.floor(0.5 - bottom * inverse) + 0.5)
    return np.where((low == 0) & (high == 0), 0, steps * scale)


@converts("FakeQuantWithMinMaxArgs")
def fake_quantise_in_range(
    x: Tensor, *, min: float = -6.0, max: float = 6.0, num_bits: int = 8, narrow_range: bool = False
) -> Tensor:
    return fake_quantise(x, np.float32(min), np.float32(max), num_bits=num_bits, narrow_range=narrow_range)


@converts("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")
def quantise_and_dequantise(
    x: Tensor,
    low: Tensor,
    high: Tensor,
    *,
    signed_input: bool = True,
    num_bits: Any = 8,
    range_given: bool = False,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Tensor:
    """Symmetric about zero. An `axis` of -1 means one range for the whole tensor."""
    others = None if axis == -1 else tuple(at for at in range(rank_of(x)) if at != axis)
    if not range_given:
        low, high = (
            find(x, axes=others, keepdims=others is not None) for find in (ops.reduce_min, ops.reduce_max)
        )
    elif others is not None:
        low, high = (ops.expand_dims(bound, axes=others) for bound in (low, high))
    if is_constant(num_bits):
        bounded(num_bits, "num_bits", 62)
    span = 1 << (num_bits - int(signed_input))
    first, last = cast((int(narrow_range) - span) * int(signed_input), x.dtype), cast(span - 1, x.dtype)

    largest = np.finfo(x.dtype).max
    from_low = np.where(first * low > 0, first / low, largest)
    from_high = np.where(last * high > 0, last / high, largest)
    low_binds = from_low < from_high
    step = np.where(low_binds, low / first, high / last)
    if range_given:
        x = np.clip(x, np.where(low_binds, low, first * step), np.where(low_binds, last * step, high))
    scaled = x * np.minimum(from_low, from_high)
    return (np.floor(scaled + 0.5) if round_mode == "HALF_UP" else np.rint(scaled)) * step


@converts("QuantizeAndDequantizeV3")
def quantise_and_dequantise_v3(
    x: Tensor,
    low: Tensor,
    high: Tensor,
    num_bits: Tensor,
    *,
    signed_input: bool = True,
    range_given: bool = True,
    narrow_range: bool = False,
    axis: int = -1,
) -> Tensor:
    settings: Any = {"signed_input": signed_input, "range_given": range_given, "narrow_range": narrow_range}
    return quantise_and_dequantise(x, low, high, num_bits=integer(num_bits), axis=axis, **settings)
