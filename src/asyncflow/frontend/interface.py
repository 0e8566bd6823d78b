"""A function as a server or a table sees it: named tensors in, and named tensors out.

Nested structures are flattened, and a leaf is named by its path: `features.age`, `pair.0`. A bare result
is `output`, and the items of a tuple of results are `output.0`, `output.1` and so on.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from asyncflow.errors import SignatureError
from asyncflow.frontend import nests
from asyncflow.frontend.calling.compiled_function import Function, signature_of
from asyncflow.frontend.calling.flat_results import with_flat_results
from asyncflow.frontend.spec import Spec, spec_of_type
from asyncflow.frontend.tokenizer import token_counter
from asyncflow.ir import (
    Array,
    Container,
    Dim,
    Graph,
    Leaf,
    SequenceType,
    Signature,
    TensorType,
    Trace,
    Tree,
    Type,
)
from asyncflow.ir.graph import reachable
from asyncflow.ir.program import count_leaves
from asyncflow.ops.flow import emission
from asyncflow.ops.registry import graph_effects
from asyncflow.passes.rows import optimistic_form, prove_rows
from asyncflow.runtime.turns import access_of
from asyncflow.runtime.waiting.kernels import python_ops

DEFAULT_SIGNATURE = "serving_default"


@dataclass(frozen=True)
class Port:
    """An input or an output. A sequence of tensors shows as one tensor, with its items on the first axis."""

    name: str
    spec: Spec
    type: Type
    # An optional input may be left out, and an optional output may be absent.
    optional: bool = False
    default: Array | None = None


def default_signature(names: Iterable[str]) -> str | None:
    """The signature that is meant when none is named, if there is one."""
    refused, names = getattr(names, "refused", ()), list(names)
    # A module's default that could not be imported is still what is meant: no other may stand in for it.
    if DEFAULT_SIGNATURE in names or DEFAULT_SIGNATURE in refused:
        return DEFAULT_SIGNATURE
    return names[0] if len(names) == 1 else None


def check_names(ports: Mapping[str, Port], names: Iterable[str]) -> None:
    """Raises SignatureError unless these are all inputs, and include those that are required."""
    given = list(names)
    problems = [f"there is no input {name!r:.80}" for name in given if name not in ports]
    problems += [
        f"input '{port.name}' is missing"
        for port in ports.values()
        if not port.optional and port.name not in given
    ]
    if problems:
        raise SignatureError(f"{problems[0]}. The inputs are: {', '.join(ports) or 'none'}")


def leaf_names(tree: Tree, name: str | None = None) -> list[str]:
    """Each leaf's path below the parameter `name`, or among the results."""
    if not isinstance(tree, Container):
        return ["output" if name is None else name] if isinstance(tree, Leaf) else []
    if tree.kind == "rows":
        return leaf_names(tree.children[0], name)
    if tree.kind == "writes":
        writes: list[Any] = list(tree.children[1:])
        written = (leaf_names(each.children[2], f"new {each.children[0].value}") for each in writes)
        return [*leaf_names(tree.children[0], name), *(leaf for names in written for leaf in names)]
    prefix = f"{name}." if name else "" if tree.keys else "output."
    names = [f"{prefix}{key}" for key in tree.keys or range(len(tree.children))]
    return [leaf for child, own in zip(tree.children, names) for leaf in leaf_names(child, own)]


def input_names(trace: Trace) -> list[str]:
    return [name for parameter in trace.parameters for name in leaf_names(parameter.tree, parameter.name)]


