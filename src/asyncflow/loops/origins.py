"""Reads a view's elements from where they were copied, so that the copy may never be made.

Attention with grouped queries is exported as a broadcast of the keys, a reshape that has to copy them, and a
product. A product needs only its matrices to be evenly spaced, and not their stack. So the view is mapped
back through the node that wrote its buffer, and a stack axis that is several axes there is split into those.
"""

from asyncflow.ir import Size
from asyncflow.loops.nodes import Map, Node
from asyncflow.loops.views import View, exact_quotient


def sole_writer(nodes: list[Node], view: View) -> Map | None:
    """The elementwise node that made all of a view's buffer."""
    if view.buffer is None or view.buffer.constant is not None:
        return None
    node = next((node for node in reversed(nodes) if node.target.buffer is view.buffer), None)
    return node if type(node) is Map and node.target.is_whole else None


def through(view: View, source: View) -> list[View] | None:
    """`view` is of a buffer that holds `source`'s elements in order. For each of its axes, those of `source`.

    None unless it has each element once, and its axes start and end where the source's can be cut.
    """
    order = view.memory_order()
    if order is None or view.offset != 0 or view.count != source.count:
        return None
    runs, parts = list(source.runs), dict[int, View]()
    for axis in reversed(order):
        left, own = view.shape[axis], list[tuple[Size, Size]]()
        while left != 1:
            if not runs:
                return None
            size, stride = runs.pop()
            if (rest := exact_quotient(left, size)) is not None:
                own.insert(0, (size, stride))
                left = rest
            elif (rest := exact_quotient(size, left)) is not None:
                own.insert(0, (left, stride))
                runs.append((rest, stride * left))
                left = 1
            else:
                return None
        parts[axis] = source.laid_out([size for size, _ in own], [stride for _, stride in own])
    return [parts[axis] for axis in range(len(view.shape))]
