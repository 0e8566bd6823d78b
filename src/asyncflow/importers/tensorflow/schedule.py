"""Which nodes a function needs, and in what order."""

from collections.abc import Iterable, Iterator, Mapping

from asyncflow.importers.common.limits import spend_steps
from asyncflow.importers.common.ordering import dependency_order
from asyncflow.importers.tensorflow.model import Edge, Function, Node

# An op of our own that hands on its inputs untouched. Rewritten nodes become this, and so keep their names.
FORWARD = "<forward>"
# Another, which stands for a whole lookup of sparse ids in an embedding.
BAGS = "<embedding bags>"
MAX_PASSING_DEPTH = 8


def sources(node: Node, fed: frozenset[Edge]) -> Iterator[str]:
    """The nodes that must run before `node`. A node that is fed counts as having run."""
    yield from (edge.node for edge in node.inputs if edge not in fed)
    yield from (name for name in node.after if Edge(name) not in fed)


def roots(function: Function) -> list[str]:
    fed = frozenset(function.parameters)
    return list(sources(Node("", "", function.results, after=function.effects), fed))


def needed(nodes: Mapping[str, Node], names: Iterable[str], fed: frozenset[Edge]) -> dict[str, Node]:
    """The named nodes and all that they depend on, in the order of `nodes`."""
    waiting, seen = list(names), set()
    while waiting:
        name = waiting.pop()
        if name not in seen:
            if name not in nodes:
                raise ValueError(f"the graph refers to a node '{name}' that it doesn't have")
            seen.add(name)
            waiting += sources(nodes[name], fed)
    return {name: node for name, node in nodes.items() if name in seen}


def in_order(nodes: Mapping[str, Node], fed: frozenset[Edge]) -> list[Node]:
    """Each node after its sources, and otherwise as early as in the file, which is the program's order."""
    listed = list(nodes.values())
    positions = {name: position for position, name in enumerate(nodes)}
    order = dependency_order([[positions[name] for name in sources(node, fed)] for node in listed])
    if len(order) < len(listed):
        stuck = listed[min(set(range(len(listed))).difference(order))]
        raise ValueError(f"the node '{stuck.name}' depends on a cycle that is not a loop")
    return [listed[position] for position in order]


def passed_parameter(function: Function, edge: Edge, depth: int = MAX_PASSING_DEPTH) -> int | None:
    """The position of the parameter that `edge` is, if it is one handed on unchanged."""
    for _ in range(len(function.nodes) + 1):
        spend_steps()
        if edge in function.parameters:
            return function.parameters.index(edge)
        node = function.nodes.get(edge.node)
        position = None if node is None else _passed_input(node, edge.position, depth)
        if node is None or position is None or position >= len(node.inputs):
            break
        edge = node.inputs[position]
    return None


def _passed_input(node: Node, position: int, depth: int) -> int | None:
    if node.op in ("Identity", "IdentityN", "NextIteration", FORWARD):
        return position
    if node.op in ("While", "StatelessWhile") and depth:
        body = node.attributes["body"]
        return position if passed_parameter(body, body.results[position], depth - 1) == position else None
    return None
