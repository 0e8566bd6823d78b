"""A model as a program: its inputs, its outputs, and the forms in which it can be called."""

from collections import ChainMap, deque
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from asyncflow import ops
from asyncflow.errors import FormatError, UnsupportedError
from asyncflow.frontend.trace.recording import Tracing
from asyncflow.frontend.trace.tracer import type_of
from asyncflow.importers.common.files import read_file
from asyncflow.importers.common.folding import importing
from asyncflow.importers.common.limits import count_file
from asyncflow.importers.common.narrow_weights import WEIGHT_ONLY
from asyncflow.importers.common.operands import is_unranked
from asyncflow.importers.common.signatures import imported_program
from asyncflow.importers.onnx import converters, tensors  # noqa: F401 (it registers them)
from asyncflow.importers.onnx.cases import at_any_rank
from asyncflow.importers.onnx.functions import Functions, opsets_of
from asyncflow.importers.onnx.graphs import Scope, in_memory, initialisers_of, trace_graph
from asyncflow.importers.onnx.large_tensors import Readers, without_large_tensors
from asyncflow.importers.onnx.values import Entries, runnable
from asyncflow.ir import (
    Array,
    Container,
    Dim,
    Graph,
    Leaf,
    Parameter,
    Program,
    Signature,
    TensorType,
    Trace,
    Type,
    dims,
    tensor,
)
from asyncflow.ir.dtypes import is_float
from asyncflow.ir.stored import MAX_SIZE_NAME
from asyncflow.ir.types import conflicts, map_dims
from asyncflow.passes.rewrite.layout import LAYOUT, has_windows
from asyncflow.passes.rewrite.normalisation import NORMALISATION
from asyncflow.passes.rewrite.quantisation import IN_INTEGERS
from asyncflow.passes.rewrite.rewriter import rewritten

# What exporters write as a `dim_param` to mean "any size".
_PLACEHOLDERS = ("", "?", "*", "-1", "None", "unknown")
# Before this version of the format, every initialiser had to be listed as an input.
_FIRST_IR_WITH_DEFAULTS = 4
# Each try traces the model again.
_MAX_TRIES_AT_DEFAULTS = 12
# Each one multiplies the cases in which the whole graph may have to be traced.
_MAX_UNRANKED_INPUTS = 2
# A map is passed as its keys and its values.
_PAIR = Container("tuple", (Leaf(), Leaf()))

# By name, the type of each input; or for a map, those of its keys and its values.
Inputs = dict[str, tuple[Type, ...]]


def read(path: Path) -> Program:
    with ExitStack() as stack:
        try:
            rest, readers = without_large_tensors(stack.enter_context(path.open("rb")))
            model = onnx.ModelProto.FromString(rest)
        except (OSError, ValueError, DecodeError):
            model, readers = parse(path), {}  # This says what is wrong, if anything is.
        return convert(model, path, readers)


def parse(source: Any) -> onnx.ModelProto:
    """The model in a `Path`, or in `bytes`. External data stays where it is."""
    name = source if isinstance(source, Path) else "model"
    model = onnx.ModelProto()
    try:
        model.ParseFromString(read_file(source) if isinstance(source, Path) else source)
    except DecodeError as error:
        raise FormatError(f"{name}: it is not an ONNX model, or is damaged or cut short") from error
    return model


def convert(model: onnx.ModelProto, path: Path | None = None, readers: Readers | None = None) -> Program:
    """`path` is the file that the model came from, beside which its external data lies."""
    with importing(path or Path("model"), 0 if path else model.ByteSize()):
        if path:
            count_file(path)
        return _program(model, path, readers)


def _program(model: onnx.ModelProto, path: Path | None, readers: Readers | None) -> Program:
    file = path.name if path else "model"
    try:
        if not model.HasField("graph") or not model.opset_import:
            raise FormatError("it is not an ONNX model, or is cut short: it has no graph or no opset")
        functions = Functions(model)
        scope = Scope(file, path, functions, opsets_of(model), ChainMap())
        functions.require_supported(model.graph, scope.opsets)
        return imported_program({"main": Signature(_traces(model, scope, readers))}, {}, file)
    except (FormatError, UnsupportedError) as error:
        kind = FormatError if isinstance(error, FormatError) else UnsupportedError
        raise kind(str(error) if str(error).startswith(file) else f"{file}: {error}") from error.__cause__


