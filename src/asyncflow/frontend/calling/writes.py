"""A function's changes to the lists and dicts among its arguments.

They reach the caller when a call succeeds. The new items that are traced are further results of the graph.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.trace.tracer import Tracer, python_class
from asyncflow.ir import Container, Tree

# (the nodes of a call's arguments, the further results) -> an item.
_Maker = Callable[[Sequence[Any], Sequence[Any]], Any]


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


class Writes:
    def __init__(self, nodes: Iterable[tuple[str, Tree, Any]]) -> None:
        """`nodes` are those of the arguments that the function is about to get."""
        self._nodes = list(nodes)
        self._before = {
            at: _items(value)
            for at, (_, tree, value) in enumerate(self._nodes)
            if isinstance(tree, Container) and isinstance(value, list | dict)
        }
        self._makers: dict[int, _Maker] = {}
        self.paths: list[str] = []
        self.count = 0

    def finish(self) -> list[Any]:
        """Once the function has returned: the values that the graph must give too."""
        positions = {id(value): at for at, (_, _, value) in enumerate(self._nodes) if value is not None}
        leaves: list[Any] = []
        for at, before in self._before.items():
            path, _, container = self._nodes[at]
            now = _items(container)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                self._makers[at] = _contents_maker(container, positions, leaves)
                self.paths.append(path)
        self._nodes, self._before, self.count = [], {}, len(leaves)
        return leaves

    def apply(self, nodes: Sequence[Any], results: Sequence[Any]) -> None:
        for at, contents in [(at, make(nodes, results)) for at, make in self._makers.items()]:
            nodes[at].clear()
            if isinstance(contents, dict):
                for key, value in contents.items():
                    nodes[at][key] = value
            else:
                nodes[at].extend(contents)

    def is_safe_for(self, nodes: Sequence[Any]) -> bool:
        """The function saw each list and dict once, and so must this call's; and no tuple can be written."""
        identities = [id(node) for node in nodes]
        return all(
            isinstance(nodes[at], list | dict) and identities.count(identities[at]) == 1
            for at in self._makers
        )


def _contents_maker(container: Any, positions: dict[int, int], leaves: list[Any]) -> _Maker:
    keys = list(container) if isinstance(container, dict) else None
    makers = [_maker(item, positions, leaves) for item in (container if keys is None else container.values())]
    kind = tuple if isinstance(container, tuple) else list

    def make(nodes: Sequence[Any], results: Sequence[Any]) -> Any:
        items = [each(nodes, results) for each in makers]
        return kind(items) if keys is None else dict(zip(keys, items))

    return make


def _maker(item: Any, positions: dict[int, int], leaves: list[Any]) -> _Maker:
    if item is None or type(item) in (bool, int, float, complex, str, bytes):
        return lambda nodes, results: item
    if (node := positions.get(id(item))) is not None:
        return lambda nodes, results: nodes[node]
    if type(item) in (list, tuple, dict):
        return _contents_maker(item, positions, leaves)
    if type(item) is not Tracer and not (isinstance(item, np.generic) or type(item) is np.ndarray):
        raise trace_error(
            f"this puts a {type(item).__name__} in an argument; only arrays and numbers can go there"
        )
    at = len(leaves)
    kind: Any = python_class(item) if isinstance(item, Tracer) else type(item)
    leaves.append(item)
    if kind is np.ndarray:
        return lambda nodes, results: results[at]
    if issubclass(kind, str):
        return lambda nodes, results: results[at].item().decode()
    return lambda nodes, results: kind(results[at][()])
