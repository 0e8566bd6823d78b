"""Ops that move blocks of pixels between space, depth and the batch."""

import math
from collections.abc import Callable

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.operands import zero
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.model import Tensor
from asyncflow.importers.tensorflow.operands import (
    checked,
    constant_ints,
    integers,
    nonnegative,
    rank_of,
    sliced,
    with_rank,
)
from asyncflow.importers.tensorflow.registry import converts


def _in_format(move: Callable[[Tensor, int], Tensor], x: Tensor, block_size: int, data_format: str) -> Tensor:
    if data_format == "NHWC":
        return move(with_rank(x, 4), block_size)
    if data_format != "NCHW":
        raise Unsupported(f"the data format {data_format} is not supported")
    return ops.transpose(move(ops.transpose(x, axes=(0, 2, 3, 1)), block_size), axes=(0, 3, 1, 2))


@converts("SpaceToDepth")
def space_to_depth(x: Tensor, *, block_size: int, data_format: str = "NHWC") -> Tensor:
    return _in_format(layers.space_to_depth, x, block_size, data_format)


@converts("DepthToSpace")
def depth_to_space(x: Tensor, *, block_size: int, data_format: str = "NHWC") -> Tensor:
    return _in_format(layers.depth_to_space, x, block_size, data_format)


def blocks_to_batch(x: Tensor, block: tuple[int, ...], paddings: Tensor, fill: Tensor) -> Tensor:
    count, others = len(block), rank_of(x) - 1 - len(block)
    x = ops.pad(x, fill, 0, 0, *integers(paddings, 2 * count), *[0] * (2 * others), mode="constant")
    batch, rest = x.shape[0], x.shape[1 + count :]
    outer = [size // step for size, step in zip(x.shape[1:], block)]
    split = ops.reshape(x, batch, *(size for pair in zip(outer, block) for size in pair), *rest)
    axes = *range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, split.ndim)
    return ops.reshape(ops.transpose(split, axes=axes), batch * math.prod(block), *outer, *rest)


def _batch_to_blocks(x: Tensor, block: tuple[int, ...], crops: Tensor) -> Tensor:
    count = len(block)
    batch, outer, rest = x.shape[0] // math.prod(block), x.shape[1 : 1 + count], x.shape[1 + count :]
    split = ops.reshape(x, *block, batch, *outer, *rest)
    pairs = (axis for at in range(count) for axis in (count + 1 + at, at))
    moved = ops.transpose(split, axes=(count, *pairs, *range(2 * count + 1, split.ndim)))
    x = ops.reshape(moved, batch, *(size * step for size, step in zip(outer, block)), *rest)
    widths = integers(nonnegative(crops, "a crop"), 2 * count)
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2]), 1):
        x = checked(x, before + after <= x.shape[axis], "the crops are larger than the image")
        x = sliced(x, axis, before, x.shape[axis] - after)
    return x


@converts("SpaceToBatchND")
def space_to_batch_nd(x: Tensor, block: Tensor, paddings: Tensor) -> Tensor:
    return blocks_to_batch(x, constant_ints(block, "the block's shape"), paddings, zero(x.dtype))


@converts("SpaceToBatch")
def space_to_batch(x: Tensor, paddings: Tensor, *, block_size: int) -> Tensor:
    return blocks_to_batch(with_rank(x, 4), (block_size, block_size), paddings, zero(x.dtype))


@converts("BatchToSpaceND")
def batch_to_space_nd(x: Tensor, block: Tensor, crops: Tensor) -> Tensor:
    return _batch_to_blocks(with_rank(x, rank_of(x)), constant_ints(block, "the block's shape"), crops)


@converts("BatchToSpace")
def batch_to_space(x: Tensor, crops: Tensor, *, block_size: int) -> Tensor:
    return _batch_to_blocks(with_rank(x, 4), (block_size, block_size), crops)
