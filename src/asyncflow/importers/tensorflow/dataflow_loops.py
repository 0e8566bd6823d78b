"""Rewrites TensorFlow 1's Enter, Merge, Switch, NextIteration and Exit as While nodes."""

from collections.abc import Mapping
from dataclasses import replace

from asyncflow.importers.tensorflow.model import Edge, Function, Node
from asyncflow.importers.tensorflow.schedule import FORWARD, needed, roots, sources

ENTERS, EXITS = ("Enter", "RefEnter"), ("Exit", "RefExit")
MERGES, SWITCHES = ("Merge", "RefMerge"), ("Switch", "RefSwitch")


def with_while_nodes(function: Function, nodes: Mapping[str, Node]) -> dict[str, Node]:
    """`nodes`, with the outermost loops rewritten. Inner ones are rewritten when their bodies are needed."""
    fed = frozenset(function.parameters)
    rewritten = dict(nodes)
    waiting, seen = roots(function), set()
    while waiting:
        name = waiting.pop()
        if name not in seen:
            seen.add(name)
            if rewritten[name].op in EXITS:
                rewritten.update(_rewritten_loop(nodes, _frame(nodes, _merge_before(nodes, name))))
            waiting += sources(rewritten[name], fed)
    return needed(rewritten, roots(function), fed)


def _merge_before(nodes: Mapping[str, Node], name: str) -> Node:
    """The Merge of the loop variable that reaches an Exit or a Switch."""
    node = nodes[name]
    for _ in nodes:
        if node.op in MERGES:
            return node
        if not node.inputs or node.inputs[0].node not in nodes:
            break
        node = nodes[node.inputs[0].node]
    raise ValueError(f"the node '{name}' belongs to no loop")


def _frame(nodes: Mapping[str, Node], merge: Node) -> str | None:
    """The name of the loop that a Merge heads, if it heads one."""
    enters = (nodes[edge.node] for edge in merge.inputs if edge.node in nodes)
    return next(
        (enter.attributes["frame_name"] for enter in enters if enter.op in ENTERS and _varies(enter)), None
    )


def _varies(enter: Node) -> bool:
    return not enter.attributes.get("is_constant", False)


def _rewritten_loop(nodes: Mapping[str, Node], frame: str | None) -> dict[str, Node]:
    enters = {n.name: n for n in nodes.values() if n.op in ENTERS and n.attributes["frame_name"] == frame}
    constants = [Edge(name) for name, enter in enters.items() if not _varies(enter)]
    merges = {n.name: n for n in nodes.values() if n.op in MERGES and frame and _frame(nodes, n) == frame}
    switches = [
        node
        for node in nodes.values()
        if node.op in SWITCHES
        and node.inputs[0].node in merges
        and node.inputs[1].node in nodes
        and nodes[node.inputs[1].node].op == "LoopCond"
    ]
    if not switches or any(len(merge.inputs) != 2 for merge in merges.values()):
        raise ValueError(f"the loop '{frame}' lacks a condition, or a next value for one of its variables")
    ends = [sorted(merge.inputs, key=lambda edge: edge.node not in enters) for merge in merges.values()]
    first, following = zip(*ends)

    inside = {**nodes, **{n.name: Node(n.name, FORWARD, (n.inputs[0],) * 2) for n in switches}}
    parameters = (*map(Edge, merges), *constants)
    attributes = {
        "cond": Function(f"{frame}/cond", inside, parameters, (switches[0].inputs[1],)),
        "body": Function(f"{frame}/body", inside, parameters, (*following, *constants)),
        "parallel_iterations": enters[first[0].node].attributes.get("parallel_iterations", 10),
    }
    loop = Node(f"{frame}/<while>", "While", (*first, *constants), attributes)

    rewritten = {loop.name: loop}
    positions = {name: position for position, name in enumerate(merges)}
    for node in nodes.values():
        if node.op in EXITS and (merge := _merge_before(nodes, node.name).name) in positions:
            rewritten[node.name] = replace(
                node, op=FORWARD, inputs=(Edge(loop.name, positions[merge]),), after=()
            )
    return rewritten
