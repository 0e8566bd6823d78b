"""A TFLite file as plain objects, with every index in it checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

from asyncflow.importers.common.limits import spend_bytes, spend_steps
from asyncflow.importers.common.signatures import distinct_names
from asyncflow.importers.tflite import flatbuffer, schema
from asyncflow.importers.tflite.flatbuffer import Damage, Table
from asyncflow.importers.tflite.tensors import Tensor, read_tensor, with_block_scales
from asyncflow.ir import Array

T = TypeVar("T")

# The index of an optional operand that is left out.
ABSENT = -1
_TYPE_SETTERS = ("ADD", "SUB", "DIV")


@dataclass(frozen=True)
class Operator:
    """`name` is a builtin's name, or "CUSTOM:" and a custom op's."""

    name: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    intermediates: tuple[Tensor, ...]
    options: SimpleNamespace
    custom_options: bytes

    @property
    def callees(self) -> list[int]:
        """The subgraphs that it runs."""
        named = [value for name, value in vars(self.options).items() if name.endswith("subgraph")]
        return [*named, *getattr(self.options, "subgraphs", ())]


@dataclass(frozen=True)
class Subgraph:
    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    tensors: tuple[Tensor, ...]


@dataclass(frozen=True)
class Entry:
    """A signature: a subgraph, and the names of its inputs and outputs."""

    subgraph: Subgraph
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    # A subgraph lists its inputs. A signature's are in the order of their names, which is none of the user's.
    is_ordered: bool


@dataclass(frozen=True)
class Model:
    subgraphs: tuple[Subgraph, ...]
    entries: dict[str, Entry]

    def reachable(self, entry: Entry) -> list[Subgraph]:
        """The subgraphs that a signature may run."""
        found: dict[int, Subgraph] = {}
        # How many operators each has once its calls are inlined.
        sizes: dict[int, int] = {}

        def visit(subgraph: Subgraph, callers: tuple[int, ...]) -> None:
            if id(subgraph) in callers:
                raise Damage(f"subgraph '{subgraph.name}' calls itself")
            if id(subgraph) not in found:
                found[id(subgraph)] = subgraph
                indices = (index for operator in subgraph.operators for index in operator.callees)
                callees = [_item(self.subgraphs, index, "subgraph") for index in indices]
                for callee in callees:
                    visit(callee, (*callers, id(subgraph)))
                sizes[id(subgraph)] = len(subgraph.operators) + sum(sizes[id(callee)] for callee in callees)

        visit(entry.subgraph, ())
        # Calls that expand too far are refused before any is traced.
        spend_steps(sizes[id(entry.subgraph)])
        return list(found.values())


def parse(data: bytes) -> Model:
    if data[4:8] != schema.IDENTIFIER:
        raise Damage(f"it lacks the identifier {schema.IDENTIFIER.decode()}")
    root = flatbuffer.root(data)
    if root.scalar(0, "uint32") != schema.VERSION:
        raise Damage(f"it has schema version {root.scalar(0, 'uint32')}, and only {schema.VERSION} is known")
    names = [_operator_name(code) for code in root.tables(1)]
    buffers = [_stored_bytes(buffer, inline=0, offset=1) for buffer in root.tables(4)]
    tables = root.tables(2)
    # Before `has_rank` was added, an empty shape meant a scalar. Since then, it may mean any rank.
    shaped = [tensor for table in tables for tensor in table.tables(0) if tensor.ints(0)]
    marks_ranks = not shaped or any(tensor.scalar(8, "bool") for tensor in shaped)
    subgraphs = tuple(_subgraph(table, names, buffers, marks_ranks) for table in tables)
    entries = {table.text(2): _entry(table, subgraphs) for table in root.tables(7)}
    if not entries:
        main = _item(subgraphs, 0, "subgraph")
        entries["main"] = Entry(main, _by_name(main.inputs, "input"), _by_name(main.outputs, "output"), True)
    return Model(subgraphs, entries)


def _item(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise Damage(f"it refers to {what} {index}, but has only {len(items)}")
    return items[index]


def _operator_name(code: Table) -> str:
    # Numbers up to 127 may be in either field.
    number = max(code.scalar(0, "int8"), code.scalar(3, "int32"))
    name = schema.OPERATORS[number] if 0 <= number < len(schema.OPERATORS) else f"builtin {number}"
    return f"CUSTOM:{code.text(1)}" if name == "CUSTOM" else name


def _stored_bytes(table: Table, inline: int, offset: int) -> Array | memoryview:
    """Bytes in a vector or, in a model of over 2 GiB, at an offset and a size after the flatbuffer."""
    start, size = table.scalar(offset, "uint64"), table.scalar(offset + 1, "uint64")
    if start <= 1:
        return table.vector(inline, "uint8")
    if start + size > len(table.data):
        raise Damage(f"a buffer ends at byte {start + size}, but it has only {len(table.data)}")
    spend_bytes(size, "a buffer")
    return memoryview(table.data)[start : start + size]


def _subgraph(
    table: Table, names: list[str], buffers: list[Array | memoryview], marks_ranks: bool
) -> Subgraph:
    tables, plain = table.tables(0), []
    for tensor, code in zip(tables, _type_codes(tables, table.tables(3), names)):
        index = tensor.scalar(2, "uint32")
        plain.append(
            read_tensor(tensor, code, _item(buffers, index, "buffer") if index else b"", marks_ranks)
        )
    tensors = [with_block_scales(tensor, source, plain) for tensor, source in zip(plain, tables)]

    def picked(owner: Table, slot: int) -> tuple[Tensor, ...]:
        return tuple(_item(tensors, index, "tensor") for index in owner.ints(slot))

    operators = []
    for operator in table.tables(3):
        name = _item(names, operator.scalar(0, "uint32"), "operator code")
        inputs = tuple(None if at == ABSENT else _item(tensors, at, "tensor") for at in operator.ints(1))
        custom = bytes(_stored_bytes(operator, inline=5, offset=9))
        options = _options(operator, schema.OPTIONS.get(name))
        operators.append(Operator(name, inputs, picked(operator, 2), picked(operator, 8), options, custom))
    return Subgraph(table.text(4), picked(table, 1), picked(table, 2), tuple(operators), tuple(tensors))


def _type_codes(tensors: list[Table], operators: list[Table], names: list[str]) -> list[int]:
    """Some kernels give their result the type of their operands, so old files got away with a wrong one."""
    codes = [tensor.scalar(1, "int8") for tensor in tensors]
    for operator in operators:
        if _item(names, operator.scalar(0, "uint32"), "operator code") in _TYPE_SETTERS:
            for source, target in zip(operator.ints(1)[-1:], operator.ints(2)):
                if 0 <= source < len(codes) and 0 <= target < len(codes):
                    codes[target] = codes[source]
    return codes


def _options(operator: Table, layout: schema.Options | None) -> SimpleNamespace:
    if layout is None:
        return SimpleNamespace()
    slot = 11 if layout.second_union else 3
    table = operator.table(slot + 1) if operator.scalar(slot, "uint8") == layout.number else None
    return SimpleNamespace(
        **{field.name: _option(table, at, field) for at, field in enumerate(layout.fields)}
    )


def _option(table: Table | None, slot: int, field: schema.Field) -> Any:
    if field.kind == "text":
        return table.text(slot) if table else ""
    if field.kind.endswith("[]"):
        return table.numbers(slot, field.kind[:-2]) if table else ()
    if field.kind in schema.ENUMS:
        return _item(schema.ENUMS[field.kind], table.scalar(slot, "int8") if table else 0, field.kind)
    return table.scalar(slot, field.kind, field.default) if table else field.default


def _entry(table: Table, subgraphs: tuple[Subgraph, ...]) -> Entry:
    subgraph = _item(subgraphs, table.scalar(4, "uint32"), "subgraph")
    inputs, outputs = (
        {pair.text(0): _item(subgraph.tensors, pair.scalar(1, "uint32"), "tensor") for pair in pairs}
        for pairs in (table.tables(0), table.tables(1))
    )
    return Entry(subgraph, inputs, outputs, False)


def _by_name(tensors: Sequence[Tensor], stem: str) -> dict[str, Tensor]:
    """A lone tensor keeps even an empty name, as in LiteRT."""
    names = [tensor.name for tensor in tensors]
    return dict(zip(names if len(names) == 1 else distinct_names(names, stem), tensors))
