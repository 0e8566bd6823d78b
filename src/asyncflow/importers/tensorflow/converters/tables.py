"""Lookup tables, and the assets that fill them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from asyncflow import ops
from asyncflow.errors import FormatError
from asyncflow.frontend.trace.recording import current_tracing
from asyncflow.importers.common.files import read_file
from asyncflow.importers.common.folding import untraced
from asyncflow.importers.common.limits import spend_bytes
from asyncflow.importers.common.operands import is_constant
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.conversion import Conversion, MissingOp
from asyncflow.importers.tensorflow.model import Node, StaticShape, Tensor
from asyncflow.importers.tensorflow.operands import constant, size_along
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.importers.tensorflow.resources import Table, dereferenced, identity_of
from asyncflow.ir import STRING, Array, DType, tensor
from asyncflow.ops.flow.state import table_entries, table_insert, table_remove
from asyncflow.ops.strings.number_text import parse_number

# What a text file's column index may be instead.
_LINE_NUMBER, _WHOLE_LINE = -1, -2


@converts("HashTable", "HashTableV2", "AnonymousHashTable")
@converts("MutableHashTable", "MutableHashTableV2", "AnonymousMutableHashTable")
@converts("MutableHashTableOfTensors", "MutableHashTableOfTensorsV2", "AnonymousMutableHashTableOfTensors")
@converts("MutableDenseHashTableV2", "AnonymousMutableDenseHashTable")
def table(
    *reserved_keys: Tensor,
    key_dtype: DType,
    value_dtype: DType | str,
    node: Node,
    conversion: Conversion,
    value_shape: StaticShape = (),
    use_node_name_sharing: bool = False,
) -> Tensor:
    if (
        isinstance(value_dtype, str)
        or key_dtype.kind not in "iuO"
        or any(key.size != 1 for key in reserved_keys)
    ):
        raise Unsupported("a table's keys must be single integers or strings, and its values arrays")
    is_mutable = "Mutable" in node.op
    key, name = identity_of(node, use_node_name_sharing)
    if key not in conversion.handles:
        if is_mutable and node.op.startswith("Anonymous") and current_tracing() is not None:
            raise Unsupported("a mutable table can't be made anew in each call")
        made = Table(
            name, tensor([None], key_dtype), tensor([None, *(value_shape or ())], value_dtype), is_mutable
        )
        made.reserved_keys = [np.asarray(key).item() for key in reserved_keys]
        conversion.handles[key] = made
    return conversion.handles[key]


@converts("LookupTableFind", "LookupTableFindV2", access="read")
def find(table: Table, keys: Tensor, default: Tensor) -> Tensor:
    return ops.table_lookup(dereferenced(keys), dereferenced(default), resource=table.for_reading())


@converts("LookupTableExport", "LookupTableExportV2", access="read")
def export(table: Table) -> dict[str, Tensor]:
    if table.reserved_keys:
        raise Unsupported("the buckets of a dense table can't be exported")
    return dict(zip(("keys", "values"), _entries(table)))


converts("LookupTableSize", "LookupTableSizeV2", access="read")(
    lambda table: size_along(_entries(table)[0], 0)
)


def _entries(table: Table) -> tuple[Tensor, ...]:
    resource = table.for_reading()
    return tuple(table_entries(resource=resource)) if table.is_written else resource.state


@converts("LookupTableInsert", "LookupTableInsertV2", access="write")
def insert(table: Table, keys: Tensor, values: Tensor, *, conversion: Conversion) -> None:
    table_insert(conversion.guarded(keys), values, resource=table.for_writing(), clear=False)


@converts("LookupTableRemoveV2", access="write")
def remove(table: Table, keys: Tensor, *, conversion: Conversion) -> None:
    table_remove(conversion.guarded(keys), resource=table.for_writing())


@converts("LookupTableImport", "LookupTableImportV2", "InitializeTable", "InitializeTableV2", access="write")
def fill(table: Table, keys: Tensor, values: Tensor, *, conversion: Conversion) -> None:
    keys, values = dereferenced(keys), dereferenced(values)
    if not table.is_mutable:
        _initialise(table, keys, values)
        return
    if table.reserved_keys:
        # A dense table is saved as its buckets, some of them free.
        keys, values = constant(keys, "the keys").ravel(), constant(values, "the values")
        taken = [at for at, key in enumerate(keys.tolist()) if key not in table.reserved_keys]
        keys, values = keys[taken], values[taken].reshape(len(taken), *table.resource.state[1].shape[1:])
    table_insert(conversion.guarded(keys), values, resource=table.for_writing(), clear=True)


def _initialise(table: Table, keys: Tensor, values: Tensor) -> None:
    """A read-only table is filled once, and so at import, even where a signature holds the op."""
    if not is_constant(keys, values):
        raise Unsupported("a read-only table must be filled with constants")
    if not table.settled().has_value:
        with untraced():
            resource = table.for_writing()
            table_insert(keys, values, resource=resource, clear=True)
            if len(resource.state[0]) < keys.size:
                clashes = ops.table_lookup(keys, values.flat[0], resource=resource) != values
                if clashes.any():
                    raise ValueError(f"the key {keys[clashes].flat[0]!r} has two different values")


def _asset(conversion: Conversion, name: Tensor, op: str) -> Path:
    """Only initialisers read files, and only the model's own assets."""
    name = dereferenced(name)
    if current_tracing() is not None or not is_constant(name):
        raise MissingOp(conversion.file, op)
    text = np.asarray(name).item()
    if text not in conversion.assets:
        shown = text.decode("utf-8", "replace")
        raise Unsupported(f"it reads the file '{shown}', which is not among the assets of a SavedModel")
    return conversion.assets[text]


