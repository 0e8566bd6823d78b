"""Turns program order into data flow: one chain for each resource that something writes.

A read waits for the last write. A write waits for that write and for the reads since. Branches and
loops carry each chain as arguments and results, so different resources never wait for each other.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from asyncflow import ops
from asyncflow.ir import CHAIN, Graph, Op, Resource, Value
from asyncflow.ops.registry import CHECKS, Form, definition_of, effects_of, graph_effects
from asyncflow.passes.simplify import without_dead_code

Key = Resource | str


def with_chains(graph: Graph) -> Graph:
    """An inlined graph with its effects ordered. Each chain that can fail the call is one more result."""
    reads, writes = graph_effects(graph)
    ordered = (*writes, *([CHECKS] if CHECKS in reads else []))
    chains = _Chains(ordered)
    chains.thread(graph.ops)
    ends = [chains.last_access(key) if key == CHECKS else chains.last_write(key) for key in ordered]
    return chains.finish(graph.name, graph.parameters, (*graph.results, *ends))


class _Chains:
    def __init__(self, ordered: Iterable[Key]) -> None:
        self.ops: list[Op] = []
        self.written: dict[Key, list[Value]] = {key: [] for key in ordered}
        # The last write, then the reads since.
        self.accessed: dict[Key, list[Value]] = {key: [] for key in self.written}

    def last_write(self, key: Key) -> Value:
        return self._joined(self.written[key])

    def last_access(self, key: Key) -> Value:
        return self._joined(self.accessed[key])

    def finish(self, name: str, parameters: Iterable[Value], results: Iterable[Value]) -> Graph:
        graph = Graph(name, tuple(parameters), tuple(self.ops), tuple(results))
        return without_dead_code(graph, keep_effects=False)

    def thread(self, body: Iterable[Op]) -> None:
        for op in body:
            effects = effects_of(op)
            reads = [key for key in effects.reads if key in self.written and key not in effects.writes]
            if not reads and not effects.writes:
                self.ops.append(op)
            elif definition_of(op).form in (Form.SWITCH, Form.LOOP):
                self._thread_control(op, reads, effects.writes)
            else:
                self._thread_kernel(op, reads, effects.writes)

    def _thread_kernel(self, op: Op, reads: Sequence[Key], writes: Sequence[Key]) -> None:
        waits = [chain for key in reads for chain in self.written[key]]
        waits += [chain for key in writes for chain in self.accessed[key]]
        self.ops.append(replace(op, waits=tuple(waits)))
        # Later effects wait on a chain, not on the result, which may then be released.
        done = self._joined(op.results[:1])
        for key in reads:
            self.accessed[key].append(done)
        for key in writes:
            self.written[key], self.accessed[key] = [done], [done]

    def _thread_control(self, op: Op, reads: Sequence[Key], writes: Sequence[Key]) -> None:
        keys = (*writes, *reads)
        entering = self.ends(keys)
        leaving = [Value(CHAIN) for _ in entering]
        # The chains go first among a switch's arguments, and first in a loop's state.
        is_loop = definition_of(op).form is Form.LOOP
        bodies = (_carrying(body, keys, int(is_loop)) for body in op.graphs)
        operands = (op.operands[0], *entering, *op.operands[1:])
        self.ops.append(op := op.with_graphs(bodies, operands=operands, results=(*leaving, *op.results)))
        if is_loop:
            op.attributes = {**op.attributes, "carried": op.attributes["carried"] + len(entering)}
        for key, write, access in zip(keys, leaving[::2], leaving[1::2]):
            # If the op's own selector fails, so do all its results. An earlier check's failure comes first.
            self.accessed[key] = [*self.accessed[key], access] if key == CHECKS else [access]
            if key in writes:
                self.written[key] = [write]

    def ends(self, keys: Iterable[Key]) -> list[Value]:
        return [chain for key in keys for chain in (self.last_write(key), self.last_access(key))]

    def _joined(self, values: Sequence[Value]) -> Value:
        if len(values) == 1 and values[0].type == CHAIN:
            return values[0]
        self.ops.append(Op(ops.join.name, tuple(values), {}, (Value(CHAIN),)))
        return self.ops[-1].result


def _carrying(graph: Graph, keys: Sequence[Key], position: int) -> Graph:
    """`graph` taking two chains for each resource first, and returning them at `position`."""
    chains, parameters = _Chains(keys), []
    for key in keys:
        chains.written[key], chains.accessed[key] = [Value(CHAIN)], [Value(CHAIN)]
        parameters += chains.written[key] + chains.accessed[key]
    chains.thread(graph.ops)
    results = (*graph.results[:position], *chains.ends(keys), *graph.results[position:])
    return chains.finish(graph.name, (*parameters, *graph.parameters), results)