def _traces(model: onnx.ModelProto, scope: Scope, readers: Readers | None) -> tuple[Trace, ...]:
    """The model as it is declared; then, for calls that don't fit that, the more general forms.

    Exporters give one name to sizes that differ, and list weights among the inputs. Most calls need
    neither freedom, and run faster without it.
    """
    graph = model.graph
    constants = initialisers_of(graph, scope.path, readers)
    declared = {value.name: value.type for value in graph.input}
    named = {name: _input_types(name, proto) for name, proto in declared.items() if name not in constants}
    untied = _untied(named)
    outputs = tuple(dict.fromkeys(value.name for value in graph.output))
    results = Container("dict", (Leaf(),) * len(outputs), outputs)
    parameters = tuple(Parameter(name, _PAIR if len(types) == 2 else Leaf()) for name, types in named.items())

    general = _graph("main" if untied == named else "model", graph, scope, constants, untied)
    traces = [Trace(general, parameters, results)]
    if untied != named:
        traces.insert(0, Trace(_specialised(general, named), parameters, results))

    def with_defaults(names: list[str]) -> Trace:
        types = untied | {name: (_default_type(declared[name], constants[name]),) for name in names}
        defaults = (Parameter(name, kind="keyword", default=(constants[name],)) for name in names)
        return Trace(
            _graph("with_initialisers", graph, scope, constants, types), (*parameters, *defaults), results
        )

    if model.ir_version >= _FIRST_IR_WITH_DEFAULTS:
        listed = {name: in_memory(constants[name]) for name in declared if name in constants}
        constants |= listed
        traces += _with_most_defaults(listed, with_defaults)
    return tuple(traces)


def _with_most_defaults(listed: dict[str, Array], trace: Callable[[list[str]], Trace]) -> list[Trace]:
    """A trace in which the initialisers can be set, but for any that an op needs to be constant.

    Those are found by halving. They are most often integers, so the first cut is between those and the rest.
    """
    found: list[Trace] = []
    settable: list[str] = []
    groups = deque([list(listed)] if listed else [])
    for _ in range(_MAX_TRIES_AT_DEFAULTS):
        if not groups:
            break
        group = groups.popleft()
        try:
            found = [trace([*settable, *group])]
            settable += group
        except (UnsupportedError, FormatError):
            floats = [name for name in group if is_float(listed[name].dtype)]
            first = floats if 0 < len(floats) < len(group) else group[: len(group) // 2]
            groups += [first, [name for name in group if name not in first]] if first else []
    return found


def _input_types(name: str, proto: onnx.TypeProto) -> tuple[Type, ...]:
    def size(label: str) -> Dim | None:
        is_name = isinstance(label, str) and label not in _PLACEHOLDERS and len(label) < MAX_SIZE_NAME // 2
        return dims.symbol(label) if is_name else None

    try:
        if not proto.HasField("map_type"):
            return (tensors.declared_type(proto, size),)
        codes = proto.map_type.key_type, proto.map_type.value_type.tensor_type.elem_type
        return tuple(tensor([None], tensors.dtype_of(code)) for code in codes)
    except UnsupportedError as error:
        raise UnsupportedError(f"input '{name}': {error}") from None


def _default_type(proto: onnx.TypeProto, default: Any) -> Type:
    declared = tensors.declared_type(proto)
    return type_of(default) if conflicts(declared, type_of(default)) else declared


def _untied(inputs: Inputs) -> Inputs:
    """The types, with each repeat of a size's name made a size of its own."""
    seen: set[Dim] = set()

    def once(size: Dim) -> Dim | None:
        if size in seen:
            return None
        seen.add(size)
        return size

    return {
        name: tuple(map_dims(type, once) if isinstance(type, TensorType) else type for type in types)
        for name, types in inputs.items()
    }


def _graph(
    name: str, graph: onnx.GraphProto, scope: Scope, constants: dict[str, Any], inputs: Inputs
) -> Graph:
    tracing = Tracing(name)
    with tracing.active():
        arguments = [_argument(*map(tracing.parameter, types)) for types in inputs.values()]
        names = [value.name for value in graph.output]

        def trace(given: list[Any]) -> list[Any]:
            return trace_graph(graph, scope, constants | dict(zip(inputs, given)))

        few_unranked = sum(map(is_unranked, arguments)) <= _MAX_UNRANKED_INPUTS
        results = dict(
            zip(
                names,
                at_any_rank(trace, arguments, [True] * len(names)) if few_unranked else trace(arguments),
            )
        )
        for output, result in results.items():
            if result is None:
                raise FormatError(f"nothing in the model computes '{output}'")
            if isinstance(result, Entries):
                raise UnsupportedError(f"the output '{output}' is a map, which only an input can be")
        traced = tracing.finish([runnable(result) for result in results.values()])
    # Lowering would see to the layout, but a saved file then has it done already.
    return rewritten(
        rewritten(traced, NORMALISATION + LAYOUT * has_windows(traced)), IN_INTEGERS + WEIGHT_ONLY
    )


def _argument(first: Any, values: Any = None) -> Any:
    return first if values is None else Entries(first, ops.ensure_shape(values, *first.shape))


def _specialised(general: Graph, inputs: Inputs) -> Graph:
    tracing = Tracing("main")
    with tracing.active():
        arguments = [tracing.parameter(type) for types in inputs.values() for type in types]
        return tracing.finish(ops.call(*arguments, function=general))
