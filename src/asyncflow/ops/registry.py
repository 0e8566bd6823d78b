"""What an op is, and the table of all ops."""

from __future__ import annotations

import enum
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from asyncflow.ir import CHAIN, Array, Attributes, Graph, Op, Resource, SequenceType, Size, TensorType, Value
from asyncflow.ir.dtypes import STRING, as_array
from asyncflow.ir.graph import once_per_graph
from asyncflow.ir.types import loosened


class Form(enum.Enum):
    """How an op runs: all that the executor knows about it."""

    KERNEL = enum.auto()  # Calls its NumPy kernel once every operand is ready.
    PYTHON = enum.auto()  # Calls a kernel that the user registered.
    CALL = enum.auto()
    SWITCH = enum.auto()
    LOOP = enum.auto()
    RECOVER = enum.auto()


class Trait(enum.Flag):
    """What passes and back ends may suppose of an op. They ask for these, and keep no lists of names."""

    NONE = 0
    # Once its operands' shapes fit, it can't fail, whatever their elements.
    INFALLIBLE = enum.auto()
    # Its work follows from its types. That of other ops may be set by a number, such as a window's padding.
    PREDICTABLE = enum.auto()
    # Each element of a result follows from the operands' elements at its index, after broadcasting.
    ELEMENTWISE = enum.auto()
    # It combines elements along its `axes`, by the elementwise op `OpDef.combine`.
    REDUCTION = enum.auto()
    # Its result is elements of its first operand, at other strides.
    VIEW = enum.auto()
    # A view of all the elements, in the same order.
    RESHAPE = enum.auto()
    # It reads its operand's shape alone.
    READS_SHAPE = enum.auto()
    # It waits for its operands, and reads nothing of them.
    ONLY_WAITS = enum.auto()
    # Its result is its first operand itself.
    ALIAS = enum.auto()
    # It gives a chain, and fails the call unless its first operand is true everywhere.
    CHECK = enum.auto()
    # Its result takes more room than its operands, so it is folded only when a function is lowered.
    UNPACKS = enum.auto()

    SIMPLE = INFALLIBLE | PREDICTABLE


class Effects(NamedTuple):
    """The resources that an op touches. A string names one that lives outside, such as a log."""

    reads: tuple[Resource | str, ...] = ()
    writes: tuple[Resource | str, ...] = ()


NO_EFFECTS = Effects()
# Assertions "read" this resource, so they always run, wait for nothing, and fail the call.
CHECKS = "<checks>"


class Recorder(Protocol):
    def record(self, definition: OpDef, operands: Sequence[Any], attributes: Attributes) -> Any: ...


# The trace in progress, if any.
RECORDER: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


@dataclass(frozen=True, eq=False)
class OpDef:
    """Everything about one op. Its name, attributes and meaning are part of the file format.

    Call it like a function, operands by position and attributes by keyword: it is recorded in the
    trace in progress, or computed at once if there is none or its operands are all plain arrays.
    It promotes nothing: a Python int is an int64 scalar.
    """

    name: str
    # (*operand Values, **attributes) -> the result's type. Raises TypeError, ValueError or IndexError.
    # Its keyword-only parameters and their annotations declare the attributes.
    infer: Callable[..., Any]
    # (*arrays, **attributes) -> the result. Never writes to an operand, which may be a NumPy scalar
    # where its shape is (). May return a view of one.
    kernel: Callable[..., Any]
    # The two above return a tuple, one entry per result.
    multiple: bool = False
    # (**attributes) -> Effects.
    effects: Callable[..., Effects] | None = None
    # op -> a rough count of arithmetic steps. By default, the elements read and written.
    cost: Callable[[Op], Size] | None = None
    # (*operand Values, **attributes) -> the result's `Value.sizes`, or None.
    sizes: Callable[..., Array | None] | None = None
    # (op, operand index, axis) -> the result axis that runs along that operand axis, if each slice of
    # the results along it depends only on the same slice of the operand. Otherwise None. An operand
    # that says None for every axis, such as a size or a bound, must be the same for all rows.
    rows: Callable[[Op, int, int], int | None] | None = None
    # (g, result, *operands, **attributes) -> the cotangent of the first operand, or a tuple of those of
    # the leading operands. `g` is the result's cotangent; if `multiple`, it and `result` are tuples.
    # It is ordinary traced code: NumPy and ops, with sizes from `x.shape`. A cotangent may be
    #   - larger than its operand by broadcasting, or of another dtype: it is summed and cast to fit;
    #   - None for zero, or a function of no arguments, which is called only if it is needed;
    #   - left out or NotImplemented, which is an error that names the op if the gradient needs it.
    # Only floats and complex numbers have cotangents. That of a holomorphic `f` is `g * f'(z)`.
    gradient: Callable[..., Any] | None = None
    # (a list of the operands, **attributes) -> the result, which may be in the first operand's memory if
    # nothing but that list refers to it.
    in_place: Callable[..., Any] | None = None
    # (**attributes) -> anything. The kernel's one-off work that holds the GIL, which in a first call would
    # use up the timeouts of the Python kernels in flight.
    warm_up: Callable[..., Any] | None = None
    form: Form = Form.KERNEL
    traits: Trait = Trait.NONE
    # From this operand on, it takes sizes and bounds, which stay on the host.
    first_size: int | None = None
    combine: str = ""

    def __call__(self, *operands: Any, **attributes: Any) -> Any:
        recorder = RECORDER.get()
        if recorder is not None:
            return recorder.record(self, operands, attributes)
        values = [constant_value(operand) for operand in operands]
        self.infer(*values, **attributes)
        return self.compute([plain(operand) for operand in operands], attributes)

    def compute(self, operands: Sequence[Any], attributes: Attributes) -> Any:
        with np.errstate(all="ignore"):
            results = self.kernel(*operands, **attributes)
        return tuple(map(boxed, results)) if self.multiple else boxed(results)

    @property
    def is_pure(self) -> bool:
        """Whether the results follow from the operands alone, so that the op may be folded or merged."""
        return self.form is Form.KERNEL and self.effects is None


