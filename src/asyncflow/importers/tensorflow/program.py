"""From a model's entry points to a program."""

from collections.abc import Iterable, Mapping

import numpy as np

from asyncflow.errors import Error, UnsupportedError
from asyncflow.frontend.trace.recording import Tracing
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.importers.common.limits import bounded
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.common.signatures import imported_program, parameters_of
from asyncflow.importers.tensorflow.conversion import BadNode, Conversion, MissingOp
from asyncflow.importers.tensorflow.model import Entry, Function
from asyncflow.importers.tensorflow.registry import all_converters
from asyncflow.importers.tensorflow.resources import Handle, dereferenced
from asyncflow.importers.tensorflow.schedule import needed, roots
from asyncflow.ir import Container, Leaf, Program, Signature, Trace
from asyncflow.ir.types import MAX_RANK

# Attributes that hold functions which run when their node does.
_CALLEES = ("f", "then_branch", "else_branch", "branches", "cond", "body")
_OUTSIDE_WORLD = frozenset({
    "EagerPyFunc", "ImmutableConst", "MatchingFiles", "MergeV2Checkpoints", "PyFunc", "PyFuncStateless",
    "Restore", "RestoreSlice", "Save", "SaveSlices", "SaveV2", "WriteFile",
})  # fmt: skip
# These have converters, which work only while the model is being initialised.
_INITIALISERS_ONLY = frozenset({"ReadFile", "RestoreV2"})


def build_program(
    conversion: Conversion, entries: Mapping[str, Entry], refused: Mapping[str, Error] | None = None
) -> Program:
    """Traces each entry. Variables and tables that none of them writes are constants.

    An entry that can't be converted joins those already `refused`. That is an error only if none is left.
    """
    while True:
        written = _written(conversion)
        signatures: dict[str, Signature] = {}
        failures = dict(refused or {})
        for name, entry in entries.items():
            try:
                signatures[name] = _signature(conversion, name, entry)
            except (UnsupportedError, BadNode) as error:
                failures[name] = error
        # Otherwise something that was folded as a constant has turned out not to be one.
        if _written(conversion) <= written:
            break
    if not signatures:
        raise _explained(conversion, entries.values(), list(failures.values()))
    reasons = {
        name: _explained(conversion, [entries[name]] if name in entries else [], [error])
        for name, error in failures.items()
    }
    return imported_program(signatures, reasons, conversion.file)


def _written(conversion: Conversion) -> set[Handle]:
    return {handle for handle in conversion.handles.values() if handle.is_written}


def _signature(conversion: Conversion, name: str, entry: Entry) -> Signature:
    """If it fails, what it would have written stays constant for the others."""
    before = seen = _written(conversion)
    while True:
        try:
            return Signature((_traced(conversion, name, entry),), entry.attributes)
        except Error:
            # It may have failed on a value that it took for a constant, and then wrote.
            if seen == (seen := _written(conversion)):
                for handle in seen - before:
                    handle.is_written = False
                raise


def _traced(conversion: Conversion, name: str, entry: Entry) -> Trace:
    tracing = Tracing(name)
    with tracing.active(), conversion.blaming(f"the signature '{name}'"):
        for key, type in entry.inputs.items():
            bounded(len(type.shape or ()), f"the rank of '{key}'", MAX_RANK)
        parameters = parameters_of({key: entry.defaults.get(key) for key in entry.inputs}, entry.is_ordered)
        arguments = {each.name: tracing.parameter(entry.inputs[each.name]) for each in parameters}
        returned = conversion.call(entry.function, [arguments[key] for key in entry.inputs])
        results = [dereferenced(result) for result in returned]
        for output, result in zip(entry.outputs, results):
            if not isinstance(result, Tracer | np.ndarray):
                raise Unsupported(f"its output '{output}' is a resource or a variant, not an array")
        graph = tracing.finish(results)
    return Trace(graph, parameters, Container("dict", (Leaf(),) * len(entry.outputs), entry.outputs))


def _explained(conversion: Conversion, entries: Iterable[Entry], failures: list[Error]) -> Error:
    """One error for all that is unsupported. An op in a branch that can't run is no obstacle by itself."""
    if not any(isinstance(failure, UnsupportedError) for failure in failures):
        return failures[0]
    missing = {failure.op for failure in failures if isinstance(failure, MissingOp)}
    missing |= reached_ops(entry.function for entry in entries) - (
        all_converters().keys() - _INITIALISERS_ONLY
    )
    refused = missing & (_OUTSIDE_WORLD | _INITIALISERS_ONLY)
    lines = [str(failure) for failure in failures if type(failure) is UnsupportedError]
    if missing - refused:
        lines.append(
            f"{conversion.file}: these ops are not supported: {', '.join(sorted(missing - refused))}"
        )
    if refused:
        lines.append(
            f"{conversion.file}: these ops use files or call Python, which a model may not do: "
            f"{', '.join(sorted(refused))}"
        )
    remedy = "Export the model without that part, and do its work in an @af.function or an @af.op"
    return UnsupportedError(".\n".join([*dict.fromkeys(lines), *[remedy] * bool(missing)]))


def reached_ops(functions: Iterable[Function]) -> set[str]:
    waiting, seen, used = list(functions), set(), set()
    while waiting:
        function = waiting.pop()
        # A function with placeholders is made anew at each call, even one from itself.
        key = function.name, tuple(function.nodes), function.results
        if key in seen:
            continue
        seen.add(key)
        try:
            for node in needed(function.nodes, roots(function), frozenset(function.parameters)).values():
                used.add(node.op)
                for callee in (node.attributes.get(name) for name in _CALLEES):
                    callees = callee if isinstance(callee, tuple) else [callee]
                    waiting += (item for item in callees if isinstance(item, Function))
        except (ValueError, Unsupported):
            continue  # That fault is reported when the missing ops are out of the way.
    return used
