"""Decides where each op of a lowered function runs, and adds the transfers between them.

One walk in program order gives each value a home. An op goes to the device that it asks for if that has a
kernel for it, and otherwise to the host; an operand that lives elsewhere is copied, once for each device.
Sizes are the exception: they stay on the host, which needs them to allocate results without waiting for a
device. A branch or a loop fixes the homes of its results first, so that every way through it agrees.

Afterwards an op's `device` is one of:

- None: it runs on the host, and never sees a device's array.
- `HOST`: it runs on the host, and handles devices' arrays without reading them; or it is a device's
  arithmetic on sizes.
- A device's name: it runs there. A transfer has the name of where it copies to.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from asyncflow import ops
from asyncflow.ir import DType, Graph, Location, Op, TensorType, Value
from asyncflow.ir.graph import once_per_graph, symbols_in
from asyncflow.ir.types import fixed_shape
from asyncflow.ops.flow.devices import transfer
from asyncflow.ops.registry import Form, Trait, definition_of, has_trait

HOST = "cpu"
# The most elements that arithmetic on sizes may have.
MAX_SIZES = 64


class Abilities(Protocol):
    """What placement needs to know of a device."""

    name: str

    def holds(self, dtype: DType) -> bool: ...
    def runs(self, op: Op) -> bool: ...


AbilitiesOf = Callable[[str], Abilities]


@once_per_graph
def first_device(graph: Graph) -> str | None:
    """The first that an op of a function, or of those that it calls, asks for."""
    return next(filter(None, map(_first_device_of, graph.ops)), None)


def _first_device_of(op: Op) -> str | None:
    if op.device is not None and op.device != HOST:
        return op.device
    if definition_of(op).form is Form.KERNEL:
        return None
    return next(filter(None, map(first_device, op.graphs)), None)


def with_default(graph: Graph, device: str) -> Graph:
    """`graph` with a device for each op that names none. Inlining hands it on to the functions called."""
    return replace(graph, ops=tuple(replace(op, device=op.device or device) for op in graph.ops))


def placed(graph: Graph, homes: Sequence[str], abilities: AbilitiesOf, keep_on: str | None = None) -> Graph:
    """A lowered function, for arguments that are at `homes`.

    Results come to the host. With `keep_on`, each stays on the device that made it, or else goes to that one.
    """
    placer = _Placer(graph, homes, abilities)
    if keep_on is None:
        return placer.finish([placer.at(result, HOST) for result in graph.results])
    return placer.finish(placer.kept(graph.results, keep_on))


def data_operands(op: Op) -> tuple[Value, ...]:
    """Those before its sizes and bounds."""
    return op.operands[: definition_of(op).first_size]


def is_size_arithmetic(op: Op) -> bool:
    """Whether a placed op works out sizes for a device."""
    plain = definition_of(op).form is Form.KERNEL and op.name != transfer.name
    return op.device == HOST and plain and not has_trait(op, Trait.ONLY_WAITS)


class _Placer:
    def __init__(self, graph: Graph, homes: Sequence[str], abilities: AbilitiesOf) -> None:
        self.graph, self.abilities = graph, abilities
        self.ops: list[Op] = []
        # That of the op being placed, which its transfers share.
        self.location: Location | None = None
        # The device of each value that isn't on the host.
        self.homes = {value: home for value, home in zip(graph.parameters, homes) if home != HOST}
        self.copies: dict[tuple[Value, str], Value] = {}
        # Small values that follow from shapes, and those of them that follow from a device array's.
        self.sizes: set[Value] = set()
        self.device_sizes: set[Value] = set()
        self.variables: set[Value] = set()
        # What a device's kernel made, and so shares memory with nothing else.
        self.computed: set[Value] = set()
        for op in graph.ops:
            self.place(op)

    def finish(self, results: Sequence[Value]) -> Graph:
        return Graph(self.graph.name, self.graph.parameters, tuple(self.ops), tuple(results))

    def home(self, value: Value) -> str:
        return self.homes.get(value, HOST)

    def at(self, value: Value, device: str) -> Value:
        """The value, or its one copy, on a device."""
        if self.home(value) == device:
            return value
        if (value, device) not in self.copies:
            copy = self.copies[value, device] = Value(value.type)
            steady = value.constant is not None or value in self.variables
            op = Op(transfer.name, (value,), {"steady": steady}, (copy,), self.location)
            self._add(op, device, [device])
        return self.copies[value, device]

    def kept(self, results: Sequence[Value], default: str) -> list[Value]:
        kept = []
        for value in results:
            home = self.homes.get(value, default)
            if self._fits(value, home):
                if value not in self.computed:
                    # The caller may write to it, so it can't be an argument, a weight or another result.
                    copy = Value(value.type)
                    self.place(Op(ops.cast.name, (value,), {"dtype": value.dtype}, (copy,), None, home))
                    value = copy
                self.computed.discard(value)
                value = self.at(value, home)
            kept.append(value)
        return kept

    def place(self, op: Op) -> None:
        form, self.location = definition_of(op).form, op.location
        if has_trait(op, Trait.ONLY_WAITS) or form is Form.RECOVER:
            self._pass_through(op, form)
        elif form is Form.SWITCH:
            self._switch(op)
        elif form is Form.LOOP:
            self._loop(op)
        elif has_trait(op, Trait.READS_SHAPE):
            self._size_arithmetic(op, op.operands[0] in self.homes or op.operands[0] in self.device_sizes)
        elif self._follows_from_sizes(op):
            self._size_arithmetic(op, not self.device_sizes.isdisjoint(op.operands))
        else:
            self._kernel(op)

    def _add(self, op: Op, device: str | None, homes: Sequence[str] = ()) -> None:
        self.ops.append(replace(op, device=device))
        self.homes.update((result, home) for result, home in zip(op.results, homes) if home != HOST)

    def _handling(self, op: Op, homes: Sequence[str]) -> None:
        nested = any(each.device for graph in op.graphs for each in graph.ops)
        self._add(op, HOST if nested or any(map(self.homes.get, op.operands)) else None, homes)

    def _pass_through(self, op: Op, form: Form) -> None:
        if form is Form.RECOVER:
            op = replace(op, operands=(op.operands[0], self.at(op.operands[1], self.home(op.operands[0]))))
        gives_operand = form is Form.RECOVER or has_trait(op, Trait.ALIAS)
        self._handling(op, [self.home(op.operands[0])] if gives_operand else [])

    def _follows_from_sizes(self, op: Op) -> bool:
        known = all(value.constant is not None or value in self.sizes for value in op.operands)
        return known and definition_of(op).is_pure and all(map(_is_small, op.results))

    def _size_arithmetic(self, op: Op, of_device: bool) -> None:
        self.sizes.update(op.results)
        if of_device:
            self.device_sizes.update(op.results)
        self._add(op, HOST if of_device or self._device(op.device) != HOST else None)

    def _kernel(self, op: Op) -> None:
        device = self._device(op.device)
        if device == HOST or not self._suits_a_device(op, device):
            self._add(replace(op, operands=tuple(self.at(value, HOST) for value in op.operands)), None)
            self.sizes.update(result for result in op.results if result.sizes is not None)
            if op.name == ops.variable_read.name:
                self.variables.add(op.result)
            return
        first = len(data_operands(op))
        # Constants and sizes are no part of a call's data: they go up when the op is compiled.
        data = [
            value if value.constant is not None or value in self.sizes else self.at(value, device)
            for value in op.operands[:first]
        ]
        operands = (*data, *(self.at(value, HOST) for value in op.operands[first:]))
        arrays = [result for result in op.results if isinstance(result.type, TensorType)]
        self._add(replace(op, operands=operands), device, [device] * len(arrays))
        self.computed.update(arrays)

    def _suits_a_device(self, op: Op, device: str) -> bool:
        definition = definition_of(op)
        results = [] if op.name == ops.check.name else op.results
        if not (definition.is_pure or op.name == ops.check.name) or op.name == transfer.name:
            return False
        if not op.operands or not all(self._fits(v, device) and v.ranked for v in (*op.operands, *results)):
            return False
        if any(result.sizes is not None for result in results):
            return False
        # A loop's counter, say: one number is quicker to compute than to send.
        if all(v.shape == () and v not in self.homes for v in (*op.operands, *results)):
            return False
        # Results are allocated before the kernel runs, so their sizes can't depend on its data.
        sized = definition.first_size is not None or symbols_in(*results) <= symbols_in(*op.operands)
        return sized and self.abilities(device).runs(op)

    def _switch(self, op: Op) -> None:
        index, *arguments = op.operands
        homes = [self._carried_home(result, op) for result in op.results]
        branches = [self._body(branch, arguments, homes) for branch in op.graphs]
        self._handling(op.with_graphs(branches, operands=(self.at(index, HOST), *arguments)), homes)

    def _loop(self, op: Op) -> None:
        (go, *given), carried = op.operands, op.attributes["carried"]
        homes = [self._carried_home(result, op) for result in op.results[:carried]]
        arguments = [self.at(value, home) for value, home in zip(given, homes)]
        for value in given[carried:]:
            # What every iteration reads goes up once. The body has its own copy of a constant.
            stays = value.constant is not None or value in self.homes or value in self.sizes
            arguments.append(value if stays else self.at(value, self._carried_home(value, op)))
        body = self._body(op.attributes["body"], arguments, [HOST, *homes])
        self._handling(op.with_graphs([body], operands=(self.at(go, HOST), *arguments)), homes)

    def _body(self, graph: Graph, arguments: Sequence[Value], homes: Sequence[str]) -> Graph:
        """A branch or a loop's body, with its first results at `homes` and the others on the host."""
        placer = _Placer(graph, [self.home(value) for value in arguments], self.abilities)
        wanted = [*homes, *[HOST] * len(graph.results)]
        return placer.finish([placer.at(result, home) for result, home in zip(graph.results, wanted)])

    def _carried_home(self, value: Value, control: Op) -> str:
        """Where a value crosses into or out of a branch or loop. Scalars tend to decide what runs next."""
        device = self._device(_first_device_of(control))
        return device if self._fits(value, device) and value.tensor.shape != () else HOST

    def _device(self, name: str | None) -> str:
        return HOST if name is None or name == HOST else self.abilities(name).name

    def _fits(self, value: Value, device: str) -> bool:
        is_array = isinstance(value.type, TensorType)
        return device != HOST and is_array and self.abilities(device).holds(value.dtype)


def _is_small(value: Value) -> bool:
    shape = fixed_shape(value.type)
    return shape is not None and not value.dtype.hasobject and math.prod(shape) <= MAX_SIZES
