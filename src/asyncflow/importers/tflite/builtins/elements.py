"""Builtins that change the type of each element."""

from typing import Any

import numpy as np

from asyncflow.importers.common.limits import bounded
from asyncflow.importers.common.operands import cast
from asyncflow.importers.tflite.quantisation import centred, quantise, rescale, round_away, saturate
from asyncflow.importers.tflite.registry import Invocation, as_tensorflow, builtin


@builtin("CAST", stored=True)
def convert(node: Invocation, x: Any) -> Any:
    return cast(x, node.output.dtype)


@builtin("BITCAST", stored=True)
def bitcast(node: Invocation, x: Any) -> Any:
    return as_tensorflow("Bitcast", x, type=node.output.dtype)


@builtin("DEQUANTIZE")
def dequantise(node: Invocation, x: Any) -> Any:
    """Also widens float16 weights."""
    return cast(x, node.output.dtype)


@builtin("QUANTIZE", stored=True)
def quantise_or_requantise(node: Invocation, x: Any) -> Any:
    source, target = node.input(0), node.output
    if source.quantisation is None:
        return quantise(x, target)
    return saturate(rescale(centred(x, source), float(source.scale) / float(target.scale)), target)


@builtin("DENSIFY", stored=True)
def densify(node: Invocation, x: Any) -> Any:
    """A sparse constant is made dense when it is read."""
    return x


@builtin("FAKE_QUANT")
def fake_quantise(node: Invocation, x: Any) -> Any:
    options = node.options
    lowest, highest = (
        np.float32(options.narrow_range),
        np.float32(2 ** bounded(options.bits, "num_bits", 16) - 1),
    )
    scale = (np.float32(options.max) - np.float32(options.min)) / (highest - lowest)
    zero_point = np.clip(round_away(lowest - np.float32(options.min) / scale), lowest, highest)
    low, high = (lowest - zero_point) * scale, (highest - zero_point) * scale
    return round_away((np.clip(x, low, high) - low) / scale) * scale + low


@builtin("BUCKETIZE")
def bucketise(node: Invocation, x: Any) -> Any:
    return as_tensorflow("Bucketize", x, boundaries=node.options.boundaries)
