"""Variables and tables. Their handles are resolved at import, so none is left in the program."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, Self

import numpy as np

from asyncflow import ops
from asyncflow.frontend.trace.recording import current_tracing
from asyncflow.frontend.trace.tracer import type_of
from asyncflow.importers.common.folding import stored, untraced
from asyncflow.importers.common.operands import blank
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.model import Node, Tensor
from asyncflow.ir import Array, Resource, TensorType, tensor
from asyncflow.ir.dtypes import contents_key, frozen
from asyncflow.ir.types import conflicts
from asyncflow.ops.flow.state import Update

# The shared name of a resource that shares nothing.
_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"


def identity_of(node: Node, shares_by_name: bool) -> tuple[Hashable, str]:
    """What tells the resource that a node makes from others, and its name."""
    name = node.attributes.get("shared_name") or (node.name if shares_by_name else _ANONYMOUS)
    if name == _ANONYMOUS:
        return node, node.name
    return (node.op, node.attributes.get("container", ""), name), name


class Handle:
    """A resource. Outside a trace the model is being initialised, and ops act on it at once."""

    def __init__(self, resource: Resource) -> None:
        self.resource = resource
        # The steps that restore and initialise it. They run only if a signature uses it.
        self.steps: deque[Callable[[], Any]] = deque()
        self.is_initialised = False
        # Until a signature is seen to write it, it is taken to be constant.
        self.is_written = False

    @property
    def has_value(self) -> bool:
        return self.is_initialised or self.is_written

    def settled(self) -> Self:
        """This handle, initialised."""
        # The steps use the handle themselves, and must not start those that come after them.
        steps, self.steps = self.steps, deque()
        try:
            with untraced():
                while steps:
                    steps[0]()
                    steps.popleft()
        finally:
            self.steps.extendleft(reversed(steps))
        return self

    def for_writing(self) -> Resource:
        resource = self.settled().resource
        if current_tracing() is None:
            self.is_initialised = True
        else:
            self.is_written = True
        return resource

    def for_reading(self) -> Resource:
        resource = self.settled().resource
        if not self.has_value:
            raise Unsupported(
                f"the {resource.kind} '{resource.name}' has no value in this file; "
                "export a SavedModel in which it is saved or initialised, or freeze the graph"
            )
        return resource


class Variable(Handle):
    def __init__(self, name: str, type: TensorType, is_reference: bool) -> None:
        super().__init__(Resource("variable", (type,), (blank(type),), name))
        # TensorFlow 1's kind, which any op may take in place of its value.
        self.is_reference = is_reference

    def read(self) -> Tensor:
        resource = self.for_reading()
        return ops.variable_read(resource=resource) if self.is_written else resource.state[0]

    def take_value_of(self, other: Self) -> None:
        self.write(other.read())

    def always_holds(self, value: Tensor) -> bool:
        """Whether it has this value, and nothing is known to give it another."""
        if self.settled().is_written or not self.is_initialised or not isinstance(value, np.ndarray):
            return False
        own = self.resource.state[0]
        return (own.dtype, own.shape) == (value.dtype, value.shape) and contents_key(own) == contents_key(
            value
        )

    def allow_any_shape(self, value: Tensor) -> None:
        """For an assignment that doesn't check shapes."""
        if conflicts(self.resource.types[0], type_of(value)):
            self.resource.types = (tensor(None, self.resource.types[0].dtype),)

    def write(self, value: Tensor, combine: Update = "set") -> Tensor:
        if combine != "set":
            self.for_reading()
        resource = self.for_writing()
        if current_tracing() is None and combine == "set":
            _restore(resource, value)
            return value
        return ops.variable_assign(value, resource=resource, combine=combine)


def _restore(resource: Resource, value: Array) -> None:
    declared, given = resource.types[0], TensorType(value.shape, value.dtype)
    if conflicts(declared, given):
        raise ValueError(f"the variable '{resource.name}' is {declared}, but its saved value is {given}")
    resource.state = (stored(value),)


class Table(Handle):
    def __init__(self, name: str, keys: TensorType, values: TensorType, is_mutable: bool) -> None:
        row = [size for size in values.shape or () if isinstance(size, int)]
        empty = frozen(np.empty(0, keys.dtype)), frozen(np.empty((0, *row), values.dtype))
        super().__init__(Resource("table", (keys, values), empty, name))
        self.is_initialised = self.is_mutable = is_mutable
        # The keys that mark the free slots of a dense table's saved form.
        self.reserved_keys: list[Any] = []


def dereferenced(value: Tensor) -> Tensor:
    return value.read() if isinstance(value, Variable) and value.is_reference else value
