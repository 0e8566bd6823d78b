"""What Python's containers hold, as one flat list that can be kept, compared and put back."""

import operator
from types import CellType
from typing import Any


def contents_of(container: Any) -> list[Any]:
    """A dict's keys alternate with its values."""
    return [x for pair in container.items() for x in pair] if isinstance(container, dict) else [*container]


def are_same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def refilled(container: Any, items: list[Any]) -> Any:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2]):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
    return container


def held_by(cell: CellType, empty: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return empty
