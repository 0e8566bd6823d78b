"""The element types, and their names in files."""

from collections.abc import Hashable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]

UINT8: DType = np.dtype(np.uint8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
STRING: DType = np.dtype(object)  # Each element is `bytes`.
BOOL: DType = np.dtype(bool)
INT64: DType = np.dtype(np.int64)

_NUMPY_NAMES = [
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "complex64", "complex128",
]  # fmt: skip
_NARROW_NAMES = [
    "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
    "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "int4", "uint4", "int2", "uint2",
]  # fmt: skip

DTYPES: dict[str, DType] = {
    **{name: np.dtype(name) for name in _NUMPY_NAMES},
    **{name: np.dtype(getattr(ml_dtypes, name)) for name in _NARROW_NAMES},
    "string": STRING,
}
_NARROW = {DTYPES[name] for name in _NARROW_NAMES}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def dtype_name(dtype: DType) -> str:
    return _NAMES[dtype]


def as_dtype(dtype: Any) -> DType:
    """The supported dtype for a name, a Python type or a NumPy dtype."""
    if isinstance(dtype, str) and dtype in DTYPES:
        return DTYPES[dtype]
    dtype = np.dtype(dtype)
    if dtype.kind in "OSUT":
        return STRING
    name = _NAMES.get(dtype if dtype.isnative else dtype.newbyteorder("="))
    if name is None:
        raise TypeError(f"dtype {dtype} is not supported; convert it to a number or a string")
    return DTYPES[name]


def is_float(dtype: DType) -> bool:
    return "float" in _NAMES[dtype]


def is_integer(dtype: DType) -> bool:
    return "int" in _NAMES[dtype]


def portable(dtype: DType) -> DType:
    """`dtype`; or for bfloat16, int4 and their kin, the one of NumPy's own that stands in for it."""
    return dtype if dtype not in _NARROW else DTYPES["float32" if is_float(dtype) else "int8"]


def contents_key(array: Array) -> Hashable:
    """Equal for arrays of one dtype and shape that have the very same elements."""
    return tuple(array.flat) if array.dtype.hasobject else array.tobytes()


def as_array(data: Any) -> Array:
    """`data` as an array of a supported dtype, without a copy where possible. Text becomes UTF-8."""
    array = np.asarray(data)
    if array is not data and isinstance(data, np.ndarray) and hasattr(data, "mask"):
        raise TypeError("a masked array's mask would be lost; use .filled(value)")
    if array.dtype.kind not in "OSUT":
        return array if array.dtype in _NAMES else array.astype(as_dtype(array.dtype))
    # NumPy's own string dtypes drop trailing NULs, so go back to the objects.
    items = np.asarray(data, object)
    return np.array([_as_bytes(item) for item in items.flat], object).reshape(items.shape)


def _as_bytes(item: object) -> bytes:
    if isinstance(item, bytes):
        return bytes(item)
    if isinstance(item, str):
        return item.encode("utf-8", "surrogateescape")
    if item is None or isinstance(item, int | float | complex | np.generic):
        raise TypeError(f"an array of objects may hold only str and bytes, not {type(item).__name__}")
    raise TypeError(f"a {type(item).__name__} is not an array, a number or a string")


def takes_numbers_of(dtype: DType, given: DType) -> bool:
    """Whether Python numbers of the kind of `given` convert to `dtype` without losing their kind."""
    if is_float(dtype):
        return given.kind in "iuf"
    return given.kind in ("iu" if is_integer(dtype) else "iufc" if dtype.kind == "c" else "")


def conformed(data: Any, dtype: DType) -> Array:
    """`data` as an array. Python numbers and lists have no dtype, so they take `dtype` where it fits."""
    array = as_array(data)
    untyped = type(data) in (bool, int, float, complex) or isinstance(data, list | tuple)
    if not untyped or not (takes_numbers_of(dtype, array.dtype) or array.size == 0):
        return array
    converted = array.astype(dtype)
    if is_integer(dtype) and not np.array_equal(converted, array):
        raise OverflowError(f"a number is out of range for {dtype_name(dtype)}")
    return converted


class Seal:
    """The base of every view of some memory, and so it lives just as long as any of them does."""

    def __init__(self, array: Array) -> None:
        self.memory = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, True)}


def sealed(array: Array) -> Array:
    """A contiguous array as a frozen one, with no copy. Whoever has filled it must write to it no more."""
    return np.asarray(Seal(array.reshape(-1).view(UINT8))).view(array.dtype).reshape(array.shape)


def frozen(array: Array) -> Array:
    """A contiguous array that nothing can write to: `array` itself if that is so already."""
    owner: Any = array
    while isinstance(owner, np.ndarray) and not owner.flags.writeable:
        owner = owner.base
    immutable = owner is None or isinstance(owner, bytes | Seal)
    if immutable and array.flags.c_contiguous and array.flags.aligned:
        return array
    array = np.array(array, order="C")
    array.flags.writeable = False
    return array
