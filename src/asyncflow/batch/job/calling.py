"""How rows become calls of the function: which inputs and outputs have an axis of rows."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from asyncflow.errors import Error
from asyncflow.frontend.interface import Interface, Port
from asyncflow.ir import Resource, Shape, Size, TensorType

log = logging.getLogger("asyncflow.batch")


@dataclass(frozen=True)
class Calling:
    """What follows from the function's signature and the user's --batch-size."""

    # The inputs whose first axis is the rows. A row holds the whole of any other input.
    batched: frozenset[str]
    # Each output's axis of rows. None means that it all belongs to the one row of its call.
    row_axes: Mapping[str, int | None]
    # No row's result depends on which rows it is called with.
    independent: bool
    # The function writes a variable, so a result may depend on every earlier call.
    stateful: bool
    # The function takes just this many rows, so a short batch is filled up.
    fixed_rows: int | None = None

    @staticmethod
    def of(interface: Interface, batch_size: int | None) -> Calling:
        if not interface.inputs or not interface.outputs:
            raise Error(f"'{interface.name}' has no {'outputs' if interface.inputs else 'inputs'}")
        stateful = any(isinstance(each, Resource) for each in interface.writes)
        batched = frozenset(name for name, port in interface.inputs.items() if _first_size(port) is None)
        if not batched:
            return _of_fixed_shapes(interface, batch_size, stateful)
        reason = interface.why_not_per_row
        # A batch in which `af.recover` steps in is halved, so only calls that don't fail need the proof.
        if reason is not None and interface.optimistic() is not None:
            reason = None
        if reason is not None and batch_size is None:
            raise Error(
                f"the results may depend on the batch size, so give one with --batch-size N. "
                f"The rows of '{interface.name}' are not proved independent: {reason}"
            )
        if reason is not None:
            log.warning("The results may depend on the batch size: %s", reason)
        counts = [size for name in batched for size in _sizes(interface.inputs[name])[:1]]
        axes = {name: _row_axis(port, counts, batch_size) for name, port in interface.outputs.items()}
        return Calling(batched, axes, reason is None, stateful)


def _first_size(port: Port) -> int | None:
    """None if it varies, and 0 for a scalar."""
    shape = port.spec.shape
    if shape == ():
        return 0
    return shape[0] if shape and isinstance(shape[0], int) else None


def _sizes(port: Port) -> Shape:
    return (port.type.shape or ()) if isinstance(port.type, TensorType) else ()


def _row_axis(output: Port, counts: Sequence[Size], batch_size: int | None) -> int | None:
    """The first, unless the type has the number of rows elsewhere, as a recurrent layer's state does."""
    axes = [axis for axis, size in enumerate(_sizes(output)) if size in counts]
    if axes:
        return axes[0]
    if _first_size(output) is None or _first_size(output) == batch_size == 1:
        return 0
    if batch_size != 1:
        raise Error(
            f"output '{output.name}' is {output.type}, so it doesn't have a row for each input row. "
            "With --batch-size 1, each row gets the whole of it"
        )
    return None


def _of_fixed_shapes(interface: Interface, batch_size: int | None, stateful: bool) -> Calling:
    """A model exported for N rows at a time looks just like a function of one row of N values."""
    inputs = {name: _first_size(port) for name, port in interface.inputs.items() if port.spec.shape}
    first, *others = {*inputs.values(), *map(_first_size, interface.outputs.values())}
    if others or not inputs or first in (0, 1) or batch_size == 1:
        axes = {name: 0 if _first_size(port) == 1 else None for name, port in interface.outputs.items()}
        return Calling(frozenset(), axes, not interface.has_effects, stateful)
    if batch_size != first:
        raise Error(
            f"every input and output of '{interface.name}' has a first size of {first}. If that counts rows, "
            f"give --batch-size {first}: the results may depend on it, and a short batch is filled up with "
            "copies of its last row. If each row holds whole inputs, give --batch-size 1"
        )
    return Calling(frozenset(inputs), dict.fromkeys(interface.outputs, 0), False, stateful, first)
