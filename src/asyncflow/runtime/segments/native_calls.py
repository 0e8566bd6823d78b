"""The short way through a segment whose work is one cluster, with at most variables read and set around it.

Streaming models are called for every few milliseconds of sound, and a register loop would take ten times as
long as their arithmetic. Nothing is set until the cluster has succeeded, so a call that gives up has changed
nothing, and can be made again the long way.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from asyncflow import ops
from asyncflow.backends.cpu.clusters import Cluster
from asyncflow.ir import Op, Resource, Value
from asyncflow.ir.types import fixed_shape
from asyncflow.loops.lowering import arrays
from asyncflow.runtime.segments.instructions import Instruction, Native, NumpyKernel

Fetch = Callable[[Sequence[Any]], Sequence[Any]]
# Gives new arrays, or None if anything is amiss.
NativeCall = Callable[[Sequence[Any]], Sequence[Any] | None]


def fetcher(places: Sequence[int]) -> Fetch:
    if len(places) > 1:
        return itemgetter(*places)
    # With a single index, `itemgetter` would return the item bare.
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _only(instructions: Sequence[Instruction], name: str) -> list[Op] | None:
    """Their ops, but for joins, if all have that name."""
    found = [each.ops[0] for each in instructions if each.ops[0].name != ops.join.name]
    are_plain = all(type(each) is NumpyKernel for each in instructions)
    return found if are_plain and all(op.name == name for op in found) else None


def _is_sure_to_fit(assignment: Op) -> bool:
    (value,), (type,) = assignment.operands, assignment.attributes["resource"].types
    return assignment.attributes["combine"] == "set" and fixed_shape(type) is not None and value.type == type


def native_call(
    instructions: Sequence[Instruction], inputs: Sequence[Value], wanted: Sequence[Value]
) -> NativeCall | None:
    """What gives `wanted`, if one cluster makes each of them, and each array that a variable is set to."""
    natives = [(at, each.cluster) for at, each in enumerate(instructions) if isinstance(each, Native)]
    if len(natives) != 1 or type(natives[0][1]) is not Cluster:
        return None
    ((at, cluster),) = natives
    reads = _only(instructions[:at], ops.variable_read.name)
    writes = _only(instructions[at + 1 :], ops.variable_assign.name)
    if reads is None or writes is None or not all(map(_is_sure_to_fit, writes)):
        return None
    kept = [op.operands[0] for op in writes]
    if len({*wanted, *kept} & set(cluster.outputs)) < len(wanted) + len(kept):
        return None

    run, given = cluster.run_arrays, [*inputs, *(op.result for op in reads)]
    if not reads and not writes and cluster.inputs == tuple(inputs) and cluster.outputs == tuple(wanted):
        return run
    fetch = fetcher([*map(given.index, arrays(cluster.inputs))])
    arrange = fetcher([*map(cluster.outputs.index, wanted)])
    sources: list[Resource] = [op.attributes["resource"] for op in reads]
    targets = [(op.attributes["resource"], cluster.outputs.index(x)) for op, x in zip(writes, kept)]

    def call(arguments: Sequence[Any]) -> Sequence[Any] | None:
        results = run(fetch([*arguments, *[each.state[0] for each in sources]] if sources else arguments))
        if results is None:
            return None
        for variable, place in targets:
            array = results[place]
            array.setflags(write=False)
            with variable.lock:
                variable.state = (array,)
        return arrange(results)

    return call
