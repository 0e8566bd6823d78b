"""pandas objects and `np.matrix` in traced code, which mean other things by `mean`, `std`, `-` and `*`.

Every NumPy call with one of them comes here. It gets that class's answer where that is simple, and is refused
otherwise. Labels themselves aren't traced: a token says which values have the same ones, and so line up.
"""

import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncflow.frontend.nests import is_pandas
from asyncflow.frontend.numpy.dispatch import check, dtype_of, hook
from asyncflow.frontend.rebinding.session import originals
from asyncflow.frontend.trace.aliasing import known
from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.trace.tracer import FUNCTIONS, Alias, MissingAttribute, Tracer, as_operand, rank_of
from asyncflow.ir import Value

# The token of the labels 0, 1, 2 and so on.
POSITIONS = "positions"
# What a trace is told when the code sees which columns a frame has, or their order.
COLUMNS = "columns"


class Labels(NamedTuple):
    kind: type
    rows: Hashable = None
    columns: tuple[Any, ...] | None = None


def _token(labels: Sequence[Any]) -> Hashable:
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
            if name in _MEMBERS:
                self.note_columns_seen()
                return _MEMBERS[name](self)
            if not hasattr(np.ndarray, name):
                raise _refusal(f".{name}", labels, MissingAttribute)
        elif not name.startswith("_"):
            raise AttributeError(f"'{labels.kind.__name__}' object has no attribute '{name}'")
        return super().__getattr__(name)

    def __iter__(self) -> Iterator[Any]:
        if self.labels.kind is np.matrix:
            raise _refusal("iteration", self.labels)
        self.note_columns_seen()
        return iter(self.plain if self.labels.columns is None else self.labels.columns)

    def __contains__(self, label: Any) -> bool:
        if self.labels.columns is None:
            raise _refusal("`in`", self.labels)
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


def _refusal(what: str, labels: Labels, *kind: Any) -> Exception:
    remedy = "np.asarray(...)" if labels.kind is np.matrix else ".to_numpy()"
    return trace_error(
        f"{what} doesn't mean for a {labels.kind.__name__} what it means for an array, and can't be traced. "
        f"Use {remedy} first",
        *kind,
    )


def _series(plain: Any, like: Labels, rows: Hashable) -> Any:
    kind = like.kind if like.columns is None else sys.modules["pandas"].Series
    return Labelled(plain, Labels(kind, rows))


def _parts(x: Any) -> tuple[Any, Labels | None]:
    if isinstance(x, Tracer):
        return (x.plain, x.labels) if type(x) is Labelled else (x, None)
    if not is_pandas(x):
        return x, None
    real = originals(x)
    return known(as_operand(real).copy()), Labels(
        type(real), _token(real.index), tuple(real.columns) if real.ndim == 2 else None
    )


