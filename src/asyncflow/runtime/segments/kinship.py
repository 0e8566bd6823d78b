"""Which pieces of a loop's state are scheduled as one, when the loop waits for kernels.

Each piece usually goes its own way, so that a counter can run ahead of the lookups. But a decoder's caches
and its token all need one another, by arithmetic alone, so none can get ahead. Telling them apart would cut
each layer into many segments, and copy the caches that pass between those.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_

from asyncflow.ir import Graph, Value
from asyncflow.ops.registry import Form, definition_of


def kin_of(body: Graph, carried: int) -> dict[Value, int]:
    """For each parameter and result that is in a cycle with growing state, the number of that cycle."""
    state = body.parameters[:carried]
    if all(value.grows is None for value in state):
        return {}
    # For each piece, as bits: the pieces that it needs, however many iterations back.
    needs = _needs(body, [1 << at for at in range(len(body.parameters))])[1 : 1 + carried]
    for between in range(carried):
        needs = [own | needs[between] if own >> between & 1 else own for own in needs]
    kin: dict[Value, int] = {}
    for at in (at for at, value in enumerate(state) if value.grows is not None and value not in kin):
        for other in range(carried):
            if needs[at] >> other & needs[other] >> at & 1:
                kin[state[other]] = kin[body.results[1 + other]] = at
    return kin


def _needs(graph: Graph, given: Sequence[int]) -> list[int]:
    """What each result needs, but for what it gets through a Python kernel."""
    needs = dict(zip(graph.parameters, given))
    for op in graph.ops:
        form, inputs = definition_of(op).form, [needs[value] for value in op.inputs]
        if form is Form.SWITCH:
            branches = (_needs(branch, inputs[1:]) for branch in op.graphs)
            needs.update(zip(op.results, (reduce(or_, each, inputs[0]) for each in zip(*branches))))
        else:
            needs.update(dict.fromkeys(op.results, reduce(or_, inputs, 0) if form is Form.KERNEL else 0))
    return [needs[value] for value in graph.results]
