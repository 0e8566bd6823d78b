"""From a function as it was traced or stored, to the flat form that is planned and run."""

from collections.abc import Sequence

from asyncflow.ir import Graph, Type
from asyncflow.passes.chains import with_chains
from asyncflow.passes.inline import inlined


def lower(graph: Graph, parameter_types: Sequence[Type] | None = None, optimise: bool = True) -> Graph:
    """Inlines every call, and orders the effects. After the function's own results come its chains."""
    return with_chains(inlined(graph, parameter_types, optimise))