@converts("ReadFile")
def read_asset(name: Tensor, *, conversion: Conversion) -> Tensor:
    return _contents(_asset(conversion, name, "ReadFile"))


def _contents(path: Path) -> bytes:
    data = read_file(path)
    spend_bytes(len(data), f"the asset '{path.name}'")
    return data


@converts("InitializeTableFromTextFile", "InitializeTableFromTextFileV2", access="write")
def fill_from_text(
    table: Table,
    name: Tensor,
    *,
    key_index: int,
    value_index: int,
    conversion: Conversion,
    vocab_size: int = -1,
    delimiter: str = "\t",
    offset: int = 0,
) -> None:
    if table.settled().has_value:
        return
    with untraced():
        path = _asset(conversion, name, "InitializeTableFromTextFileV2")
        try:
            lines = _lines(_contents(path), vocab_size)
            separator = delimiter.encode("utf-8", "surrogateescape")
            indices = zip((key_index, value_index), table.resource.types)
            _initialise(
                table, *(_column(lines, index, separator, offset, type.dtype) for index, type in indices)
            )
        except ValueError as error:
            raise FormatError(f"{path}: {error}") from None


def _lines(text: bytes, count: int) -> list[bytes]:
    """As TensorFlow reads them: it drops every carriage return, and would keep a byte order mark."""
    lines = text.replace(b"\r", b"").removesuffix(b"\n").split(b"\n") if text else []
    if len(lines) < max(count, 1):
        raise ValueError(f"it has {len(lines)} lines, and the model expects {count if count > 0 else 'some'}")
    lines = lines[:count] if count > 0 else lines
    if b"" in lines:
        raise ValueError(f"line {lines.index(b'') + 1} is empty")
    return lines


def _column(lines: list[bytes], index: int, separator: bytes, offset: int, dtype: DType) -> Array:
    if index == _LINE_NUMBER:
        return np.arange(offset, offset + len(lines), dtype=dtype)
    texts = np.array(lines if index == _WHOLE_LINE else list(_fields(lines, index, separator)), object)
    column: Array = texts if dtype == STRING else parse_number(texts, dtype=dtype)
    return column


def _fields(lines: list[bytes], index: int, separator: bytes) -> Iterator[bytes]:
    for number, line in enumerate(lines, 1):
        fields = line.split(separator)
        if index >= len(fields):
            raise ValueError(f"line {number} has {len(fields)} columns, and the model needs {index + 1}")
        yield fields[index]
