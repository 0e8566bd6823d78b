"""Traces a model's subgraphs, operator by operator."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.errors import FormatError, Location, UnsupportedError
from asyncflow.frontend.trace.recording import Tracing, located
from asyncflow.frontend.trace.tracer import Tracer, as_operand
from asyncflow.importers.common.folding import Constant, metered, stored, untraced
from asyncflow.importers.common.limits import spend_steps
from asyncflow.importers.common.registry import NODE_ERRORS, Unsupported
from asyncflow.importers.common.signatures import imported_program, parameters_of
from asyncflow.importers.tflite import quantisation
from asyncflow.importers.tflite.flatbuffer import Damage
from asyncflow.importers.tflite.flex import flex_builtin
from asyncflow.importers.tflite.joined_state import with_joined_state
from asyncflow.importers.tflite.model import Entry, Model, Subgraph
from asyncflow.importers.tflite.registry import BUILTINS, Builtin, Invocation, integer_form_of
from asyncflow.importers.tflite.tensors import Tensor
from asyncflow.ir import Container, Leaf, Program, Resource, Signature, TensorType, Trace


class Conversion:
    """One model's import. Resources are shared by its signatures."""

    def __init__(self, path: Path, model: Model, keep_state: bool) -> None:
        self.path = path
        self.model = model
        self._keep_state = keep_state
        self.resources: dict[object, Resource] = {}
        self._initialised: set[int] = set()

    def program(self) -> Program:
        signatures: dict[str, Signature] = {}
        refused: dict[str, UnsupportedError] = {}
        for name, entry in self.model.entries.items():
            try:
                self._require_support(entry)
                signatures[name] = Signature((self._trace(name, entry),))
            except UnsupportedError as error:
                refused[name] = error
        if not signatures:
            raise UnsupportedError(".\n".join(dict.fromkeys(map(str, refused.values()))))
        return imported_program(signatures, refused, str(self.path))

    def call(self, index: int, operands: Sequence[Any]) -> list[Any]:
        """Traces a subgraph in place."""
        subgraph = self.model.subgraphs[index]
        if len(operands) != len(subgraph.inputs):
            raise Damage(f"subgraph {index} takes {len(subgraph.inputs)} operands, not {len(operands)}")
        values = {tensor: _as_declared(operand, tensor) for tensor, operand in zip(subgraph.inputs, operands)}
        return self._run(subgraph, values, subgraph.outputs)

    def call_at_load(self, index: int) -> None:
        if index not in self._initialised:
            with untraced():
                self.call(index, [])
            self._initialised.add(index)

    def _require_support(self, entry: Entry) -> None:
        missing: set[str] = set()
        for subgraph in self.model.reachable(entry):
            missing.update(tensor.unsupported for tensor in subgraph.tensors if tensor.unsupported)
            missing.update(operator.name for operator in subgraph.operators if not _builtin(operator.name))
        if missing:
            raise self._unsupported(", ".join(sorted(missing)))

    def _unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.path}: the model needs what asyncflow can't import: {what}. "
            "If you have the model that it was converted from, load that as a SavedModel or as ONNX"
        )

    def _trace(self, name: str, entry: Entry) -> Trace:
        with Tracing(name).active() as tracing:
            parameters = parameters_of(dict.fromkeys(entry.inputs), entry.is_ordered)
            values = {tensor: tracing.parameter(tensor.type) for tensor in entry.inputs.values()}
            if len(values) != len(entry.inputs):
                raise Damage(f"signature '{name}' has two names for one input")
            results = self._run(entry.subgraph, values, list(entry.outputs.values()))
            if not all(isinstance(result, Tracer | np.ndarray) for result in results):
                raise self._unsupported(f"a resource among the outputs of signature '{name}'")
            graph = tracing.finish(results)
        outputs = Container("dict", (Leaf(),) * len(results), tuple(entry.outputs))
        return Trace(with_joined_state(graph) if len(self.model.entries) == 1 else graph, parameters, outputs)

    def _variable(self, state: Tensor) -> Resource:
        """What carries a recurrent op's state from call to call."""
        if state not in self.resources:
            first = stored(_value(state, {}))
            self.resources[state] = Resource(
                "variable", (TensorType(first.shape, first.dtype),), (first,), state.name
            )
        return self.resources[state]

    def _run(self, subgraph: Subgraph, values: dict[Tensor, Any], outputs: Sequence[Tensor]) -> list[Any]:
        spend_steps(1, len(values) + len(outputs))
        for index, operator in enumerate(subgraph.operators):
            label = operator.outputs[0].name if operator.outputs else ""
            place = f"{operator.name} '{label[-100:]}'" if label else f"{operator.name} #{index}"
            try:
                with located(Location(self.path.name, 0, place)):
                    spend_steps(1, len(operator.inputs) + len(operator.outputs))
                    state = [each for each in operator.inputs if self._keep_state and each and each.is_state]
                    values.update((each, ops.variable_read(resource=self._variable(each))) for each in state)
                    operands = [tensor and _value(tensor, values) for tensor in operator.inputs]
                    values.update(zip(operator.outputs, _apply(Invocation(operator, self, values), operands)))
                    for each in state:
                        ops.variable_assign(values[each], resource=self._variable(each), combine="set")
            except Unsupported as error:
                raise self._unsupported(f"{place} ({error})") from error
            except NODE_ERRORS as error:
                message = f"{self.path}: {place} is not valid, or not in a supported form: {error}"
                raise FormatError(message) from error
        try:
            return [_value(tensor, values) for tensor in outputs]
        except (ValueError, OverflowError) as error:
            raise Damage(f"an output of subgraph '{subgraph.name}' is impossible ({error})") from error