@hook("labelled")
def apply(name: str, native: Any, again: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`again` makes the same call with other arguments."""
    plain, found = zip(*map(_parts, args))
    labels = next(each for each in found if each is not None)
    action = name.rpartition(".")[2].rpartition(" ")[2]
    if labels.kind is np.matrix:
        return _of_matrix(name, native, again, plain, kwargs)
    if name == "indexing" and found[0] is not None:
        return _indexed(args[0], plain, found)
    for each in args:
        if type(each) is Labelled:
            each.note_columns_seen()
    if name == "indexing":
        return again(*plain)
    if name in ("np.matmul", ".dot"):
        return _product(again(*plain, **kwargs), found[0], found[1])
    if _is_elementwise(native):
        return _elementwise(name, again, plain, found, kwargs)
    if isinstance(getattr(native, "__self__", None), np.ufunc):
        raise _refusal(name, labels)
    if found[0] is None:
        return again(*plain, **kwargs)
    if action in _KEEP_LABELS and (name.startswith(".") or action not in ("copy", "astype")):
        return _elementwise(name, again, plain, found, kwargs)
    if action in _REDUCTIONS and (name.startswith(".") or action != "median"):
        return _reduced(action, name.startswith("."), *args, **kwargs)
    if name.startswith(".") or action in _CALL_METHODS:
        raise _refusal(name, labels)
    return again(*plain, **kwargs)


_WHOLE_DIVISIONS = {"np.floor_divide", "np.remainder", "np.divmod"}
_KEEP_LABELS = {"astype", "copy", "clip", "round", "around"}
# NumPy's functions of these names call pandas's methods.
_CALL_METHODS = {
    "transpose",
    "squeeze",
    "take",
    "repeat",
    "argsort",
    "swapaxes",
    "reshape",
    "choose",
    "compress",
}


def _is_elementwise(native: Any) -> bool:
    """Whether it is an operator, or the call of a ufunc."""
    return (
        native is divmod or native.__name__ == "__call__" or getattr(native, "__module__", "") == "_operator"
    )


def _elementwise(name: str, again: Any, plain: Any, found: Any, kwargs: dict[str, Any]) -> Any:
    labelled = [each for each in found if each is not None]
    labels = max(labelled, key=lambda each: each.columns is not None)
    for each in labelled:
        if each.columns is None and labels.columns is not None:
            lines_up = each.rows == _token(labels.columns)
        else:
            lines_up = each[1:] == labels[1:]
        if not lines_up:
            raise _refusal(f"{name}, which would line up labels that differ,", labels)
    if name in _WHOLE_DIVISIONS and all(dtype_of(x).kind in "iu" for x in plain):
        check(plain[1] != 0, "pandas gives floats for an integer over zero; use .to_numpy() or floats")
    if "out" in kwargs:
        (target,) = kwargs["out"]
        again(*plain, **kwargs | {"out": (_parts(target)[0],)})
        return target
    results = again(*plain, **kwargs)
    wrapped = [Labelled(each, labels) for each in (results if isinstance(results, tuple) else [results])]
    return tuple(wrapped) if isinstance(results, tuple) else wrapped[0]


def _product(result: Any, left: Labels | None, right: Labels | None) -> Any:
    if right is not None and (left is not None or right.columns is not None):
        inner = None if left is None else left.rows if left.columns is None else _token(left.columns)
        if inner != right.rows or right.columns is not None:
            raise _refusal("this product", right)
    if left is None or left.columns is None:
        return result
    if result.ndim == 1:
        return _series(result, left, left.rows)
    return Labelled(result, left._replace(columns=tuple(range(operator.index(result.shape[1])))))


def _skipping(running: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axis: np.where(x != x, x, running(x, axis))


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, f"nan{name}")
        for name in ["sum", "prod", "mean", "median", "min", "max", "std", "var", "argmin", "argmax"]
    },
    "amin": np.nanmin,
    "amax": np.nanmax,
    "any": lambda x, axis: np.any((x != 0) & (x == x), axis),
    "all": np.all,
    "cumsum": _skipping(np.nancumsum),
    "cumprod": _skipping(np.nancumprod),
    "count": lambda x, axis: np.sum(x == x, axis),
}


def _reduced(action: str, is_method: bool, x: Any, axis: Any = ..., *others: Any, **options: Any) -> Any:
    """pandas skips NaN, reduces each column by default, and in its methods divides a variance by n - 1."""
    plain, labels = _parts(x)
    assert labels is not None
    spread = {"ddof": options.pop("ddof", int(is_method))} if action in ("std", "var") else {}
    if axis is ... or labels.columns is None:
        axis = 0 if is_method or labels.columns is None else None
    axis = {"index": 0, "columns": 1}.get(axis, axis)
    if others or options or axis not in (0, 1) or plain.dtype.hasobject:
        raise _refusal(f"this use of {action}", labels)
    result = _REDUCTIONS[action](plain, axis, **spread)
    if action.startswith("cum"):
        return Labelled(result, labels)
    if labels.columns is None:
        return result
    return _series(result, labels, labels.rows if axis else _token(labels.columns))


def _indexed(x: Any, plain: Sequence[Any], found: Sequence[Labels | None]) -> Any:
    (whole, key, *value), labels = plain, found[0]
    assert labels is not None
    is_mask = isinstance(key, Tracer | np.ndarray) and key.dtype == bool and key.ndim == 1
    if is_mask and (found[1] is None or found[1].rows == labels.rows):
        if not value:
            return _rows(
                x, labels, key, (labels.rows, key.value if isinstance(key, Tracer) else key.tobytes())
            )
        if found[2] is None and rank_of(value[0]) == 0 and getattr(x, "by_name", None) is None:
            whole[key] = value[0]
            return None
    elif value:
        pass
    elif isinstance(key, slice) and all(
        type(each) in (int, type(None)) for each in (key.start, key.stop, key.step)
    ):
        return _rows(x, labels, key, (labels.rows, repr(key)))
    elif labels.columns is not None and isinstance(key, str | int):
        return _column(x, whole, labels, key)
    elif labels.columns is not None and isinstance(key, list) and key and all(type(x) is str for x in key):
        return frame_of_columns(
            labels.kind, tuple(key), False, {name: _column(x, whole, labels, name) for name in key}
        )
    elif labels.columns is None and labels.rows == POSITIONS and type(key) is int and key >= 0:
        return whole[key]
    raise _refusal("this indexing", labels)


def _rows(x: Any, labels: Labels, key: Any, rows: Hashable) -> Any:
    if (by_name := getattr(x, "by_name", None)) is None:
        return Labelled(_parts(x)[0][key].copy(), labels._replace(rows=rows))
    assert labels.columns is not None
    return frame_of_columns(
        labels.kind,
        labels.columns,
        x.is_whole,
        {k: _rows(v, v.labels, key, rows) for k, v in by_name.items()},
    )


def _column(frame: Any, plain: Any, labels: Labels, name: Any) -> Any:
    assert labels.columns is not None
    if name not in labels.columns:
        raise KeyError(name)
    by_name = getattr(frame, "by_name", None)
    if labels.columns.count(name) > 1 or (by_name is not None and name not in by_name):
        raise trace_error(
            f"the column {name!r} is repeated, or holds something other than numbers or strings"
        )
    if by_name is not None:
        return by_name[name]
    return _series(plain[:, labels.columns.index(name)].copy(), labels, labels.rows)


_KEEP_MATRICES = {
    ".transpose",
    ".astype",
    ".copy",
    "np.transpose",
    "np.dot",
    "np.linalg.inv",
    "np.linalg.pinv",
}


def _of_matrix(name: str, native: Any, again: Any, plain: Any, kwargs: dict[str, Any]) -> Any:
    labels = Labels(np.matrix)
    if name in ("np.asarray", "np.array", "np.shape", "np.ndim"):
        return again(*plain, **kwargs)
    if native is operator.mul and all(map(rank_of, plain)):
        result = plain[0] @ plain[1]
    elif "out" in kwargs or native is operator.pow or name == "np.divmod":
        raise _refusal(name, labels)
    elif name in _KEEP_MATRICES or _is_elementwise(native):
        result = again(*plain, **kwargs)
    else:
        raise _refusal(name, labels)
    if result.ndim != 2:
        raise _refusal(f"{name} with a vector", labels)
    return Labelled(result, labels)


def _with(x: Labelled, plain: Any) -> Labelled:
    return Labelled(plain, x.labels)


def _filled(x: Labelled, value: Any) -> Labelled:
    if isinstance(value, dict) or rank_of(value) != 0 or x.by_name is not None:
        raise _refusal("this use of fillna", x.labels)
    return _with(x, np.where(x.plain != x.plain, value, x.plain) if x.dtype.kind == "f" else x.plain.copy())


def _to_numpy(x: Labelled) -> Callable[..., Any]:
    return lambda dtype=None, copy=False: FUNCTIONS[np.array](x.plain, dtype, copy=copy or None)


# What pandas or np.matrix has and an array hasn't.
_MEMBERS: dict[str, Callable[[Labelled], Any]] = {
    "to_numpy": _to_numpy,
    "values": lambda x: x.plain,
    "A": lambda x: x.plain,
    "columns": lambda x: sys.modules["pandas"].Index(x.labels.columns),
    "abs": lambda x: lambda: abs(x),
    "isna": lambda x: lambda: _with(x, x.plain != x.plain),
    "notna": lambda x: lambda: _with(x, x.plain == x.plain),
    "fillna": lambda x: lambda value: _filled(x, value),
    "median": lambda x: lambda *args, **kwargs: _reduced("median", True, x, *args, **kwargs),
    "count": lambda x: lambda *args, **kwargs: _reduced("count", True, x, *args, **kwargs),
}