class Interface:
    """The flat view of a function's first trace. Calls may use its other traces, and never make a new one."""

    def __init__(self, function: Function) -> None:
        signature = with_flat_results(given := signature_of(function))
        self.name = function.__name__
        if not signature.traces:
            raise SignatureError(
                f"'{self.name}' has no trace yet: give it one with .trace(af.Spec(...), ...)"
            )
        is_own = type(function) is Function and signature is given
        self._function = function if is_own else Function(self.name, signature, function._options)
        self._trace = trace = signature.traces[0]
        self.attributes, self.options = signature.attributes, function._options

        self._parameter_names = names = input_names(trace)
        defaults = [
            array for each in trace.parameters for array in each.default or [None] * count_leaves(each.tree)
        ]
        self.inputs = self._ports(names, [value.type for value in trace.graph.parameters], defaults)
        # Inputs that only a later trace takes, such as an ONNX model's initialisers. A call may give them.
        self.overrides = {
            port.name: port for later in signature.traces[1:] for port in _further_ports(trace, later)
        }
        self._result_names = names = leaf_names(trace.results)
        self.outputs = self._ports(names, [value.type for value in trace.graph.results], [None] * len(names))

        # The names of the Python kernels that it calls, and whether a call changes anything.
        self.graphs = graphs = reachable([each.graph for each in signature.traces])
        self.kernels = frozenset(str(op.attributes["kernel"]) for op in python_ops(graphs))
        # What gives the number of tokens in each text, if the function has a tokenizer.
        self.count_tokens = token_counter(graphs)
        # The tensors that it emits, by name. Any one value may have only some of them.
        self.emitted = _emitted_ports(graphs)
        self.emits = any(emission.emits(each.graph) for each in signature.traces)
        self.recovers = any(op.name == "recover" for graph in graphs for op in graph.ops)
        self.writes = frozenset(
            resource for each in signature.traces for resource in graph_effects(each.graph).writes
        )
        self.has_effects = bool(self.writes)
        accesses = (access_of(each.graph) for each in signature.traces)
        self.takes_turns = any(each and each.overwrites for each in accesses)
        self._built = {self._function._compiled[0]}

        self._flat_arguments = all(
            isinstance(each.tree, Leaf) and each.kind in ("positional", "keyword")
            for each in trace.parameters
        ) and all(isinstance(value.type, TensorType) for value in trace.graph.parameters)

    def prepare(self) -> None:
        """Plans the function without running it. Raises UnsupportedError if a Python kernel is missing."""
        self._function._compiled[0].executable.prepare()

    def compile(self) -> None:
        """Prepares, and builds the native code of every branch, so that the first `acall` needn't."""
        self._function._compiled[0].executable.compile()

    def unbuilt(self, inputs: Mapping[str, Array]) -> Callable[[], None] | None:
        """If these inputs need another trace, which has yet to be compiled: the slow work of doing that."""
        if len(self._built) >= len(self._function._compiled):
            return None
        args, kwargs = self._arguments(inputs)
        compiled = self._function._select(args, dict(kwargs))[0]

        def build() -> None:
            compiled.executable.compile()
            self._built.add(compiled)

        return None if compiled in self._built else build

    def supplying(self, names: Iterable[str]) -> "Interface":
        """The view for calls that give these names: any overrides among them are inputs, with a proof."""
        wanted = self.overrides.keys() & set(names)
        if not wanted:
            return self
        traces = signature_of(self._function).traces
        trace = next((each for each in traces if wanted <= set(input_names(each))), None)
        if trace is None:
            raise SignatureError(f"no trace of '{self.name}' takes all of {', '.join(sorted(wanted))}")
        return Interface(Function(self.name, Signature((trace,), self.attributes), self.options))

    @property
    def needs_trio(self) -> bool:
        """Whether it has a Python kernel that isn't declared for asyncio."""
        return any(each.runs_on != "asyncio" for each in self.options.scope.kernels_of(self.graphs).values())

    @property
    def why_not_per_row(self) -> str | None:
        """None if each result row is proved to depend on its own input row alone, with no effects."""
        return self._proof[0]

    @property
    def shared_inputs(self) -> frozenset[str]:
        """The inputs that have no rows. Calls may be merged only if these have equal values."""
        return self._proof[1]

    def optimistic(self) -> "Interface | None":
        """The same function, failing wherever it would recover; if its rows are then proved independent."""
        trace = optimistic_form(self._trace)
        if trace is None:
            return None
        return Interface(Function(self.name, Signature((trace,), self.attributes), self.options))

    def rows_in(self, inputs: Mapping[str, Array]) -> int | None:
        """How many rows a call has, or None if it is not one that the proof covers."""
        shared, rows = self.shared_inputs, None
        sizes: dict[Dim, int] = {}
        for name, port in self.inputs.items():
            array = inputs.get(name)
            if array is None and name in shared:
                continue
            if array is None or not _fits(array, port.type, sizes):
                return None
            if name not in shared:
                if not array.ndim or rows not in (None, len(array)):
                    return None
                rows = len(array)
        return rows if inputs.keys() <= self.inputs.keys() else None

    @cached_property
    def _proof(self) -> tuple[str | None, frozenset[str]]:
        proof = prove_rows(self._trace)
        batched = dict(zip(self._parameter_names, proof.batched))
        shared = frozenset(name for name in self.inputs if not batched[name])
        return None if proof.independent else str(proof.obstacle), shared

    def call(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        args, kwargs = self._arguments(inputs)
        return self._named(self._function(*args, **kwargs))

    async def acall(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        args, kwargs = self._arguments(inputs)
        return self._named(await self._function.acall(*args, **kwargs))

    def results_of(self, outputs: Mapping[str, Array]) -> Any:
        """Named outputs, in the structure that the function returns."""
        ports = map(self.outputs.get, self._result_names)
        leaves = (port and _unpacked(outputs.get(port.name), port.type) for port in ports)
        return nests.unflatten(self._trace.results, leaves)

    def _ports(self, names: list[str], types: list[Type], defaults: Sequence[Any]) -> dict[str, Port]:
        ports = {}
        for name, type, default in zip(names, types, defaults):
            spec = _spec(type)
            if name in ports:
                raise SignatureError(f"'{self.name}' has two tensors that flatten to '{name}'; rename one")
            if spec is not None:
                optional = default is not None or (isinstance(type, SequenceType) and type.optional)
                ports[name] = Port(name, spec, type, optional, default)
        return ports

    def _arguments(self, inputs: Mapping[str, Array]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        if inputs.keys() != self.inputs.keys():
            check_names(self.inputs | self.overrides, inputs)
        if self._flat_arguments:
            return (), inputs
        # A chain has no port, and is passed as None.
        ports = map(self.inputs.get, self._parameter_names)
        leaves = (port and _unpacked(inputs.get(port.name, port.default), port.type) for port in ports)
        args: list[Any] = []
        kwargs: dict[str, Any] = {name: inputs[name] for name in self.overrides if name in inputs}
        for parameter in self._trace.parameters:
            value = kwargs.pop(parameter.name, nests.unflatten(parameter.tree, leaves))
            if parameter.kind in ("positional", "*args"):
                args += value if parameter.kind == "*args" else [value]
            else:
                kwargs |= value if parameter.kind == "**kwargs" else {parameter.name: value}
        return args, kwargs

    def _named(self, results: Any) -> dict[str, Array]:
        leaves = _leaves(self._trace.results, results)
        return {
            name: _packed(leaf, self.outputs[name]) if isinstance(leaf, list | tuple) else leaf
            for name, leaf in zip(self._result_names, leaves)
            if leaf is not None
        }


def named_leaves(tree: Tree, leaves: Iterable[Array]) -> dict[str, Array]:
    return dict(zip(leaf_names(tree), leaves))


def _emitted_ports(graphs: Iterable[Graph]) -> dict[str, Port]:
    ports: dict[str, Port] = {}
    for op in (op for graph in graphs for op in graph.ops if op.name == emission.emit.name):
        for name, value in zip(leaf_names(emission.tree_of(op.attributes["form"])), op.operands):
            ports.setdefault(name, Port(name, spec_of_type(value.tensor), value.type, optional=True))
    return ports


def _further_ports(first: Trace, later: Trace) -> Iterator[Port]:
    """The arrays that a later trace takes where the first has no argument, or a constant such as None."""
    taken = {parameter.name for parameter in first.parameters if count_leaves(parameter.tree)}
    types = dict(zip(input_names(later), (value.type for value in later.graph.parameters)))
    for parameter in later.parameters:
        type = types.get(parameter.name)
        if parameter.name not in taken and isinstance(type, TensorType):
            default = parameter.default[0] if parameter.default else None
            yield Port(parameter.name, spec_of_type(type), type, True, default)


def _leaves(tree: Tree, value: Any) -> list[Any]:
    if not isinstance(tree, Container):
        return [value] if isinstance(tree, Leaf) else []
    items = [value[key] for key in tree.keys] if tree.kind == "dict" else value
    return [leaf for child, item in zip(tree.children, items) for leaf in _leaves(child, item)]


def _spec(type: Type) -> Spec | None:
    if isinstance(type, TensorType):
        return spec_of_type(type)
    item = _spec(type.item) if isinstance(type, SequenceType) else None
    if item is None or item.shape is None or (isinstance(type, SequenceType) and type.optional):
        return item
    return Spec((None, *item.shape), item.dtype)


def _fits(array: Array, type: Type, sizes: dict[Dim, int]) -> bool:
    if not isinstance(type, TensorType) or array.dtype != type.dtype:
        return False
    if type.shape is None or len(type.shape) != array.ndim:
        return type.shape is None
    for size, actual in zip(type.shape, array.shape):
        if actual != (size if isinstance(size, int) else sizes.setdefault(size, actual)):
            return False
    return True


def _unpacked(array: Any, type: Type) -> Any:
    if array is None or not isinstance(type, SequenceType):
        return array
    if type.optional:
        return _unpacked(array, type.item)
    if not array.ndim:
        raise SignatureError(f"expected the items of a {type} along the first axis, not a scalar")
    return [_unpacked(array[at, ...], type.item) for at in range(len(array))]


def _packed(items: Any, port: Port) -> Array:
    if not items:
        shape = port.spec.shape or (0,)
        return np.empty([size if isinstance(size, int) else 0 for size in shape], port.spec.dtype)
    try:
        return np.stack(items)
    except ValueError:
        raise SignatureError(
            f"output '{port.name}' is a sequence whose items differ in shape, so it isn't one tensor"
        ) from None
