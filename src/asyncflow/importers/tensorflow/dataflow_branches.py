"""Rewrites TensorFlow 1's Switch and Merge as If nodes.

A Switch gives a live value on one side only, a node with a dead input is dead, and a Merge hands on its live
input. So each node runs under a set of conditions, and a Merge that drops its last one ends a conditional.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.dataflow_loops import MERGES, SWITCHES
from asyncflow.importers.tensorflow.model import Edge, Function, Node
from asyncflow.importers.tensorflow.registry import all_converters
from asyncflow.importers.tensorflow.schedule import FORWARD, in_order, needed, roots, sources

# Predicates, each with the side of its Switch: 0 for false and 1 for true.
Conditions: TypeAlias = frozenset[tuple[Edge, int]]


@dataclass
class Conditional:
    predicate: Edge
    # The nodes of both branches, with the Switches that lead into them.
    region: set[str]
    # Each Merge, with the position of its false input and of its true one.
    merges: list[tuple[Node, tuple[int, int]]]


class Liveness:
    """The conditions under which each node runs."""

    def __init__(self, nodes: Mapping[str, Node], fed: frozenset[Edge]) -> None:
        self.nodes, self.fed = nodes, fed
        self.of_node: dict[str, Conditions] = {}
        for node in in_order(nodes, fed):
            inputs = [self.of_edge(edge) for edge in node.inputs]
            if node.op in MERGES:
                self.of_node[node.name] = frozenset.intersection(*inputs)
            else:
                controls = (self.of_node.get(name, frozenset()) for name in node.after)
                self.of_node[node.name] = frozenset().union(*inputs, *controls)

    def of_edge(self, edge: Edge) -> Conditions:
        if edge in self.fed:
            return frozenset()
        node = self.nodes[edge.node]
        own = [(self.predicate(node), edge.position)] if node.op in SWITCHES else []
        return self.of_node[edge.node].union(own)

    def predicate(self, switch: Node) -> Edge:
        """Some of a conditional's Switches take its predicate through an Identity."""
        edge = switch.inputs[1]
        while edge not in self.fed and self.nodes[edge.node].op == "Identity":
            edge = self.nodes[edge.node].inputs[0]
        return edge

    def is_inside(self, name: str) -> bool:
        return name in self.nodes and (bool(self.of_node[name]) or self.nodes[name].op in SWITCHES)


def with_if_nodes(function: Function, nodes: Mapping[str, Node]) -> dict[str, Node]:
    """`nodes`, which hold no loop, with the outermost conditionals rewritten."""
    fed = frozenset(function.parameters)
    liveness = Liveness(nodes, fed)
    used = {*function.results, *(edge for node in nodes.values() for edge in node.inputs)}

    def rewritten(conditionals: list[Conditional]) -> dict[str, Node]:
        changed = dict(nodes)
        for conditional in conditionals:
            changed.update(_rewritten(conditional, liveness, used))
        return needed(changed, roots(function), fed)

    whole = rewritten(_conditionals(liveness, dict.fromkeys(nodes, 0)))
    try:
        in_order(whole, fed)
    except ValueError:
        # A branch uses both the inside and the result of an earlier one, as a gradient does.
        return rewritten(_conditionals(liveness, _stages(liveness)))
    return whole


def _stages(liveness: Liveness) -> dict[str, int]:
    """For each node, the most outermost Merges on any path to it."""
    stages: dict[str, int] = {}
    for name, conditions in liveness.of_node.items():
        node = liveness.nodes[name]
        before = max((stages[source] for source in sources(node, liveness.fed)), default=0)
        stages[name] = before + (node.op in MERGES and not conditions)
    return stages


def _conditionals(liveness: Liveness, stages: Mapping[str, int]) -> list[Conditional]:
    """The outermost conditionals. Merges at one stage that share a node belong to the same one."""
    found: list[Conditional] = []
    for merge in liveness.nodes.values():
        if merge.op not in MERGES or liveness.of_node[merge.name]:
            continue
        sides = [liveness.of_edge(edge) for edge in merge.inputs]
        if not all(sides):
            continue  # An input is always live, and the converter takes it.
        cases = [case for side in sides for case in side]
        if len(cases) != 2 or cases[0][0] != cases[1][0]:
            raise Unsupported(f"the Merge '{merge.name}' doesn't join the two sides of one predicate")
        order = (0, 1) if cases[0][1] == 0 else (1, 0)
        conditional = Conditional(cases[0][0], _region(merge, liveness), [(merge, order)])
        for other in [c for c in found if not c.region.isdisjoint(conditional.region)]:
            if stages[other.merges[0][0].name] != stages[merge.name]:
                _require_repeatable(liveness.nodes[name] for name in other.region & conditional.region)
                continue
            found.remove(other)
            conditional.region |= other.region
            conditional.merges[:0] = other.merges
        found.append(conditional)
    return found


def _require_repeatable(shared: Iterable[Node]) -> None:
    """Each of two conditionals computes the nodes that they share."""
    for node in shared:
        converter = all_converters().get(node.op)
        if converter and (converter.access in ("read", "write") or "conversion" in converter.keywords):
            raise Unsupported(f"two conditionals, one after the other, share the stateful node '{node.name}'")


def _region(merge: Node, liveness: Liveness) -> set[str]:
    region: set[str] = set()
    waiting = [edge.node for edge in merge.inputs]
    while waiting:
        name = waiting.pop()
        if name not in region and liveness.is_inside(name):
            region.add(name)
            waiting += sources(liveness.nodes[name], liveness.fed)
    return region


def _rewritten(conditional: Conditional, liveness: Liveness, used: set[Edge]) -> dict[str, Node]:
    inside: dict[str, Node] = {}
    after: list[str] = []
    for name, node in liveness.nodes.items():
        if name in conditional.region:
            after += (source for source in node.after if source not in conditional.region)
            node = replace(node, after=tuple(source for source in node.after if source in conditional.region))
            if node.op in SWITCHES and liveness.predicate(node) == conditional.predicate:
                after += [node.inputs[1].node] * (node.inputs[1] != conditional.predicate)
                op = "IdentityN" if node.op == "Switch" else FORWARD
                node = replace(node, op=op, inputs=(node.inputs[0],) * 2)
            inside[name] = node
    edges = (edge for node in inside.values() for edge in node.inputs)
    arguments = tuple(dict.fromkeys(e for e in edges if e in liveness.fed or e.node not in inside))

    name = f"{conditional.merges[0][0].name}/<if>"
    rewritten = {}
    results: list[Sequence[Edge]] = []
    for merge, order in conditional.merges:
        outputs = [[merge.inputs[position] for position in order]]
        if Edge(merge.name, 1) in used:
            outputs.append([Edge(f"<input {position}>") for position in order])
        taken = tuple(Edge(name, len(results) + at) for at in range(len(outputs)))
        rewritten[merge.name] = Node(merge.name, FORWARD, taken, location=merge.location)
        results += outputs
    for position in (0, 1):
        number = Node(f"<input {position}>", "Const", attributes={"value": np.array(position, np.int32)})
        inside[number.name] = number

    branches = {
        key: Function(f"{name}/{key}", inside, arguments, tuple(pair[side] for pair in results))
        for side, key in enumerate(["else_branch", "then_branch"])
    }
    rewritten[name] = Node(
        name, "If", (conditional.predicate, *arguments), branches, tuple(dict.fromkeys(after))
    )
    return rewritten
