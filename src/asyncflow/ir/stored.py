"""What the bytecode and the text form share: the version, the limits, and how values are stored."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from asyncflow.errors import FormatError
from asyncflow.ir.dims import Dim, Size, symbol
from asyncflow.ir.dtypes import BOOL, DTYPES, STRING, Array, DType, as_array, as_dtype, dtype_name, frozen
from asyncflow.ir.encoded import Encoded
from asyncflow.ir.graph import Graph, Resource, Value, graphs_in, reachable
from asyncflow.ir.program import Program
from asyncflow.ir.types import MAX_RANK, ChainType, SequenceType, TensorType, Type, map_dims

MAJOR, MINOR = 1, 0

# Readers and passes recurse over tuples, trees, types and calls, within Python's own stack limit.
MAX_NESTING = 32
MAX_CALL_DEPTH = 64
# Loading inlines calls, so a small file could otherwise stand for an exponentially large program.
MAX_INLINED_SIZE = 2_000_000
# Size expressions hold the names of their symbols.
MAX_SIZE_NAME = 1024
INTEGERS = range(-(2**63), 2**64)

# Stands for a result type that a hand-written file leaves out. Compare with `is`.
UNDECLARED = ChainType()

_OFFSET = np.dtype("<u8")


def require_readable(major: int, minor: int) -> None:
    if major > MAJOR:
        raise FormatError(
            f"it has format version {major}.{minor}, and this release reads {MAJOR}.x. Upgrade asyncflow"
        )
    if major < 1:
        raise FormatError(f"there is no format version {major}.{minor}")


def stored_size(size: Size) -> int | str | None:
    """A number, a name, or None for any other size: the size algebra is no part of the format."""
    return size.name if isinstance(size, Dim) else int(size)


def stored_type(type: Type) -> Type:
    """`type` as it comes back from a file."""
    return map_dims(type, lambda size: None if size.name is None else size)


def tensor_type(dtype: DType, sizes: Sequence[object] | None) -> TensorType:
    """The type with these stored sizes. Raises ValueError if there can be none."""
    if sizes is None:
        return TensorType(None, dtype)
    if len(sizes) > MAX_RANK:
        raise ValueError(f"rank {len(sizes)} is over the limit of {MAX_RANK}")
    return TensorType(tuple(map(_size, sizes)), dtype)


def _size(size: object) -> Size:
    if type(size) is int and 0 <= size < 2**63:
        return size
    if size is None or (isinstance(size, str) and len(size) <= MAX_SIZE_NAME):
        return symbol(size)
    raise ValueError(f"{size!r:.40} is not a possible size")


def stored_attribute(value: Any) -> Any:
    """An attribute as it comes back from a file, but for a tuple's items. Raises ValueError."""
    if isinstance(value, np.generic) and not isinstance(value, np.void):
        value = value.item()
    if type(value) is int and value not in INTEGERS:
        raise ValueError("an integer must fit in 64 bits")
    if value is None or type(value) in (bool, int, float, str, bytes, Graph, Resource):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # The text alone, whatever a subclass adds to it.
    if isinstance(value, tuple | list):
        return tuple(value)
    if isinstance(value, TensorType | SequenceType | ChainType):
        return stored_type(value)
    if isinstance(value, np.dtype):
        return as_dtype(value)
    if isinstance(value, Encoded):
        return np.asarray(value)
    if isinstance(value, np.ndarray):
        return frozen(value if value.dtype == STRING and frozen(value) is value else as_array(value))
    raise ValueError(f"a file can't hold a {type(value).__name__}")


def stored_fixed(value: Any, what: str = "a value", depth: int = 0) -> Any:
    """`value`, if it would come back as the very same kind of thing, which a call is matched against."""
    if type(value) is tuple:
        if depth >= MAX_NESTING:
            raise ValueError(f"{what} is fixed to a tuple that nests over {MAX_NESTING} deep")
        for item in value:
            stored_fixed(item, what, depth + 1)
    elif not (
        value is None
        or type(value) in (bool, float, str, bytes)
        or (type(value) is int and value in INTEGERS)
        or (isinstance(value, np.dtype) and value in DTYPES.values())
    ):
        raise ValueError(
            f"{what} is fixed to a {type(value).__name__}, which a file can't hold. "
            "Use None, a bool, a 64-bit int, a float, a str, bytes, a dtype, or a tuple of those"
        )
    return value


def tensor_bytes(array: Array) -> memoryview:
    """The elements in row-major order. Strings are each one's end offset, and then their bytes."""
    if array.dtype == STRING:
        items = array.ravel().tolist()
        ends = np.cumsum([len(item) for item in items], dtype=_OFFSET)
        return memoryview(ends.tobytes() + b"".join(items))
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return (np.minimum(raw, 1) if array.dtype == BOOL else raw).data


def tensor_from_bytes(dtype: DType, shape: Sequence[int], raw: Array) -> Array:
    """The inverse of `tensor_bytes`: a view of `raw`, unless it holds strings. Raises ValueError."""
    count = math.prod(shape)
    if dtype == STRING:
        return string_tensor(list(_strings(raw, count)), shape)
    if count * dtype.itemsize != len(raw):
        raise ValueError(f"{count} {dtype_name(dtype)} elements don't take {len(raw)} bytes")
    if dtype == BOOL and raw.max(initial=0) > 1:
        raise ValueError("a bool must be 0 or 1")
    return frozen(raw.view(dtype).reshape(shape))


def string_tensor(items: Sequence[bytes], shape: Sequence[int]) -> Array:
    array = np.empty(len(items), STRING)
    array[:] = items
    array.flags.writeable = False
    return array.reshape(shape)


def _strings(raw: Array, count: int) -> Iterator[bytes]:
    table = count * _OFFSET.itemsize
    if table > len(raw):
        raise ValueError(f"{count} strings don't fit in {len(raw)} bytes")
    text, start = raw[table:].tobytes(), 0
    for end in raw[:table].view(_OFFSET).tolist():
        if not start <= end <= len(text):
            raise ValueError("a string's offset is out of range")
        yield text[start:end]
        start = end
    if start != len(text):
        raise ValueError("there are bytes after the last string")


class TensorPool:
    """Numbers arrays by their content, in order of first use."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self.digests: list[bytes] = []
        self._by_digest: dict[bytes, int] = {}
        # Each entry keeps its array alive, so that no other takes its id.
        self._by_id: dict[int, tuple[Array, int]] = {}

    def index(self, array: Array) -> int:
        if id(array) not in self._by_id:
            content = hashlib.sha256(f"{dtype_name(array.dtype)}{list(array.shape)}".encode())
            content.update(tensor_bytes(array))
            digest = content.digest()
            if digest not in self._by_digest:
                self._by_digest[digest] = len(self.arrays)
                self.arrays.append(array)
                self.digests.append(digest)
            self._by_id[id(array)] = array, self._by_digest[digest]
        return self._by_id[id(array)][1]


def functions_of(program: Program) -> list[Graph]:
    """Every function that a file holds, callees first."""
    named = (graph for each in program.signatures.values() for graph in graphs_in(each.attributes))
    return reachable([*program.graphs(), *named])


def registers_of(graph: Graph) -> dict[Value, int]:
    """A file numbers a function's values in order: its parameters, and then its ops' results."""
    values = (*graph.parameters, *(result for op in graph.ops for result in op.results))
    return {value: number for number, value in enumerate(values)}
