"""The op that sends values to the caller while the call goes on."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Literal

from asyncflow.ir import CHAIN, Array, ChainType, Container, Fixed, Graph, Leaf, Op, TensorType, Tree, Value
from asyncflow.ir.program import count_leaves
from asyncflow.ops.registry import Effects, Trait, define, effects_of, graph_effects
from asyncflow.ops.rules import require

# The resource whose chain keeps emitted values in program order.
EMITTED = "<emitted>"
# Takes what the running call emits, and returns once the call may go on. Without one, values are dropped.
LISTENER: ContextVar[Callable[[Tree, Sequence[Array]], None] | None] = ContextVar("listener", default=None)

# A nest as an attribute. A container is its kind, its keys and its children.
Nest = Literal["array"] | None | tuple[str, tuple[str | int, ...], tuple[Any, ...]]


def form_of(tree: Tree) -> Nest:
    if isinstance(tree, Container):
        return tree.kind, tree.keys, tuple(map(form_of, tree.children))
    return "array" if isinstance(tree, Leaf) else None


def tree_of(form: Any) -> Tree:
    if form is None or (type(form) is str and form == "array"):
        return Fixed(None) if form is None else Leaf()
    require(type(form) is tuple and list(map(type, form)) == [str, tuple, tuple], "the form is not a nest")
    kind, keys, children = form
    allowed = {"tuple": (), "list": (), "dict": (str, int), "namedtuple": (str,)}.get(kind)
    require(allowed is not None, f"there is no nest of the kind {kind!r:.40}")
    require(all(type(key) in (allowed or ()) for key in keys), "a nest's keys must be strings or integers")
    require(not allowed or len(set(keys)) == len(keys) == len(children), "each item needs a key of its own")
    return Container(kind, tuple(map(tree_of, children)), keys)


def _emit_type(*values: Value, form: Nest) -> ChainType:
    require(count_leaves(tree_of(form)) == len(values), "the form doesn't fit the operands")
    require(all(isinstance(value.type, TensorType) for value in values), "only arrays can be emitted")
    return CHAIN


def _emit(*values: Array, form: Nest) -> None:
    if (listener := LISTENER.get()) is not None:
        listener(tree_of(form), values)


emit = define(
    "emit", _emit_type, _emit, effects=lambda *, form: Effects(writes=(EMITTED,)), traits=Trait.INFALLIBLE
)


def emits(part: Op | Graph) -> bool:
    """Whether it emits, itself or through the functions that it calls."""
    return EMITTED in (effects_of(part) if isinstance(part, Op) else graph_effects(part)).writes
