"""TensorList ops, and TensorFlow 1's TensorArray, whose "flow" here is the list itself."""

from dataclasses import dataclass

import numpy as np

from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.importers.common.operands import cast, integer, same, scalar
from asyncflow.importers.tensorflow.converters.indexing import count_of
from asyncflow.importers.tensorflow.lists import (
    UNKNOWN_SHAPE,
    Reserved,
    Slots,
    Stacked,
    TensorList,
    static_shape,
)
from asyncflow.importers.tensorflow.model import StaticShape, Tensor
from asyncflow.importers.tensorflow.operands import checked, nonnegative, producer, size_along, with_shape
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.ir import STRING, DType
from asyncflow.ir.dtypes import INT32, INT64
from asyncflow.ops.flow import slots


def _item_dtype(dtype: DType | str) -> DType:
    """The only variants that a list holds are ragged tensors, which are encoded as strings."""
    return STRING if isinstance(dtype, str) else dtype


@converts("TensorListReserve")
def reserve(shape: Tensor, count: Tensor, *, element_dtype: DType | str) -> TensorList:
    return Reserved(_item_dtype(element_dtype), shape, integer(nonnegative(count, "a list's length")))


@converts("EmptyTensorList")
def empty(shape: Tensor, limit: Tensor, *, element_dtype: DType | str) -> TensorList:
    return Reserved(_item_dtype(element_dtype), shape, 0)


converts("TensorListFromTensor")(lambda rows, shape: Stacked(rows.dtype, shape, rows))
converts("TensorListLength")(lambda items: cast(items.length(), INT32))
converts("TensorListGetItem")(lambda items, index, shape: items.get(scalar(index), shape))
converts("TensorListGather")(lambda items, indices, shape: items.get(indices, shape))
converts("TensorListResize")(lambda items, count: items.general().resized(integer(count)))
converts("TensorListPushBack")(lambda items, item: items.set(np.array(0) + items.length(), item, grow=True))
converts("TensorListScatterIntoExistingList")(
    lambda items, rows, indices: items.set(indices, rows, grow=True)
)


@converts("TensorListElementShape")
def element_shape(items: TensorList, *, shape_type: DType) -> Tensor:
    return cast(items.declared, shape_type)


@converts("TensorListSetItem")
def set_item(
    items: TensorList, index: Tensor, item: Tensor, *, resize_if_index_out_of_bounds: bool = False
) -> TensorList:
    return items.set(scalar(index), item, resize_if_index_out_of_bounds)


@converts("TensorListStack")
def stack(items: TensorList, shape: Tensor, *, num_elements: int = -1) -> Tensor:
    rows = items.stacked(shape)
    if num_elements < 0:
        return rows
    known = static_shape(rows)
    if known is None:
        return checked(
            rows, size_along(rows, 0) == num_elements, f"the list doesn't have {num_elements} items"
        )
    return with_shape(rows, [num_elements, *known[1:]])


@converts("TensorListPopBack")
def pop(items: TensorList, shape: Tensor) -> dict[str, Tensor]:
    last = cast(items.length() - 1, INT64)
    return {"output_handle": items.general().resized(last), "tensor": items.get(last, shape)}


@converts("TensorListScatterV2")
def scatter(rows: Tensor, indices: Tensor, shape: Tensor, count: Tensor) -> TensorList:
    length = integer(count)
    reserved = Reserved(rows.dtype, shape, np.where(length < 0, count_of(indices), length))
    return reserved.set(indices, rows)


converts("TensorListScatter")(lambda rows, indices, shape: scatter(rows, indices, shape, np.array(-1)))


@converts("TensorListSplit")
def split(x: Tensor, shape: Tensor, lengths: Tensor) -> TensorList:
    known = static_shape(x)
    return Slots(x.dtype, shape, slots.slots_split(x, lengths), (known and (None, *known[1:]),))


@converts("TensorListConcatV2")
def concatenate(items: TensorList, shape: Tensor, leading: Tensor = None) -> dict[str, Tensor]:
    general = items.general()
    joined, lengths = slots.slots_concatenate(general.slots, general.declared, shape, dtype=general.dtype)
    item = general.item_shape()
    return {"tensor": with_shape(joined, item and [None, *item[1:]]), "lengths": lengths}


def _as_hint(shape: StaticShape) -> Tensor:
    return (
        UNKNOWN_SHAPE
        if shape is None
        else np.array([-1 if size is None else size for size in shape], np.int32)
    )


@converts("TensorListConcat")
def concatenate_v1(items: TensorList, *, element_shape: StaticShape = None) -> dict[str, Tensor]:
    return concatenate(items, _as_hint(element_shape))


@dataclass(frozen=True)
class TensorArray:
    grows: bool


@converts("TensorArrayV3")
def tensor_array(
    size: Tensor, *, dtype: DType, element_shape: StaticShape = None, dynamic_size: bool = False
) -> dict[str, Tensor]:
    return {
        "handle": TensorArray(dynamic_size),
        "flow": reserve(_as_hint(element_shape), size, element_dtype=dtype),
    }


converts("TensorArraySizeV3")(lambda array, items: cast(items.length(), INT32))
converts("TensorArrayReadV3")(lambda array, index, items: items.get(scalar(index)))
converts("TensorArrayWriteV3")(lambda array, index, item, items: items.set(scalar(index), item, array.grows))
converts("TensorArraySplitV3")(lambda array, x, lengths, items: split(x, items.declared, lengths))
converts("TensorArrayCloseV3")(lambda array: None)


def _counts_up_to(indices: Tensor, count: Tensor) -> bool:
    """Whether `indices` is known to be `range(count)`, as when a whole array is stacked or unstacked."""
    if not isinstance(indices, Tracer):
        return same(len(indices), count) and indices.tolist() == list(range(len(indices)))
    op = producer(indices, through=("cast", "ensure", "after"))
    return op is not None and op.name == "iota" and same(size_along(indices, 0), count)


@converts("TensorArrayScatterV3")
def array_scatter(array: TensorArray, indices: Tensor, rows: Tensor, items: TensorList) -> TensorList:
    count = size_along(rows, 0)
    if isinstance(items, Reserved) and same(items.count, count) and _counts_up_to(indices, count):
        return Stacked(items.dtype, items.declared, rows)
    return items.set(indices, rows, array.grows)


@converts("TensorArrayGatherV3")
def array_gather(
    array: TensorArray, indices: Tensor, items: TensorList, *, element_shape: StaticShape = None
) -> Tensor:
    if isinstance(items, Stacked) and _counts_up_to(indices, items.length()):
        return items.rows
    return items.get(indices, _as_hint(element_shape))


@converts("TensorArrayConcatV3")
def array_concatenate(
    array: TensorArray, items: TensorList, *, element_shape_except0: StaticShape = None
) -> dict[str, Tensor]:
    item = None if element_shape_except0 is None else (None, *element_shape_except0)
    return dict(zip(("value", "lengths"), concatenate(items, _as_hint(item)).values()))
