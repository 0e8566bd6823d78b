"""A tensor's declared type, its quantisation and its stored elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from asyncflow.importers.common.limits import spend_bytes, spend_steps
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tflite import schema
from asyncflow.importers.tflite.flatbuffer import Damage, Table
from asyncflow.ir import STRING, Array, DType, TensorType, tensor
from asyncflow.ir.dtypes import DTYPES, frozen
from asyncflow.ir.types import MAX_RANK

# Elements narrower than a byte are packed, lowest bits first. They are widened to 8 bits on reading.
_PACKED = {"int4": (4, "int8"), "int2": (2, "int8"), "uint4": (4, "uint8")}
# In `QuantizationDetails`.
_BLOCKWISE = 2
# By `SparseIndexVector`.
_SPARSE_INDEX_TYPES = {1: "int32", 2: "uint16", 3: "uint8"}


@dataclass(frozen=True)
class Quantisation:
    """`real = scales * (stored - zero_points)`, with one entry, or one for each index along `axis`.

    With a `block`, there is an entry for each block of that shape instead, in an array of the tensor's rank.
    """

    scales: Array
    zero_points: Array
    axis: int
    block: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    type_name: str
    # None where a size is dynamic, or in place of the whole if the rank is.
    shape: tuple[int | None, ...] | None
    # Whether a converter vouches for the shape. Older ones wrote placeholders.
    shape_is_exact: bool
    quantisation: Quantisation | None
    constant: Array | None
    # The state of a recurrent op.
    is_state: bool
    # What it uses that can't be imported, if anything.
    unsupported: str | None

    @property
    def dtype(self) -> DType:
        name = _PACKED[self.type_name][1] if self.type_name in _PACKED else self.type_name
        if name not in DTYPES:
            raise Damage(f"tensor '{self.name}' is a {name} where an array is needed")
        return DTYPES[name]

    @property
    def type(self) -> TensorType:
        return tensor(self.shape, self.dtype)

    @property
    def scales(self) -> Array:
        if self.quantisation is None:
            raise Damage(f"tensor '{self.name}' has no scale")
        if self.quantisation.block:
            raise Unsupported(f"block-wise scales, in '{self.name}'")
        return self.quantisation.scales

    @property
    def scale(self) -> np.float32:
        if self.scales.size != 1:
            raise Damage(f"tensor '{self.name}' has a scale for each channel where one scale is needed")
        return np.float32(self.scales.flat[0])

    @property
    def zero_point(self) -> int:
        return 0 if self.quantisation is None else int(self.quantisation.zero_points.flat[0])


def read_tensor(table: Table, code: int, stored: Any, marks_ranks: bool) -> Tensor:
    name, sizes = table.text(3), table.ints(0)
    known = 0 <= code < len(schema.TENSOR_TYPES)
    type_name = schema.TENSOR_TYPES[code] if known else f"type {code}"
    parameters = table.table(4)
    unsupported = None
    if not known:
        unsupported = f"tensors of {type_name}"
    elif table.scalar(10, "uint32"):
        unsupported = "weights in an external file"
    elif parameters and parameters.scalar(4, "uint8") not in (0, _BLOCKWISE):
        unsupported = "custom or multi-axis quantisation"

    has_rank, is_state = bool(table.scalar(8, "bool")), bool(table.scalar(5, "bool"))
    if max(len(sizes), len(table.ints(7))) > MAX_RANK:
        raise Damage(f"tensor '{name}' has over {MAX_RANK} axes")
    constant = None
    if known and len(stored) and type_name not in ("resource", "variant"):
        constant = _constant(name, type_name, sizes, np.frombuffer(stored, np.uint8), table.table(6))
    declared = sizes if constant is not None else table.ints(7) or sizes
    ranked = bool(declared) or has_rank or not marks_ranks or constant is not None
    shape = tuple(size if size >= 0 else None for size in declared) if ranked else None
    quantisation = _quantisation(name, parameters, sizes) if parameters and "int" in type_name else None
    return Tensor(name, type_name, shape, has_rank, quantisation, constant, is_state, unsupported)


def _quantisation(name: str, table: Table, shape: tuple[int, ...]) -> Quantisation | None:
    scales, zero_points = table.vector(2, "float32"), table.vector(3, "int64")
    # Some converters write a scale of zero for a plain integer tensor.
    if not scales.size or not (scales.any() or len(scales) > 1):
        return None
    # A per-channel bias has been seen with the axis of its filters.
    axis = table.scalar(6, "int32") if len(shape) > 1 and len(scales) > 1 else 0
    if len(scales) > 1 and not (0 <= axis < len(shape) and shape[axis] == len(scales)):
        raise Damage(f"tensor '{name}' has {len(scales)} scales, which don't fit axis {axis} of {shape}")
    if len(zero_points) not in (0, 1, len(scales)) or not np.all(np.isfinite(scales) & (scales >= 0)):
        raise Damage(f"tensor '{name}' has impossible quantisation parameters")
    zero_points = np.broadcast_to(zero_points if zero_points.size else 0, scales.shape)
    return Quantisation(scales.copy(), zero_points.astype(np.int64), axis)


def with_block_scales(tensor: Tensor, table: Table, others: Sequence[Tensor]) -> Tensor:
    """A block-wise tensor's scales and zero points are other tensors of its subgraph."""
    parameters = table.table(4)
    details = parameters.table(5) if parameters and parameters.scalar(4, "uint8") == _BLOCKWISE else None
    if details is None:
        return tensor
    sizes = table.ints(0)
    block = details.ints(3) or (*[1] * (len(sizes) - 1), details.scalar(2, "int32"))
    if len(block) != len(sizes) or min(block) < 1:
        raise Damage(f"tensor '{tensor.name}' has blocks of shape {block}, which don't fit {sizes}")
    if any(size % step for size, step in zip(sizes, block)):
        return replace(tensor, unsupported="quantisation in blocks that don't fill their tensor")
    grid = [size // step for size, step in zip(sizes, block)]

    def entries(index: int, dtype: Any) -> Array:
        array = others[index].constant if 0 <= index < len(others) else None
        if array is None or array.size != math.prod(grid) or min(grid) < 0 or array.dtype.kind in "Oc":
            raise Damage(f"tensor '{tensor.name}' lacks a scale and a zero point for each of {grid} blocks")
        spend_bytes(array.size * np.dtype(dtype).itemsize, f"the scales of '{tensor.name}'")
        return frozen(array.reshape(grid).astype(dtype))

    scales, zeros_at = entries(details.scalar(0, "int32"), np.float32), details.scalar(1, "int32")
    zero_points = np.zeros(1, np.int64) if zeros_at < 0 else entries(zeros_at, np.int64)
    return replace(tensor, quantisation=Quantisation(scales, zero_points, 0, block))


def _constant(name: str, type_name: str, shape: tuple[int, ...], raw: Array, sparsity: Table | None) -> Array:
    # NumPy refuses even an empty array whose other sizes multiply to more than it can address.
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >> 58:
        raise Damage(f"constant '{name}' has the impossible shape {shape}")
    count = math.prod(shape)
    # Any number of tensors may share a buffer.
    spend_bytes(raw.size, f"the constant '{name}'")
    if type_name == "string":
        elements = _strings(name, raw)
    elif type_name in _PACKED:
        elements = _unpacked(raw, *_PACKED[type_name])
        spare = elements.size - count
        elements = elements[:count] if 0 <= spare < 8 // _PACKED[type_name][0] else elements
    else:
        dtype = DTYPES[type_name]
        elements = (
            raw != 0 if type_name == "bool" else raw[: raw.size - raw.size % dtype.itemsize].view(dtype)
        )
    if sparsity is not None:
        return frozen(_densified(name, elements, shape, sparsity))
    if elements.size < count or (elements.size > count and type_name == "string"):
        raise Damage(f"constant '{name}' has {elements.size} elements, which don't fill shape {shape}")
    return frozen(elements[:count].reshape(shape))


def _strings(name: str, raw: Array) -> Array:
    """A count, the offset of each string and of the end, then the bytes."""
    header = raw[: raw.size - raw.size % 4].view("<i4")
    count = int(header[0]) if header.size else -1
    offsets = header[1 : count + 2].tolist()
    if (
        count < 0
        or len(offsets) != count + 1
        or offsets != sorted(offsets)
        or offsets[0] < 0
        or offsets[-1] > raw.size
    ):
        raise Damage(f"the strings of constant '{name}' are out of place")
    spend_steps(0, count)
    data = raw.tobytes()
    return np.array([data[start:end] for start, end in pairwise(offsets)], STRING)


def _unpacked(raw: Array, bits: int, dtype: str) -> Array:
    # Each field moves to the top of the byte and back, which extends its sign.
    raised = raw[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    return np.ravel(raised.view(dtype) >> (8 - bits))


def _densified(name: str, values: Array, shape: tuple[int, ...], sparsity: Table) -> Array:
    """Each level of the traversal is dense or compressed. Levels past the rank run within a block."""
    order, blocked, levels = sparsity.ints(0), sparsity.ints(1), sparsity.tables(2)
    spend_bytes(math.prod(shape) * values.itemsize, f"the sparse constant '{name}'")
    try:
        if sorted(order) != list(range(len(shape) + len(blocked))) or len(order) > 2 * MAX_RANK:
            raise ValueError("its traversal order doesn't fit its shape")
        count = 1
        coordinates: dict[int, Array] = {}
        for axis, level in zip(order, levels, strict=True):
            if level.scalar(0, "int8"):
                repeats, indices = np.diff(_sparse_indices(level, 2)), _sparse_indices(level, 4)
            else:
                size = level.scalar(1, "int32")
                if not 0 <= count * size <= math.prod(shape):
                    raise ValueError("a level is larger than the whole")
                spend_bytes(8 * count * size, f"the sparse constant '{name}'")
                repeats, indices = np.full(count, size), np.arange(count * size) % max(size, 1)
            if repeats.sum() != len(indices):
                raise ValueError("its segments don't fit its indices")
            spend_bytes(8 * len(coordinates) * len(indices), f"the sparse constant '{name}'")
            coordinates = {outer: column.repeat(repeats) for outer, column in coordinates.items()}
            coordinates[axis], count = indices, len(indices)
        for inner, axis in enumerate(blocked, len(shape)):
            block = levels[order.index(inner)].scalar(1, "int32")
            coordinates[axis] = coordinates[axis] * block + coordinates[inner]
        dense = np.zeros(shape, values.dtype)
        dense[tuple(coordinates[axis] for axis in range(len(shape)))] = values[:count]
    except (ValueError, LookupError) as error:
        raise Damage(f"sparse constant '{name}' is inconsistent: {error}") from error
    dense.flags.writeable = False
    return dense


def _sparse_indices(level: Table, slot: int) -> Array:
    vector = level.table(slot + 1)
    if vector is None:
        raise ValueError("a compressed level has no indices")
    return vector.vector(0, _SPARSE_INDEX_TYPES[level.scalar(slot, "uint8")]).astype(np.int64)