def _builtin(name: str) -> Builtin | None:
    return BUILTINS.get(name) or flex_builtin(name)


def _apply(node: Invocation, operands: list[Any]) -> list[Any]:
    operator = node.operator
    found = _builtin(operator.name)
    assert found is not None
    convert, takes_stored = found
    if exact := integer_form_of(operator):
        convert, takes_stored = exact, True
    if not takes_stored:
        operands = [
            quantisation.dequantise(operand, tensor) if tensor and tensor.quantisation else operand
            for operand, tensor in zip(operands, operator.inputs)
        ]
    with np.errstate(all="ignore"):
        returned = convert(node, *operands)
    results = list(returned) if isinstance(returned, list | tuple) else [returned]
    if not takes_stored:
        results = [
            quantisation.quantise(result, tensor) if tensor.quantisation else result
            for result, tensor in zip(results, operator.outputs, strict=True)
        ]
    return [_as_declared(*pair) for pair in zip(results, operator.outputs, strict=True)]


def _value(tensor: Tensor, values: dict[Tensor, Any]) -> Any:
    if tensor in values:
        return values[tensor]
    if tensor.constant is not None:
        return metered(tensor.constant)
    # Recurrent state starts at zero. An empty constant has no buffer.
    if tensor.is_state or 0 in (tensor.shape or ()):
        fill = b"" if tensor.type_name == "string" else tensor.zero_point
        sizes = [1 if size is None else size for size in tensor.shape or ()]
        return metered(np.broadcast_to(np.array(fill, tensor.dtype), sizes))
    raise Damage(f"tensor '{tensor.name}' is read, but has no value")


def _as_declared(result: Any, tensor: Tensor) -> Any:
    """Checks a value's dtype. If its rank is unknown, it takes the shape that the file declares."""
    if tensor.type_name in ("resource", "variant"):
        return result
    result = result if isinstance(result, Constant) else metered(as_operand(result))
    if result.dtype != tensor.dtype:
        raise Damage(f"tensor '{tensor.name}' is declared as {tensor.type_name}, but would be {result.dtype}")
    if not isinstance(result, Tracer) or tensor.shape is None or not tensor.shape_is_exact:
        return result
    assert isinstance(result.type, TensorType)
    if result.type.shape is None:
        return ops.ensure_shape(result, *(-1 if size is None else size for size in tensor.shape))
    return result
