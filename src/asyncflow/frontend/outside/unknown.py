"""Stands for a value that differs on every call, to see whether it reaches a result.

Whatever is computed from it is unknown too. When Python tests it, the run takes the answer from a script,
and the caller tries every script. Any other use fails the run. So if all the runs give one graph, the
value only went to a log or to the state that it came from.
"""

import dis
import sys
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from asyncflow.frontend.trace import texts

# A loop on an unknown value would never end.
MAX_TESTS = 16

# A container's methods that return nothing.
_UPDATES = {"append", "appendleft", "extend", "insert", "add", "discard", "update", "clear", "sort"}
_WRITERS = (np.copyto, np.put, np.putmask, np.place, np.put_along_axis, np.fill_diagonal)


class Script:
    """The answers to one run's tests. Those that it wasn't given are False."""

    def __init__(self, given: tuple[bool, ...] = ()) -> None:
        self._given = given
        self._answers: list[bool] = []
        # Even if the function caught the exception.
        self.misused = False

    def answer(self) -> bool:
        at = len(self._answers)
        if at == MAX_TESTS:
            _misuse()
        self._answers.append(at < len(self._given) and self._given[at])
        return self._answers[-1]

    def alternatives(self) -> list[tuple[bool, ...]]:
        """The scripts that part from this run at one of the tests that it answered by default."""
        return [(*self._answers[:at], True) for at in range(len(self._given), len(self._answers))]


SCRIPT: ContextVar[Script | None] = ContextVar("script", default=None)


class Reached(Exception):
    pass


def _misuse(*args: Any, **kwargs: Any) -> NoReturn:
    if (script := SCRIPT.get()) is not None:
        script.misused = True
    raise Reached("its value is needed")


def _unknown(self: "Unknown", /, *args: Any, **kwargs: Any) -> "Unknown":
    return self


def _as_number(self: "Unknown") -> int:
    """`"%.2f" % seconds`, as `logging` does it, needs a number."""
    frame = sys._getframe(2)
    step = next(step for step in dis.get_instructions(frame.f_code) if step.offset == frame.f_lasti)
    return 0 if step.argrepr in ("%", "%=") else _misuse()


class Unknown:
    __array_priority__ = 1000

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return (lambda *args, **kwargs: texts.logged(args)) if name in _UPDATES else self

    def __bool__(self) -> bool:
        script = SCRIPT.get()
        return _misuse() if script is None else script.answer()

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        return _misuse() if "out" in options or method == "at" else self

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _misuse() if "out" in kwargs or function in _WRITERS else self

    def __contains__(self, item: Any) -> bool:
        return bool(self)

    def __repr__(self) -> str:
        return texts.described("unknown", sys._getframe(1))

    def __format__(self, format_spec: str) -> str:
        return texts.described("unknown", sys._getframe(1))

    def __float__(self) -> float:
        return float(_as_number(self))

    def __index__(self) -> int:
        return _as_number(self)

    def __setitem__(self, key: Any, value: Any) -> None:
        texts.logged([value])

    __setattr__ = __setitem__
    __array__ = __iter__ = __len__ = __hash__ = _misuse
    __call__ = __getitem__ = __delitem__ = _unknown


_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHERS = "eq ne lt le gt ge neg pos abs invert round floor ceil trunc"
for _name in (*_OTHERS.split(), *(side + name for name in _BINARY.split() for side in ("", "r"))):
    setattr(Unknown, f"__{_name}__", _unknown)
