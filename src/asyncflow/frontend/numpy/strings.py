"""`np.strings` and `np.char`. A traced string is UTF-8 text, however it was passed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow.frontend.numpy.dispatch import as_strong, astype, implements, one_of
from asyncflow.frontend.numpy.ufuncs import COMPOSED
from asyncflow.ir import INT64, STRING
from asyncflow.ops.arrays.elementwise import COMPARISONS
from asyncflow.ops.arrays.indexing import BEFORE_START, END
from asyncflow.ops.strings import characters


def _implements(name: str, implementation: Callable[..., Any]) -> None:
    """In both modules, as far as this NumPy has it. Some are ufuncs."""
    for module in (np.strings, np.char):
        function = getattr(module, name, None)
        if isinstance(function, np.ufunc):
            COMPOSED[function] = implementation
        elif function is not None:
            implements(function)(implementation)


def _apply(op: Any, *operands: Any) -> Any:
    arrays = map(as_strong, operands)
    return op(*(astype(x, INT64) if x.dtype.kind in "biu" else x for x in arrays))


def _plain(op: Any) -> Callable[..., Any]:
    return lambda a: _apply(op, a)


def _search(op: Any) -> Callable[..., Any]:
    return lambda a, sub, start=0, end=None: _apply(op, a, sub, start, END if end is None else end)


def _justify(op: Any) -> Callable[..., Any]:
    return lambda a, width, fillchar=" ": _apply(op, a, width, fillchar)


def _strip(op: Any) -> Callable[..., Any]:
    of_space = characters.TRIMS[op.name.removeprefix("str_")]
    return lambda a, chars=None: _apply(of_space, a) if chars is None else _apply(op, a, chars)


_FORMS: dict[str, Callable[[Any], Callable[..., Any]]] = {
    **dict.fromkeys(["count", "find", "index", "rfind", "rindex", "endswith", "startswith"], _search),
    **dict.fromkeys(["center", "ljust", "rjust"], _justify),
    **dict.fromkeys(["lstrip", "rstrip", "strip"], _strip),
    "expandtabs": lambda op: lambda a, tabsize=8: _apply(op, a, tabsize),
    "zfill": lambda op: lambda a, width: _apply(op, a, width),
    "replace": lambda op: lambda a, old, new, count=-1: _apply(op, a, old, new, count),
}
for _name, _op in characters.METHODS.items():
    _implements(_name, _FORMS.get(_name, _plain)(_op))


def _substring(a: Any, *bounds: Any) -> Any:
    given = slice(*bounds or [None])
    step = 1 if given.step is None else given.step
    start = np.where(as_strong(step) > 0, 0, END) if given.start is None else given.start
    stop = np.where(as_strong(step) > 0, END, BEFORE_START) if given.stop is None else given.stop
    return _apply(characters.substring, a, start, stop, step)


def _recoded(a: Any, encoding: str | None = None) -> Any:
    one_of("encoding", encoding and encoding.lower(), None, "utf-8", "utf8")
    return astype(a, STRING)


_implements("str_len", _plain(characters.length))
_implements("multiply", lambda a, i: _apply(characters.repeat, a, i))
_implements("mod", lambda a, values: characters.percent_format(as_strong(a), as_strong(values)))
_implements("slice", _substring)
_implements("encode", _recoded)
_implements("decode", _recoded)


def _parts(op: Any) -> Callable[..., Any]:
    return lambda a, sep: tuple(_apply(op, a, sep, part) for part in range(3))


def _stacked_parts(op: Any) -> Callable[..., Any]:
    return lambda a, sep: np.stack(_parts(op)(a, sep), -1)


for _name, _op in [("partition", characters.partition), ("rpartition", characters.rpartition)]:
    implements(getattr(np.strings, _name))(_parts(_op))
    implements(getattr(np.char, _name))(_stacked_parts(_op))


def _trimmed(compare: np.ufunc) -> Callable[..., Any]:
    """The comparisons of `np.char` ignore white space at the end."""
    return lambda x1, x2: compare(*(_apply(characters.TRIMS["rstrip"], x) for x in (x1, x2)))


for _compare in COMPARISONS:
    implements(getattr(np.char, _compare.__name__))(_trimmed(_compare))
