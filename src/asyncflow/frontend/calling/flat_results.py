"""Results for callers that need each leaf on its own: a server, a batch job, and `.start()`."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any

from asyncflow.errors import SignatureError
from asyncflow.frontend import nests
from asyncflow.frontend.calling.writes import own_results
from asyncflow.ir import Container, Graph, Signature, Trace, Tree
from asyncflow.ir.program import count_leaves
from asyncflow.passes.simplify import without_dead_code


def with_flat_results(signature: Signature) -> Signature:
    """A list whose length is traced becomes its columns. Writes go: nobody sees the arguments again."""
    traces = tuple(map(_flat, signature.traces))
    return signature if traces == signature.traces else Signature(traces, signature.attributes)


def _flat(trace: Trace) -> Trace:
    graph, results = trace.graph, nests.as_columns(own_results(trace.results))
    if any(each.kind == "choice" for each in nests.containers_in(results)):
        raise SignatureError(
            f"the form or dtype of what '{graph.name}' returns depends on its inputs' values, so it has no "
            "fixed outputs. Return the same arrays, in the same dtypes, on every path, and never None instead"
        )
    if results == trace.results:
        return trace
    own = Graph(
        graph.name, graph.parameters, graph.ops, graph.results[: count_leaves(results)], graph.attributes
    )
    return Trace(without_dead_code(own), trace.parameters, results)


class _Gathered:
    """A result whose form is known only once all its parts are."""

    def __init__(self, tree: Tree, parts: Sequence[Any]) -> None:
        self._tree, self._parts = tree, parts

    def __await__(self) -> Generator[Any, None, Any]:
        return self._get().__await__()

    async def _get(self) -> Any:
        return nests.unflatten(self._tree, iter([await part for part in self._parts]))


def awaitables(tree: Tree, values: Iterator[Any]) -> Any:
    """The results' structure, with something to await at each leaf."""
    if not isinstance(tree, Container):
        return nests.unflatten(tree, values)
    if tree.kind in ("rows", "choice"):
        return _Gathered(tree, [next(values) for _ in range(count_leaves(tree))])
    return nests.assembled(tree, [awaitables(child, values) for child in tree.children])
