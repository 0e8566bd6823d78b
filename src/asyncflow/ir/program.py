"""A whole program: named signatures, and how Python arguments map onto their graphs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from asyncflow.ir.dtypes import Array
from asyncflow.ir.graph import Attributes, Graph, reachable


@dataclass(frozen=True, slots=True)
class Leaf:
    """The next parameter or result of the graph. A weak one is a Python number."""

    weak: bool = False


@dataclass(frozen=True, slots=True)
class Fixed:
    """A compile-time constant: None, a static argument, or text among the results."""

    value: Any
    # Tells 1 from 1.0 and True, and 0.0 from -0.0, which trace differently.
    spelling: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "spelling", repr(self.value))


@dataclass(frozen=True, slots=True)
class Container:
    """`keys` are a dict's keys (strings or ints), or a named tuple's fields.

    The kinds in `RESULT_KINDS` occur only among results; `bytecode/README.md` says what each holds.
    """

    kind: Literal[
        "tuple", "list", "dict", "namedtuple", "rows", "choice", "writes", "argument", "scalar", "text"
    ]
    children: tuple[Tree, ...]
    keys: tuple[str | int, ...] = ()
    # The user's named tuple class. A file keeps only the fields.
    factory: Any = field(default=None, compare=False, repr=False)

    def __eq__(self, other: object) -> bool:
        # Hashes first, as NumPy would compare a key such as `np.int8(1)` with each item of a tuple.
        if type(other) is not Container or hash(self.keys) != hash(other.keys):
            return False
        return (self.kind, self.keys, self.children) == (other.kind, other.keys, other.children)


Tree: TypeAlias = Leaf | Fixed | Container
RESULT_KINDS = ("rows", "choice", "writes", "argument", "scalar", "text")


@dataclass(frozen=True, slots=True, eq=False)
class Parameter:
    name: str
    tree: Tree = Leaf()
    kind: Literal["positional", "keyword", "*args", "**kwargs"] = "positional"
    # One array per leaf, or None if the argument is required.
    default: tuple[Array, ...] | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Trace:
    """One compiled form of a function. Leaves take the graph's parameters and results in order."""

    graph: Graph
    parameters: tuple[Parameter, ...]
    results: Tree


@dataclass(frozen=True, slots=True, eq=False)
class Signature:
    traces: tuple[Trace, ...]
    attributes: Attributes = field(default_factory=dict)


@dataclass(frozen=True, slots=True, eq=False)
class Program:
    signatures: Mapping[str, Signature]
    # Functions without parameters, run once and in order when the program is loaded.
    initialisers: tuple[Graph, ...] = ()

    def graphs(self) -> list[Graph]:
        """The function library, callees first."""
        entries = [trace.graph for signature in self.signatures.values() for trace in signature.traces]
        return reachable([*self.initialisers, *entries])


def count_leaves(tree: Tree) -> int:
    if isinstance(tree, Container):
        return sum(map(count_leaves, tree.children))
    return int(isinstance(tree, Leaf))
