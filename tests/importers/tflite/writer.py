"""Writes small TFLite files, so that tests can reach what no converter would emit."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np

from asyncflow.importers.tflite import schema

_SLOT_WRITERS = {
    "bool": "Bool", "int8": "Int8", "uint8": "Uint8", "int32": "Int32", "uint32": "Uint32",
    "int64": "Int64", "uint64": "Uint64", "float32": "Float32",
}  # fmt: skip


@dataclass(eq=False)
class Tensor:
    """A constant has `constant`; an input has the `example` that tests feed it."""

    type: str
    shape: tuple | None = None
    scale: object = None
    zero_point: object = 0
    axis: int = 0
    constant: np.ndarray | None = None
    example: np.ndarray | None = None
    dynamic: tuple = ()
    is_state: bool = False
    sparsity: dict | None = None
    name: str = ""
    # For block-wise quantisation: the tensor of scales, and the length of a block.
    blocks: tuple | None = None


@dataclass
class Operator:
    name: str
    inputs: list
    outputs: list
    options: dict = field(default_factory=dict)
    intermediates: list = field(default_factory=list)
    custom_options: bytes = b""


@dataclass
class Subgraph:
    inputs: list
    outputs: list
    operators: list

    @property
    def tensors(self):
        used = [tensor for op in self.operators for tensor in (*op.inputs, *op.outputs, *op.intermediates)]
        used += [tensor.blocks[0] for tensor in used if tensor and tensor.blocks]
        return [tensor for tensor in dict.fromkeys([*self.inputs, *used, *self.outputs]) if tensor]


def type_name(array):
    return "string" if array.dtype == object else array.dtype.name


def given(array, scale=None, zero_point=0, **others):
    array = np.asarray(array)
    return Tensor(type_name(array), array.shape, scale, zero_point, example=array, **others)


def fixed(array, scale=None, zero_point=0, type=None, **others):
    """A constant. Python integers become int32, and Python floats float32."""
    if not isinstance(array, np.ndarray | np.generic):
        array = np.asarray(array)
        array = array.astype({"i": np.int32, "f": np.float32}.get(array.dtype.kind, array.dtype))
    return Tensor(type or type_name(array), array.shape, scale, zero_point, constant=array, **others)


def write(subgraphs, signatures=None, marks_ranks=True):
    """`signatures` maps a name to a subgraph's index, and to its inputs and its outputs by name."""
    buffers, codes = [{}], {}

    def tensor_table(tensor, fallback_name, others):
        table = {
            0: np.int32([1 if at in tensor.dynamic else size for at, size in enumerate(tensor.shape or ())]),
            1: ("int8", schema.TENSOR_TYPES.index(tensor.type)),
            3: tensor.name or fallback_name,
            5: ("bool", tensor.is_state),
            6: tensor.sparsity,
            8: ("bool", marks_ranks and tensor.shape is not None),
        }
        if tensor.dynamic:
            table[7] = np.int32(
                [-1 if at in tensor.dynamic else size for at, size in enumerate(tensor.shape)]
            )
        if tensor.constant is not None:
            table[2] = "uint32", len(buffers)
            buffers.append({0: np.frombuffer(_stored(tensor), np.uint8)})
        if tensor.scale is not None:
            scales = np.float32(tensor.scale).reshape(-1)
            zero_points = np.full(scales.shape, tensor.zero_point, np.int64)
            table[4] = {2: scales, 3: zero_points, 6: ("int32", tensor.axis)}
        if tensor.blocks:
            details = others.index(tensor.blocks[0]), -1, tensor.blocks[1]
            table[4] = {4: ("uint8", 2), 5: {at: ("int32", value) for at, value in enumerate(details)}}
        return table

    def subgraph_table(subgraph):
        tensors = subgraph.tensors

        def indices(chosen):
            return np.int32([-1 if tensor is None else tensors.index(tensor) for tensor in chosen])

        operators = [
            {
                0: ("uint32", codes.setdefault(op.name, len(codes))),
                1: indices(op.inputs),
                2: indices(op.outputs),
                5: np.frombuffer(op.custom_options, np.uint8) if op.custom_options else None,
                8: indices(op.intermediates),
                **_options_slots(op),
            }
            for op in subgraph.operators
        ]
        tables = [tensor_table(tensor, f"t{at}", tensors) for at, tensor in enumerate(tensors)]
        return {0: tables, 1: indices(subgraph.inputs), 2: indices(subgraph.outputs), 3: operators}

    def signature_table(name, index, *sides):
        tensors = subgraphs[index].tensors
        pairs = [[{0: key, 1: ("uint32", tensors.index(t))} for key, t in side.items()] for side in sides]
        return {0: pairs[0], 1: pairs[1], 2: name, 4: ("uint32", index)}

    model = {
        0: ("uint32", schema.VERSION),
        2: [subgraph_table(subgraph) for subgraph in subgraphs],
        1: [_code_table(name) for name in codes],
        4: buffers,
        7: [signature_table(name, *entry) for name, entry in (signatures or {}).items()],
    }
    builder = flatbuffers.Builder()
    builder.Finish(_built(builder, model), schema.IDENTIFIER)
    return bytes(builder.Output())


def _stored(tensor):
    array = tensor.constant
    if tensor.type == "string":
        offsets = np.cumsum([4 * (array.size + 2), *map(len, array.flat)])
        return np.int32([array.size, *offsets]).tobytes() + b"".join(array.flat)
    if tensor.type == "int4":
        nibbles = np.pad(array.ravel(), (0, array.size % 2)).astype(np.uint8) & 15
        return (nibbles[::2] | nibbles[1::2] << 4).tobytes()
    return array.tobytes()


def _code_table(name):
    name, _, custom = name.partition(":")
    number = schema.OPERATORS.index(name) if name in schema.OPERATORS else int(name)
    version = 2 if name == "BROADCAST_TO" else 1
    return {0: ("int8", min(number, 127)), 1: custom or None, 2: ("int32", version), 3: ("int32", number)}


def _options_slots(op):
    if op.name not in schema.OPTIONS:
        assert not op.options
        return {}
    layout = schema.OPTIONS[op.name]
    assert set(op.options) <= {field.name for field in layout.fields}
    table = {}
    for slot, (name, kind, _) in enumerate(layout.fields):
        if name in op.options:
            value = op.options[name]
            if kind in schema.ENUMS:
                table[slot] = "int8", schema.ENUMS[kind].index(value)
            elif kind.endswith("[]"):
                table[slot] = np.array(value, kind[:-2])
            else:
                table[slot] = value if kind == "text" else (kind, value)
    slot = 11 if layout.second_union else 3
    return {slot: ("uint8", layout.number), slot + 1: table}


def _built(builder, item):
    """A dict is a table by slot, a list a vector of tables, and a pair a scalar's type and value."""
    if isinstance(item, str):
        return builder.CreateString(item)
    if isinstance(item, np.ndarray):
        builder.Prep(16, item.nbytes)
        return builder.CreateNumpyVector(item)
    if isinstance(item, list):
        offsets = [_built(builder, table) for table in item]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    present = {slot: value for slot, value in item.items() if value is not None}
    offsets = {
        slot: _built(builder, value) for slot, value in present.items() if not isinstance(value, tuple)
    }
    builder.StartObject(max(present, default=-1) + 1)
    for slot, value in present.items():
        if slot in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
        else:
            getattr(builder, f"Prepend{_SLOT_WRITERS[value[0]]}")(value[1])
            builder.Slot(slot)
    return builder.EndObject()
