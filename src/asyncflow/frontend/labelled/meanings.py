"""What each NumPy call and each method gives for a pandas object or a matrix."""

import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from asyncflow.frontend.labelled.values import (
    INDEX,
    MEMBERS,
    POSITIONS,
    Labelled,
    Labels,
    frame_of_columns,
    refusal,
    token,
)
from asyncflow.frontend.nests import is_pandas
from asyncflow.frontend.numpy.dispatch import check, dtype_of, hook
from asyncflow.frontend.rebinding.session import originals
from asyncflow.frontend.trace.aliasing import known
from asyncflow.frontend.trace.forwarding import FUNCTIONS
from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.trace.tracer import Tracer, as_operand, rank_of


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
        type(real), token(real.index), tuple(real.columns) if real.ndim == 2 else None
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
        return _elementwise(name, again, args, kwargs)
    if isinstance(getattr(native, "__self__", None), np.ufunc):
        raise refusal(name, labels)
    if found[0] is None:
        return again(*plain, **kwargs)
    if action in _KEEP_LABELS and (name.startswith(".") or action not in ("copy", "astype")):
        return _elementwise(name, again, args, kwargs)
    if action in _REDUCTIONS and (name.startswith(".") or action != "median"):
        return _reduced(action, name.startswith("."), *args, **kwargs)
    if name.startswith(".") or action in _CALL_METHODS:
        raise refusal(name, labels)
    return again(*plain, **kwargs)


_WHOLE_DIVISIONS = {"np.floor_divide", "np.remainder", "np.divmod"}
_KEEP_LABELS = {"astype", "copy", "clip", "round", "around"}
# NumPy's functions of these names call pandas's methods.
_CALL_METHODS = {
    "flip",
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


def _elementwise(name: str, again: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    plain, found = zip(*map(_parts, args))
    labelled = [each for each in found if each is not None]
    labels = max(labelled, key=lambda each: each.columns is not None)
    for each in labelled:
        if each.columns is None and labels.columns is not None:
            lines_up = each.rows == token(labels.columns)
        else:
            lines_up = each[1:] == labels[1:]
        if not lines_up:
            raise refusal(f"{name}, which would line up labels that differ,", labels)
    others = [x for x in args if not _is_mixed(x) and not isinstance(x, type)]
    if any(map(_is_mixed, args)) and not any(map(np.ndim, others)) and not kwargs and name != "np.divmod":
        return _column_by_column(again, args)
    if name in _WHOLE_DIVISIONS and all(dtype_of(x).kind in "iu" for x in plain):
        check(plain[1] != 0, "pandas gives floats for an integer over zero; use .to_numpy() or floats")
    if "out" in kwargs:
        (target,) = kwargs["out"]
        again(*plain, **kwargs | {"out": (_parts(target)[0],)})
        _forget_columns(target)
        return target
    results = again(*plain, **kwargs)
    wrapped = [Labelled(each, labels) for each in (results if isinstance(results, tuple) else [results])]
    return tuple(wrapped) if isinstance(results, tuple) else wrapped[0]


def _is_mixed(x: Any) -> bool:
    return type(x) is Labelled and x.by_name is not None and x.plain.spoiled is None


def _forget_columns(written: Any) -> None:
    """Its one array now has the only current contents."""
    if type(written) is Labelled:
        written.by_name = None


def _column_by_column(again: Any, args: Any) -> Any:
    """Each column keeps its own dtype, where the frame as one array would make floats of the integers."""
    frame = next(filter(_is_mixed, args))
    columns = {name: again(*(x.by_name[name] if _is_mixed(x) else x for x in args)) for name in frame.by_name}
    if len({each.dtype for each in columns.values()}) == 1:
        return _with(frame, np.stack([each.plain for each in columns.values()], axis=1))
    return frame_of_columns(frame.labels.kind, frame.labels.columns, frame.is_whole, columns)


def _product(result: Any, left: Labels | None, right: Labels | None) -> Any:
    if right is not None and (left is not None or right.columns is not None):
        inner = None if left is None else left.rows if left.columns is None else token(left.columns)
        if inner != right.rows or right.columns is not None:
            raise refusal("this product", right)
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
        raise refusal(f"this use of {action}", labels)
    result = _REDUCTIONS[action](plain, axis, **spread)
    if action.startswith("cum"):
        return Labelled(result, labels)
    if labels.columns is None:
        return result
    return _series(result, labels, labels.rows if axis else token(labels.columns))


def _indexed(x: Any, plain: Sequence[Any], found: Sequence[Labels | None]) -> Any:
    (whole, key, *value), labels = plain, found[0]
    assert labels is not None
    is_mask = isinstance(key, Tracer | np.ndarray) and key.dtype == bool and key.ndim == 1
    if is_mask and (found[1] is None or found[1].rows == labels.rows):
        if not value:
            return _rows(
                x, labels, key, (labels.rows, key.value if isinstance(key, Tracer) else key.tobytes())
            )
        if found[2] is None and rank_of(value[0]) == 0:
            whole[key] = value[0]
            _forget_columns(x)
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
        whole.home.asked.add(INDEX)
        return whole[key]
    raise refusal("this indexing", labels)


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
        raise refusal(name, labels)
    elif name in _KEEP_MATRICES or _is_elementwise(native):
        result = again(*plain, **kwargs)
    else:
        raise refusal(name, labels)
    if result.ndim != 2:
        raise refusal(f"{name} with a vector", labels)
    return Labelled(result, labels)


def _with(x: Labelled, plain: Any) -> Labelled:
    return Labelled(plain, x.labels)


def _filled(x: Labelled, value: Any) -> Labelled:
    if isinstance(value, dict) or rank_of(value) != 0 or x.by_name is not None:
        raise refusal("this use of fillna", x.labels)
    return _with(x, np.where(x.plain != x.plain, value, x.plain) if x.dtype.kind == "f" else x.plain.copy())


def _to_numpy(x: Labelled) -> Callable[..., Any]:
    return lambda dtype=None, copy=False: FUNCTIONS[np.array](x.plain, dtype, copy=copy or None)


MEMBERS |= {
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
