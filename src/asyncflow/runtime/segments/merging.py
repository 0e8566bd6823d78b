"""Merges the tiny segments on each side of a fan-out, since scheduling one costs more than its ops do.

Before a fan-out, those that wait for the very same things become one. After it, one whose results go to a
single other segment joins that, which would have waited for it anyway. Neither can make a cycle, and nothing
is delayed by more than a little arithmetic.
"""

from collections.abc import Set

from asyncflow.ir import Graph, Op, Value
from asyncflow.runtime.segments.costs import THREAD_THRESHOLD, typical_steps

# A merged segment should still be cheap enough for the event loop.
MAX_MERGED_STEPS = THREAD_THRESHOLD // 2
MAX_TINY_STEPS = THREAD_THRESHOLD // 16

Part = Op | list[Op]


def merged(parts: list[Part], graph: Graph, pending: Set[int]) -> list[Part]:
    if len(parts) < 3:
        return parts
    late = {graph.parameters[at] for at in pending}
    order = {op: at for at, op in enumerate(graph.ops)}
    parts = _into_their_users(_with_their_siblings(parts, late), graph, order)
    return [part if isinstance(part, Op) else sorted(part, key=order.__getitem__) for part in parts]


def _with_their_siblings(parts: list[Part], late: Set[Value]) -> list[Part]:
    makers = _makers(parts)
    kept: list[Part] = []
    eldest: dict[frozenset[object], tuple[list[Op], float]] = {}
    for at, part in enumerate(parts):
        if isinstance(part, Op) or (steps := typical_steps(part, MAX_TINY_STEPS)) > MAX_TINY_STEPS:
            kept.append(part)
            continue
        inputs = [value for op in part for value in op.inputs if value in makers or value in late]
        # A control op's results arrive one by one, so it is the value that is waited for.
        key = frozenset(
            makers[x] if x in makers and isinstance(parts[makers[x]], list) else x for x in inputs
        )
        ops, total = eldest.get(key - {at}, ([], MAX_MERGED_STEPS))
        if total + steps > MAX_MERGED_STEPS:
            ops, total = [], 0
            kept.append(ops)
        ops += part
        eldest[key - {at}] = ops, total + steps
    return kept


def _into_their_users(parts: list[Part], graph: Graph, order: dict[Op, int]) -> list[Part]:
    makers = _makers(parts)
    users: list[set[int | None]] = [set() for _ in parts]
    uses = [(at, value) for at, part in enumerate(parts) for op in _ops(part) for value in op.inputs]
    for at, value in (*uses, *((None, result) for result in graph.results)):
        if value in makers and makers[value] != at:
            users[makers[value]].add(at)
    kept = dict(enumerate(parts))
    steps = {at: typical_steps(part, MAX_TINY_STEPS) for at, part in kept.items() if isinstance(part, list)}
    movable = {at for at in steps if steps[at] <= MAX_TINY_STEPS}
    for at in sorted(movable, key=lambda at: max(map(order.__getitem__, _ops(parts[at])))):
        user = next(iter(users[at])) if len(users[at]) == 1 else None
        if user in steps and user in kept and steps[at] <= MAX_MERGED_STEPS:
            kept[user] = _ops(kept.pop(at)) + _ops(kept[user])
            steps[user] += steps[at]
    return list(kept.values())


def _makers(parts: list[Part]) -> dict[Value, int]:
    return {value: at for at, part in enumerate(parts) for op in _ops(part) for value in op.results}


def _ops(part: Part) -> list[Op]:
    return [part] if isinstance(part, Op) else part
