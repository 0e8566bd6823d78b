"""`table[i][j]`, where a traced value picks a row from a list of lists of numbers.

The whole table is then one array with two axes. Python would change the row's own list, so an assignment is
allowed only while no other name can see that list, or a copy that stands for it.
"""

from typing import Any

from asyncflow import ops
from asyncflow.frontend.flow.containers import container
from asyncflow.frontend.flow.regions import Region
from asyncflow.frontend.nests import Rows, has_rows
from asyncflow.frontend.numpy.dispatch import as_number, astype, dtype_of
from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.trace.tracer import is_weak, rank_of, snapshot, weakened
from asyncflow.frontend.varying import columns
from asyncflow.frontend.varying.lists import TracedList, one_form
from asyncflow.frontend.varying.reading import is_traced, read
from asyncflow.ir import Container, Leaf


class Table:
    """What converted code indexes with both keys at once."""

    def __init__(self, outer: Any) -> None:
        self._outer = outer
        self._items = outer.items if type(outer) is TracedList else outer

    def _rows(self, row: Any, column: Any) -> Rows | None:
        """None if the two keys can be applied one by one."""
        items, frozen = self._items, columns.FROZEN.get()
        if type(items) is not list or frozen is None or not (is_traced(row) or has_rows(items)):
            return None
        if slice in (type(row), type(column)) or not all(type(item) in (list, Rows) for item in items):
            return None
        earlier, rows = len(frozen), TracedList(items).rows
        del frozen[earlier:]
        is_table = isinstance(rows.tree, Container) and rows.tree.kind == "rows"
        return rows if is_table and len(rows.columns) == 1 and rank_of(rows.columns[0]) == 2 else None

    def __getitem__(self, keys: tuple[Any, Any]) -> Any:
        if (rows := self._rows(*keys)) is None:
            return container(read(container(self._outer)[keys[0]]))[keys[1]]
        number = snapshot(rows.columns[0])[as_number(keys[0])][as_number(keys[1])]
        return weakened(number) if _leaf_of(rows).weak else number

    def __setitem__(self, keys: tuple[Any, Any], value: Any) -> None:
        if (rows := self._rows(*keys)) is None or not columns.is_data(value) or rank_of(value) != 0:
            container(read(container(self._outer)[keys[0]]))[keys[1]] = value
            return
        self._require_own_rows()
        (array,), is_number = rows.columns, _leaf_of(rows).weak
        with one_form():
            dtype = columns.common_dtype([(array.dtype, is_number), (dtype_of(value), is_weak(value))])
        array = ops.scatter(astype(array, dtype), astype(value, dtype), *map(as_number, keys), combine="set")
        self._items[:] = [Rows(Container("rows", (Leaf(is_number and is_weak(value)),)), (array,))]

    def _require_own_rows(self) -> None:
        region = Region(self._items)
        held = region.heap.references
        copies = (each.container for each in region.converter.frozen)
        if any(held[id(row)] > 1 for row in self._items) or any(
            x is columns.SHARED or held[id(x)] for x in copies
        ):
            raise trace_error(
                "this assigns to a row that a traced value picks, and another name may hold that row's list. "
                "Make the table an array"
            )


def _leaf_of(rows: Rows) -> Any:
    return rows.tree.children[0]  # type: ignore[union-attr]
