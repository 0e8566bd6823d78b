"""From a function as it was traced or stored, to the flat form that is planned and run."""

from collections.abc import Sequence

from asyncflow.ir import Graph, Type
from asyncflow.passes.chains import with_chains
from asyncflow.passes.in_place import with_variables_in_place
from asyncflow.passes.inline import inlined
from asyncflow.passes.rewrite.layout import LAYOUT, has_windows
from asyncflow.passes.rewrite.rewriter import rewritten


def lower(graph: Graph, parameter_types: Sequence[Type] | None = None, optimise: bool = True) -> Graph:
    """Inlines every call, rewrites, and orders the effects. After the function's results come its chains."""
    flat = inlined(graph, parameter_types, optimise)
    if optimise:
        flat = with_variables_in_place(rewritten(flat, LAYOUT) if has_windows(flat) else flat)
    return with_chains(flat)
