"""Resizing, and moving blocks of pixels."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import resampling
from asyncflow.importers.tensorflow.converters import blocks, resizing
from asyncflow.importers.tensorflow.operands import constant_ints
from asyncflow.importers.tflite.builtins.arrays import stored_zero
from asyncflow.importers.tflite.quantisation import shift_right
from asyncflow.importers.tflite.registry import Invocation, builtin

# Signed integers are interpolated at positions that have this many fractional bits.
_POSITION_BITS = 10


def _alignment(node: Invocation) -> dict[str, bool]:
    return {name: getattr(node.options, name) for name in ("align_corners", "half_pixel_centers")}


@builtin("RESIZE_NEAREST_NEIGHBOR", stored=True)
def resize_nearest(node: Invocation, x: Any, size: Any) -> Any:
    return resizing.resize_nearest(x, size, **_alignment(node))


@builtin("RESIZE_BILINEAR", stored=True)
def resize_bilinear(node: Invocation, x: Any, size: Any) -> Any:
    if x.dtype.kind == "i":
        return _resize_integers(node, x, size)
    smooth = resizing.resize_bilinear(x, size, **_alignment(node))
    return (smooth + 0.5).astype(x.dtype) if x.dtype.kind == "u" else smooth


def _resize_integers(node: Invocation, x: Any, size: Any) -> Any:
    one = 1 << _POSITION_BITS

    def along(image: Any, axis: int, new: Any) -> Any:
        old = image.shape[axis]
        ends = np.greater(new, 1).astype(np.int64) if node.options.align_corners else 0
        step = (one * (old - ends) + (new - ends) // 2) // (new - ends)
        at = ops.iota(new) * step + (step // 2 - one // 2 if node.options.half_pixel_centers else 0)
        low, fraction = at >> _POSITION_BITS, at & (one - 1)
        taps = np.clip(np.stack([low, low + 1], axis=1), 0, old - 1)
        return resampling.weighted_sum(image, axis, taps, np.stack([one - fraction, fraction], axis=1))

    return shift_right(resizing.resized(x.astype(np.int64), size, along), 2 * _POSITION_BITS).astype(x.dtype)


@builtin("SPACE_TO_DEPTH", stored=True)
def space_to_depth(node: Invocation, x: Any) -> Any:
    return blocks.space_to_depth(x, block_size=node.options.block_size)


@builtin("DEPTH_TO_SPACE", stored=True)
def depth_to_space(node: Invocation, x: Any) -> Any:
    return blocks.depth_to_space(x, block_size=node.options.block_size)


@builtin("SPACE_TO_BATCH_ND", stored=True)
def space_to_batch(node: Invocation, x: Any, block: Any, paddings: Any) -> Any:
    return blocks.blocks_to_batch(x, constant_ints(block, "the block's shape"), paddings, stored_zero(node))


@builtin("BATCH_TO_SPACE_ND", stored=True)
def batch_to_space(node: Invocation, x: Any, block: Any, crops: Any) -> Any:
    return blocks.batch_to_space_nd(x, block, crops)
