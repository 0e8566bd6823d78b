"""From a function as it was traced or stored, to the flat form that is planned and run."""

from asyncflow.ir import Graph
from asyncflow.passes.chains import with_chains
from asyncflow.passes.encoding import decoded, reading_forms
from asyncflow.passes.in_place import with_variables_in_place
from asyncflow.passes.inline import inlined
from asyncflow.passes.rewrite.layout import LAYOUT, has_windows
from asyncflow.passes.rewrite.rewriter import rewritten
from asyncflow.passes.rewrite.widening import WIDENING


def lower(graph: Graph, optimise: bool = True, is_native: bool = True) -> Graph:
    """Inlines every call, rewrites, and orders the effects. After the function's results come its chains.

    `is_native` says whether it is for the CPU's generated kernels, which read weights as they are held.
    """
    flat = inlined(graph, optimise=optimise)
    has_images = has_windows(flat)
    flat = decoded(reading_forms(flat) if is_native else flat)
    if not is_native:
        flat = rewritten(flat, WIDENING)
    if optimise:
        flat = with_variables_in_place(rewritten(flat, LAYOUT) if has_images else flat)
    return with_chains(flat)
