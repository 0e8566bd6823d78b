"""The stand-in for a pandas object or a matrix, and the tokens that stand for its labels."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncflow.frontend.nests import is_pandas
from asyncflow.frontend.trace.locations import MissingAttribute, trace_error
from asyncflow.frontend.trace.tracer import Alias, Tracer
from asyncflow.ir import Value

# The token of the labels 0, 1, 2 and so on.
POSITIONS = "positions"
# What a trace is told when the code sees which columns a frame has, or their order.
COLUMNS = "columns"
# The same, when it finds a row by its label.
INDEX = "index"


# What pandas or np.matrix has and an array hasn't. `meanings` fills this.
MEMBERS: dict[str, Callable[[Any], Any]] = {}


class Labels(NamedTuple):
    kind: type
    rows: Hashable = None
    columns: tuple[Any, ...] | None = None


def token(labels: Sequence[Any]) -> Hashable:
    return POSITIONS if list(labels) == list(range(len(labels))) else tuple(labels)


def labels_of(value: Any, indexes: list[Any]) -> Labels | None:
    """Of an argument. `indexes` gathers those of a call, so that equal ones get one token."""
    if not is_pandas(value):
        return Labels(np.matrix) if type(value) is np.matrix else None
    index, columns = value.index, tuple(value.columns) if value.ndim == 2 else None
    if (getattr(index, "start", None), getattr(index, "step", None)) == (0, 1):
        return Labels(type(value), POSITIONS, columns)
    at = next((at for at, other in enumerate(indexes) if index.equals(other)), len(indexes))
    indexes[at : at + 1] = [index]
    return Labels(type(value), at, columns)


class Labelled(Tracer):
    """A view of `plain`. A frame whose columns differ in dtype also has them `by_name`."""

    by_name: dict[Any, Any] | None = None
    # Whether these are all of an argument's columns, and not some that the code has named.
    is_whole = False

    def __init__(self, plain: Tracer, labels: Labels) -> None:
        super().__init__(plain.tracing, plain.held)
        self.plain, self.labels, self.stands_for = plain, labels, labels.kind
        self.alias = Alias(plain, plain.root, lambda whole: whole, lambda _, contents: contents)
        self.version, self.layout = plain.version, plain.layout

    def note_columns_seen(self) -> None:
        if self.is_whole:
            self.home.asked.add(COLUMNS)

    @property
    def value(self) -> Value:
        self.note_columns_seen()
        return super().value

    @property
    def ndim(self) -> int:
        return self.plain.ndim if self.labels.columns is None else 2

    @property
    def shape(self) -> tuple[Any, ...]:
        if self.by_name is None:
            return self.plain.shape
        self.note_columns_seen()
        return next(iter(self.by_name.values())).shape[0], len(self.labels.columns)

    def __getattr__(self, name: str) -> Any:
        labels = self.labels
        if labels.columns is not None and name in labels.columns and not hasattr(labels.kind, name):
            return self[name]
        if not name.startswith("_") and hasattr(labels.kind, name):
            if name in MEMBERS:
                self.note_columns_seen()
                return MEMBERS[name](self)
            if not hasattr(np.ndarray, name):
                raise refusal(f".{name}", labels, MissingAttribute)
        elif not name.startswith("_"):
            raise AttributeError(f"'{labels.kind.__name__}' object has no attribute '{name}'")
        return super().__getattr__(name)

    def __iter__(self) -> Iterator[Any]:
        if self.labels.kind is np.matrix:
            raise refusal("iteration", self.labels)
        self.note_columns_seen()
        return iter(self.plain if self.labels.columns is None else self.labels.columns)

    def __contains__(self, label: Any) -> bool:
        if self.labels.columns is None:
            raise refusal("`in`", self.labels)
        self.note_columns_seen()
        return label in self.labels.columns


def frame_of_columns(kind: type, names: tuple[Any, ...], is_whole: bool, columns: dict[Any, Any]) -> Labelled:
    """A frame whose columns differ in dtype. Those that no array can hold aren't among `columns`."""
    first = next(iter(columns.values()))
    plain: Any
    if len(columns) == len(names) and not any(
        each.dtype.hasobject or each.dtype == bool for each in columns.values()
    ):
        plain = np.stack([each.plain for each in columns.values()], axis=1)
    else:
        plain = Tracer(first.tracing, first.value)
        plain.spoiled = "this frame's columns aren't all numbers. Choose some, as in frame[['a', 'b']]"
    plain.refusal = first.plain.refusal
    frame = Labelled(plain, Labels(kind, first.labels.rows, names))
    frame.by_name, frame.is_whole = columns, is_whole
    return frame


def refusal(what: str, labels: Labels, *kind: Any) -> Exception:
    remedy = "np.asarray(...)" if labels.kind is np.matrix else ".to_numpy()"
    return trace_error(
        f"{what} doesn't mean for a {labels.kind.__name__} what it means for an array, and can't be traced. "
        f"Use {remedy} first",
        *kind,
    )
