"""The proof that batches may be merged and split along their first axis without changing any row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from asyncflow.errors import Location
from asyncflow.ir import Dim, Graph, TensorType, Trace, Type, Value
from asyncflow.ir.graph import makers_of
from asyncflow.ir.program import count_leaves
from asyncflow.ir.types import map_dims
from asyncflow.passes.inline import inlined
from asyncflow.passes.rows.facts import BATCH, Fact, Kind, Role, Unproved
from asyncflow.passes.rows.walk import Walk
from asyncflow.passes.simplify import without_recoveries

__all__ = ["Obstacle", "RowProof", "optimistic_form", "prove_rows"]


@dataclass(frozen=True)
class Obstacle:
    """What stops the proof. `op` is None if the signature itself does."""

    reason: str
    op: str | None = None
    location: Location | None = None

    def __str__(self) -> str:
        place = f" at {self.location}" if self.location else ""
        return self.reason if self.op is None else f"{self.op}{place} {self.reason}"


@dataclass(frozen=True)
class RowProof:
    """`batched` tells, for each parameter of the graph, whether it has a row per example.

    If `independent`, then among calls in which the batched arguments all have the same number of rows, at
    least one, and which agree in their other sizes and their other arguments: each result has a row per
    example that depends on that example alone, a batch fails only if one of its rows would fail alone, and
    nothing is written.
    """

    batched: tuple[bool, ...]
    obstacle: Obstacle | None

    @property
    def independent(self) -> bool:
        return self.obstacle is None


def prove_rows(trace: Trace) -> RowProof:
    """The batched parameters are those whose first size varies, whatever it is called."""
    types = [value.type for value in trace.graph.parameters]
    batched = tuple(isinstance(_first_size(type), Dim) for type in types)
    names = [parameter.name for parameter in trace.parameters for _ in range(count_leaves(parameter.tree))]
    try:
        _prove(trace.graph, _parameter_facts(names, types, batched))
    except Unproved as failure:
        name, location = (failure.op.name, failure.op.location) if failure.op else (None, None)
        return RowProof(batched, Obstacle(failure.reason, name, location))
    return RowProof(batched, None)


def optimistic_form(trace: Trace) -> Trace | None:
    """The trace without its recoveries, if it has any and the rows are then independent.

    A recovery gives a whole batch the default for one bad row. This form fails instead, so requests may
    share a call of it, as long as each then runs alone through the trace itself.
    """
    optimistic = replace(trace, graph=without_recoveries(trace.graph))
    return optimistic if optimistic.graph is not trace.graph and prove_rows(optimistic).independent else None


def _first_size(type: Type) -> object:
    return type.shape[0] if isinstance(type, TensorType) and type.shape else None


def _parameter_facts(names: Sequence[str], types: Sequence[Type], batched: Sequence[bool]) -> list[Fact]:
    for name, type in zip(names, types, strict=True):
        if isinstance(type, TensorType) and type.shape is None:
            raise Unproved(f"the rank of argument '{name}' is unknown")
    counts = {size: BATCH for size in map(_first_size, types) if isinstance(size, Dim)}
    if not counts:
        raise Unproved("no argument has a first size that varies")
    facts = []
    for name, type, has_rows in zip(names, types, batched):
        if isinstance(type, TensorType) and not counts.keys().isdisjoint((type.shape or ())[has_rows:]):
            raise Unproved(f"argument '{name}' is {type}, which has the number of rows as another size")
        value = Value(map_dims(type, lambda size: counts.get(size, size)))
        facts.append(Fact(value, Kind.ROWS if has_rows else Kind.SHARED))
    return facts


def _prove(graph: Graph, parameters: list[Fact]) -> None:
    flat = inlined(graph, [fact.value.type for fact in parameters])
    makers = dict(makers_of(flat))
    # `after` only hands its operand on.
    for op in (op for op in flat.ops if op.name == "after" and op.operands[0] in makers):
        makers[op.result] = makers[op.operands[0]]
    for result, fact in zip(flat.results, Walk().graph(flat, parameters)):
        maker = makers.get(result)
        if fact.role is Role.GRID:
            raise Unproved("gives a result that is padded to the longest row in the batch", maker)
        if not (fact.kind is Kind.ROWS and fact.axis == 0 and _first_size(fact.value.type) == BATCH):
            subject = "gives a result that" if maker else "a result"
            raise Unproved(f"{subject} doesn't have one row for each row of the arguments", maker)
