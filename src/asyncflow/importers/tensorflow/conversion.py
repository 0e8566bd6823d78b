"""Traces a TensorFlow function, node by node, through the converters."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncflow import ops
from asyncflow.errors import FormatError, TraceError, UnsupportedError
from asyncflow.frontend.trace.recording import Tracing, current_tracing, located
from asyncflow.frontend.trace.tracer import Tracer, as_operand
from asyncflow.importers.common.folding import metered
from asyncflow.importers.common.limits import spend_steps
from asyncflow.importers.common.operands import is_unranked
from asyncflow.importers.common.registry import NODE_ERRORS, Unsupported
from asyncflow.importers.tensorflow.dataflow_branches import with_if_nodes
from asyncflow.importers.tensorflow.dataflow_loops import EXITS, MERGES, with_while_nodes
from asyncflow.importers.tensorflow.embedding_bags import with_embedding_bags
from asyncflow.importers.tensorflow.model import Edge, Function, Node, Tensor
from asyncflow.importers.tensorflow.operands import UNKNOWN_RANK
from asyncflow.importers.tensorflow.registry import all_converters
from asyncflow.importers.tensorflow.resources import Handle, dereferenced
from asyncflow.importers.tensorflow.schedule import in_order, needed, roots
from asyncflow.ir import Location, Op, Value
from asyncflow.ops.registry import CHECKS, NO_EFFECTS, effects_of

if TYPE_CHECKING:
    from asyncflow.importers.tensorflow.checkpoint import Checkpoint

# Calls are inlined, by recursion.
MAX_CALL_DEPTH = 40


class BadNode(FormatError):
    """A node's inputs or attributes don't fit its op."""

    reason = ""


class MissingOp(UnsupportedError):
    def __init__(self, file: str, op: str) -> None:
        super().__init__(f"{file}: the op {op} is not supported")
        self.op = op


class Outputs:
    """What a converter returned, looked up by edge."""

    def __init__(self, returned: Any) -> None:
        named = returned if isinstance(returned, dict) else {"": [] if returned is None else returned}
        self.groups = {
            name: [_normalised(item) for item in (group if isinstance(group, list | tuple) else [group])]
            for name, group in named.items()
        }
        self.flat = [item for group in self.groups.values() for item in group]

    def __getitem__(self, edge: Edge) -> Tensor:
        group = self.flat if "" in self.groups or not edge.group else self.groups.get(edge.group, [])
        if edge.position >= len(group):
            raise ValueError(f"the node '{edge.node}' has no output {edge.group}:{edge.position}")
        return group[edge.position]


def _normalised(item: Any) -> Tensor:
    if isinstance(item, Tracer):
        return Tracer(item.tracing, item.value) if item.weak else item
    return metered(as_operand(item) if isinstance(item, np.generic | int | float | bytes | str) else item)


class Conversion:
    """The state that the functions of one model share."""

    def __init__(self, name: str, path: Path | None = None) -> None:
        # Locations are saved with the program, so they hold the model's name; errors give its whole path.
        self.name = name
        self.file = str(path or name)
        self.checkpoint: Callable[[], Checkpoint] | None = None
        self.handles: dict[Hashable, Handle] = {}
        # The only files that initialisers may read, by the names that they are fed.
        self.assets: dict[bytes, Path] = {}
        # Names under which the user saved functions.
        self.aliases: dict[str, str] = {}
        # What the nodes being converted wait for, through their control edges.
        self.waits: list[Tracer] = []
        self._schedules: dict[Function, list[Node]] = {}
        self._depth = 0

    def call(self, function: Function, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Inlines a function in the trace in progress, or runs it if there is none."""
        if len(arguments) != len(function.parameters):
            raise ValueError(
                f"'{function.name}' takes {len(function.parameters)} inputs, not {len(arguments)}"
            )
        with self.nested(function):
            frame = _Frame(self, function, arguments)
            for node in self.schedule(function):
                frame.run(node)
            return [frame.result(edge) for edge in function.results]

    @contextmanager
    def nested(self, function: Function) -> Iterator[None]:
        if self._depth >= MAX_CALL_DEPTH:
            raise UnsupportedError(
                f"{self.file}: the function '{function.name}' recurs, or is {MAX_CALL_DEPTH} calls deep"
            )
        spend_steps(1, len(function.parameters) + len(function.results))
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def schedule(self, function: Function) -> list[Node]:
        """The nodes to convert, in order, with TensorFlow 1's control flow made functional."""
        if function not in self._schedules:
            with self.blaming(f"the function '{function.name}'"):
                fed = frozenset(function.parameters)
                nodes = needed(function.nodes, roots(function), fed)
                if any(node.op in EXITS for node in nodes.values()):
                    nodes = with_while_nodes(function, nodes)
                if any(node.op in MERGES for node in nodes.values()):
                    nodes = with_if_nodes(function, nodes)
                self._schedules[function] = in_order(with_embedding_bags(function, nodes), fed)
        return self._schedules[function]

    def convert(self, node: Node, inputs: Sequence[Tensor]) -> Outputs:
        converter = all_converters().get(node.op)
        if converter is None:
            raise MissingOp(self.file, node.op)
        location = node.location or Location(self.name, 0, node.name)
        with self.blaming(f"{node.op} '{node.name}'"), located(location), np.errstate(all="ignore"):
            spend_steps(1, len(inputs) + len(node.after))
            keywords = {name: node.attributes[name] for name in converter.keywords if name in node.attributes}
            special = {"node": node, "conversion": self}
            keywords.update({name: special[name] for name in converter.keywords if name in special})
            try:
                return Outputs(
                    converter.function(
                        *(inputs if converter.access else map(dereferenced, inputs)), **keywords
                    )
                )
            except NODE_ERRORS as error:
                # Then the node may well be sound.
                if any(map(is_unranked, inputs)):
                    raise Unsupported(f"{UNKNOWN_RANK} ({error.__cause__ or error})") from error
                raise

    def guarded(self, value: Tensor) -> Tensor:
        """A value to be written, once the writer's control edges allow."""
        return ops.after(value, *self.waits) if self.waits and current_tracing() else value

    @contextmanager
    def blaming(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            raise UnsupportedError(f"{self.file}: {subject}: {error}") from None
        except NODE_ERRORS as error:
            reason = error.__cause__ if isinstance(error, TraceError) and error.__cause__ else error
            bad = BadNode(f"{self.file}: {subject} is not valid, or not in a supported form: {reason}")
            bad.reason = f"{subject}: {reason}"
            raise bad from error


class _Frame:
    """One call in progress.

    A control edge becomes an `after` on its target's inputs. Constants and sizes are left alone, so that they
    still fold: what they should have waited for passes on to their users.
    """

    def __init__(self, conversion: Conversion, function: Function, arguments: Sequence[Tensor]) -> None:
        self.conversion = conversion
        self.tracing: Tracing | None = current_tracing()
        self.fed = dict(zip(function.parameters, arguments))
        self.outputs: dict[str, Outputs] = {}
        self.owed: dict[str, list[Value]] = {}
        # The ops that each node recorded, as a span of the trace.
        self.spans: dict[str, slice] = {}

    def run(self, node: Node) -> None:
        with self.conversion.blaming(f"{node.op} '{node.name}'"):
            inputs = [self._value(edge) for edge in node.inputs]
        if self.tracing is None:
            self.outputs[node.name] = self.conversion.convert(node, inputs)
            return
        owed = [value for edge in node.inputs for value in self.owed.get(edge.node, ())]
        owed += [value for name in node.after for value in (*self.owed.get(name, ()), *self._done(name))]
        owed = list(dict.fromkeys(owed))
        waits = [Tracer(self.tracing, value) for value in owed]
        if waits and any(map(_can_wait, inputs)):
            inputs = [ops.after(value, *waits) if _can_wait(value) else value for value in inputs]
        elif waits:
            self.owed[node.name] = owed

        outer, start = self.conversion.waits, len(self.tracing.builder.ops)
        self.conversion.waits = outer + waits
        try:
            self.outputs[node.name] = outputs = self.conversion.convert(node, inputs)
        finally:
            self.conversion.waits = outer
        self.spans[node.name] = slice(start, len(self.tracing.builder.ops))
        if any(map(is_unranked, outputs.flat)):
            self._restore_ranks(node, outputs)

    def result(self, edge: Edge) -> Tensor:
        value, owed = self._value(edge), self.owed.get(edge.node)
        if owed and self.tracing is not None and _can_wait(value):
            return ops.after(value, *(Tracer(self.tracing, chain) for chain in owed))
        return value

    def _value(self, edge: Edge) -> Tensor:
        return self.fed[edge] if edge in self.fed else self.outputs[edge.node][edge]

    def _done(self, name: str) -> list[Value]:
        """The values that say that a node has run. Reads need none: each resource's chain orders them."""
        if self.tracing is None or name not in self.spans:
            return []
        recorded = self.tracing.builder.ops[self.spans[name]]
        if any(effects_of(op) != NO_EFFECTS for op in recorded):
            return [result for op in recorded if _changes_or_checks(op) for result in op.results[:1]]
        made = {result for op in recorded[-1:] for result in op.results}
        return [item.value for item in self.outputs[name].flat if _can_wait(item) and item.value in made]

    def _restore_ranks(self, node: Node, outputs: Outputs) -> None:
        """Takes the ranks that TensorFlow inferred. Its sizes are only claims, which it never checks."""
        with self.conversion.blaming(f"{node.op} '{node.name}'"):
            shapes = node.attributes.get("_output_shapes", ())
        ranked = {
            id(item): ops.ensure_shape(item, *[-1] * len(shape))
            for item, shape in zip(outputs.flat, shapes)
            if is_unranked(item) and shape is not None
        }
        for items in (outputs.flat, *outputs.groups.values()):
            items[:] = [ranked.get(id(item), item) for item in items]


def _changes_or_checks(op: Op) -> bool:
    reads, writes = effects_of(op)
    return bool(writes) or CHECKS in reads


def _can_wait(value: Tensor) -> bool:
    return isinstance(value, Tracer) and value.value.sizes is None
