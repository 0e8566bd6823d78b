"""TensorFlow graphs as the converters see them, whichever format they were read from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from asyncflow.ir import Array, Attributes, Location, TensorType

# What flows along an edge: an array, a tracer, a resource's handle or a tensor list.
Tensor: TypeAlias = Any
# A shape attribute. None stands for an unknown size, or rank.
StaticShape: TypeAlias = tuple[int | None, ...] | None

# The attribute, of a function or an IdentityN node, that holds the `Function` which gives its gradient.
GRADIENT = "<gradient>"
# How many of the last inputs of such a node are there only for its gradient function to use.
CAPTURES = "<captures>"
# For each of its other inputs, whether that function returns a gradient. By default, it returns them all.
HAS_GRADIENT = "<has gradient>"


class Edge(NamedTuple):
    """An output of a node. `position` counts within the output called `group`, or else across them all."""

    node: str
    position: int = 0
    group: str = ""


@dataclass(frozen=True, eq=False)
class Node:
    """One use of an op. Attributes that have their default values may be missing.

    An attribute is a bool, int or float, a `str` (bytes are decoded with "surrogateescape"), a dtype (or the
    name of a type that has none: "resource", "variant"), a `StaticShape`, an array, a `Function`, or a
    tuple of these.
    """

    name: str
    op: str
    inputs: tuple[Edge, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    # Control edges: the nodes that must have run first.
    after: tuple[str, ...] = ()
    # By default, the model's file and the node's name.
    location: Location | None = None


@dataclass(frozen=True, eq=False)
class Function:
    """The part of a graph between some feeds and some fetches. Nodes that nothing needs are ignored."""

    name: str
    nodes: Mapping[str, Node]
    # The edges that the arguments feed. Their nodes need not exist.
    parameters: tuple[Edge, ...]
    results: tuple[Edge, ...]
    # Nodes that run although no result needs them.
    effects: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Entry:
    """A function that users call: the names and types of its parameters, and the names of its results."""

    function: Function
    inputs: Mapping[str, TensorType]
    outputs: tuple[str, ...]
    defaults: Mapping[str, Array] = field(default_factory=dict)
    # These become the signature's.
    attributes: Attributes = field(default_factory=dict)
    # Whether the format, or the user, put the inputs in this order.
    is_ordered: bool = True