_DEFINITIONS: dict[str, OpDef] = {}
_INTERNAL: dict[str, OpDef] = {}


def define(name: str, infer: Callable[..., Any], kernel: Callable[..., Any], **rules: Any) -> OpDef:
    if name in _DEFINITIONS:
        raise ValueError(f"the op '{name}' is defined twice")
    definition = _DEFINITIONS[name] = OpDef(name, infer, kernel, **rules)
    return definition


def define_internal(name: str, infer: Callable[..., Any], kernel: Callable[..., Any], **rules: Any) -> OpDef:
    """An op that only a rewrite makes. It is no part of the file format, so it may change."""
    return _INTERNAL.setdefault(name, OpDef(name, infer, kernel, **rules))


def lookup(name: str) -> OpDef | None:
    return _DEFINITIONS.get(name) or all_definitions().get(name)


def definition_of(op: Op) -> OpDef:
    return _DEFINITIONS.get(op.name) or _INTERNAL.get(op.name) or all_definitions()[op.name]


def has_trait(op: Op, trait: Trait) -> bool:
    return trait in definition_of(op).traits


def having(trait: Trait) -> set[OpDef]:
    """Among the families that have been imported, which always include the core primitives."""
    return {definition for definition in _DEFINITIONS.values() if trait in definition.traits}


@cache
def all_definitions() -> dict[str, OpDef]:
    """Every op. The rarer families are imported here, on first need, to keep start-up short."""
    package = importlib.import_module("asyncflow.ops")
    for module in pkgutil.walk_packages(package.__path__, "asyncflow.ops."):
        importlib.import_module(module.name)
    return _DEFINITIONS


def effects_of(op: Op) -> Effects:
    """What an op touches, itself or through the functions that it calls."""
    definition = definition_of(op)
    if definition.effects is not None:
        return definition.effects(**op.attributes)
    if definition.form is Form.KERNEL:
        return NO_EFFECTS
    return _merged([graph_effects(graph) for graph in op.graphs])


@once_per_graph
def graph_effects(graph: Graph) -> Effects:
    return _merged([effects_of(op) for op in graph.ops])


def _merged(parts: Sequence[Effects]) -> Effects:
    return Effects(
        tuple(dict.fromkeys(resource for part in parts for resource in part.reads)),
        tuple(dict.fromkeys(resource for part in parts for resource in part.writes)),
    )


def boxed(result: Any) -> Any:
    """A kernel's result with a scalar as a 0-d array. Chains and sequences pass through."""
    if isinstance(result, np.generic | bytes):
        return np.array(result, STRING if isinstance(result, bytes) else None)
    return result


def plain(operand: Any) -> Any:
    """An untraced operand as kernels take it. A tuple is a sequence, and None a chain."""
    if isinstance(operand, tuple):
        return tuple(map(plain, operand))
    return None if operand is None else as_array(operand)


def constant_value(operand: Any) -> Value:
    """What a type rule is told about an untraced operand."""
    if operand is None:
        return Value(CHAIN)
    if isinstance(operand, tuple):
        if not operand:
            raise TypeError("an empty sequence has no item type outside a traced function")
        item = constant_value(operand[0]).type
        unranked = TensorType(None, item.dtype) if isinstance(item, TensorType) else loosened(item)
        return Value(SequenceType(unranked))
    array = as_array(operand)
    return Value(TensorType(array.shape, array.dtype), array)
