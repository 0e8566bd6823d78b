"""Calls that depend on state which can't be compared, and so are made again to compare their answers."""

import functools
import io
import pickle
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from asyncflow.errors import Error
from asyncflow.frontend.outside import reads
from asyncflow.frontend.outside.states import MAX_OBJECTS, hides_state, is_random, note_state
from asyncflow.frontend.trace.tracer import Tracer

UNSTEADY = "gives another answer each time"


class Failure(NamedTuple):
    """It is an answer too, if the function catches it, or if it ends a loop over a sequence."""

    error: Exception


def outcome(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Error:
        raise
    except Exception as error:
        return Failure(error)


class Question:
    """A call as it is before it runs. It is asked with copies, as it or the caller may change its data.

    What it does to that data is part of its answer. Other objects that the traced function has made can't be
    copied, so their state is noted.
    """

    def __init__(self, call: functools.partial[Any], outside: list[Any]) -> None:
        self._function, self._outside = call.func, {id(x): x for x in outside}
        objects = [getattr(call.func, "__self__", None)]
        self._given = call.args, call.keywords
        self._arguments = self._copied(self._given, {}, objects)
        self._shared = reads.Reads()
        note_state(self._shared, objects, MAX_OBJECTS, lambda x: id(x) not in self._outside)
        objects += [x for read in self._shared.all if type(read.value) is reads.Snapshot for x in read.value]
        objects += filter(is_random, outside)  # The function has seeded them, or they would be refused.
        self._is_single_use = len(self._shared.walked) > MAX_OBJECTS or any(map(_advances, objects))
        self._answer: Any = None

    def _copied(self, x: Any, copies: dict[int, Any], objects: list[Any]) -> Any:
        """What it leaves as it is goes to `objects`."""
        if id(x) in self._outside or id(x) in copies:
            return copies.get(id(x), x)
        if type(x) is dict:
            copy = copies[id(x)] = {}  # It may hold itself.
            copy.update({key: self._copied(each, copies, objects) for key, each in x.items()})
        elif type(x) is list:
            items = copies[id(x)] = []
            items += [self._copied(each, copies, objects) for each in x]
        elif type(x) is tuple:
            copies[id(x)] = tuple(self._copied(each, copies, objects) for each in x)
        elif type(x) is np.ndarray and not x.dtype.hasobject:
            return copies.setdefault(id(x), x.copy("K") if x.flags.writeable else x)
        else:
            objects.append(x)
        return copies.get(id(x), x)

    def _data_in(self, arguments: Any) -> reads.Snapshot:
        """What `_copied` copies, in a form that `reads.same` compares."""
        data, waiting, met = [], [arguments], set(self._outside)
        while waiting:
            x = waiting.pop()
            if type(x) in (list, tuple, dict):
                if id(x) not in met:
                    met.add(id(x))
                    waiting += [*x, *x.values()] if type(x) is dict else x
                    data.append(len(x))
            elif id(x) not in met and (type(x) is not np.ndarray or x.flags.writeable):
                data.append(_as_data(x, type))
        return reads.Snapshot(data)

    def has_written(self) -> bool:
        """Whether the call has changed its arguments."""
        is_same = reads.same(self._data_in(self._given), self._data_in(self._arguments))
        return not is_same or any(self._shared.changed())

    def let_go(self) -> None:
        """Of the call's own arguments, as an array that is kept can't take a traced write."""
        self._given = (), {}

    def is_spoilt(self) -> bool:
        """Whether an object that it shares has changed, or may be used up."""
        return self._is_single_use or any(self._shared.changed())

    def shares_native_objects(self) -> bool:
        return any(map(hides_state, self._shared.walked.values()))

    def _ask(self) -> Any:
        args, kwargs = self._copied(self._arguments, {}, [])
        now = outcome(functools.partial(self._function, *args, **kwargs))
        return self._answer_of(
            [*islice(now, MAX_OBJECTS)] if isinstance(now, Iterator) else now, (args, kwargs)
        )

    def _answer_of(self, result: Any, arguments: Any) -> Any:
        data = _as_data([result])
        return data and reads.Snapshot((data, self._data_in(arguments)))

    def try_out(self, result: Any) -> list[str]:
        """Asks again after the call has given `result`. Returns what stands in the way of `note`."""
        if self.is_spoilt():
            return ["changes or uses up what it is given"]
        # The function has yet to read an iterator, so a second one stands for it.
        self._answer = self._ask() if isinstance(result, Iterator) else self._answer_of(result, self._given)
        if self._answer is None:
            return ["gives an object that can't be compared with its next answer"]
        return [] if reads.same(self._ask(), self._answer) else [UNSTEADY]

    def note(self, noted: reads.Reads) -> None:
        noted.note(reads.called, self, self._ask, self._answer)


def _advances(x: Any) -> bool:
    return issubclass(type(x), Iterator | io.IOBase) or is_random(x)


def is_plain(result: Any) -> bool:
    """Whether it is data, so that two answers which differ mean something else."""
    return _as_data([result], _numbers) is not None


def _numbers(result: Any) -> Any:
    array = outcome(lambda: np.asarray(result)) if hasattr(type(result), "__array__") else None
    return _as_data(array) if type(array) is np.ndarray and not array.dtype.hasobject else None


def _pickled(result: Any) -> Any:
    try:
        return _as_data(np.asarray(result)) if hasattr(type(result), "__array__") else pickle.dumps(result)
    except Exception:
        return _fields(result)


def _fields(record: Any) -> Any:
    """For an object that is no more than its attributes, such as the description of a model's input."""
    try:
        names = vars(record) if getattr(record, "__dict__", None) else (x for x in dir(record) if x[0] != "_")
        return _as_data({name: getattr(record, name) for name in names}, lambda _: None) or None
    except Exception:
        return None


def _as_data(result: Any, for_objects: Callable[[Any], Any] = _pickled) -> Any:
    """A form that `reads.same` compares by value, or None if it has none."""
    result = result.known if isinstance(result, Tracer) else result
    if type(result) is Failure:
        return type(result.error)
    if type(result) is np.ndarray:
        return reads.Snapshot((reads.array_type(result, None), reads.contents(result, None)))
    if isinstance(result, list | tuple | dict):
        parts = result.items() if isinstance(result, dict) else result
        items = [type(None) if each is None else _as_data(each, for_objects) for each in parts]
        return None if any(each is None for each in items) else reads.Snapshot(items)
    is_value = isinstance(result, int | float | complex | str | bytes | np.generic)
    return result if is_value else for_objects(result)
