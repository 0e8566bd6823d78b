"""The stand-in for a dict. It notes each key that is read, so the size of the dict costs a call nothing."""

from collections.abc import Iterator, MutableMapping
from functools import partial
from typing import Any

from asyncflow.frontend.holders import contents_of, refilled
from asyncflow.frontend.outside import reads
from asyncflow.frontend.outside.reads import MAX_SEPARATE_ITEMS, MISSING
from asyncflow.frontend.rebinding import rules
from asyncflow.frontend.rebinding.session import (
    SESSION,
    carried_state,
    is_traced,
    original,
    originals,
    settled,
    unbound,
)


class WatchedDict(dict[Any, Any]):
    """Reads and writes go to the real dict. Its own items are only for C code that passes its methods by."""

    __slots__ = ("_real",)
    _real: dict[Any, Any]

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return dict(*args, **kwargs)  # For `type(d)(...)`.

    # These are written in terms of the methods below.
    get, setdefault = MutableMapping.get, MutableMapping.setdefault  # type: ignore[assignment]
    update, clear = MutableMapping.update, MutableMapping.clear
    __contains__, __eq__ = MutableMapping.__contains__, MutableMapping.__eq__

    def _whole(self, fetch: reads.Fetch) -> Any:
        session = SESSION.get()
        if session is not None and id(self._real) not in session.made:
            session.reads.note_whole(fetch, self._real)
        return fetch(self._real, None)

    def __getitem__(self, key: Any) -> Any:
        key = originals(key)
        value = rules.seen(reads.item, self._real, key, self._real.get(key, MISSING))
        if value is MISSING:
            raise KeyError(key)
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        key, session = originals(key), SESSION.get()
        if (
            session is not None
            and is_traced(unbound(value))
            and session.reads.has(reads.item, self._real, key)
        ):
            raise carried_state(str(key))
        self._before_write(key)
        self._real[key] = original(value)
        dict.__setitem__(self, key, original(value))

    def __delitem__(self, key: Any) -> None:
        self._before_write(key := originals(key))
        del self._real[key]
        dict.pop(self, key, None)

    def _before_write(self, key: Any) -> None:
        real, session = self._real, SESSION.get()
        if session is None or id(real) in session.made:
            return
        session.assignments += 1
        if id(real) not in session.touched:
            session.touched.add(id(real))
            session.changed("a dict", partial(refilled, real, contents_of(real)))
        if (id(real), key) not in session.written:
            session.written.add((id(real), key))
            session.at_end(lambda: real.update({key: settled(real[key])} if key in real else {}))

    def __iter__(self) -> Iterator[Any]:
        return map(rules.rebound, self._whole(reads.members))

    def __len__(self) -> int:
        return int(self._whole(reads.length))

    def __reversed__(self) -> Iterator[Any]:
        return iter(list(self)[::-1])

    def copy(self) -> dict[Any, Any]:
        if len(self._real) <= MAX_SEPARATE_ITEMS:
            return {key: self[key] for key in self}
        return dict(zip(self, map(rules.rebound, self._whole(reads.dict_values))))

    def keys(self) -> Any:
        return dict.fromkeys(iter(self)).keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def pop(self, key: Any, /, *default: Any) -> Any:
        if default and key not in self:
            return default[0]
        value = self[key]
        del self[key]
        return value

    def popitem(self) -> tuple[Any, Any]:
        for key in reversed(self):
            return key, self.pop(key)
        return {}.popitem()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __ror__(self, other: Any) -> Any:
        return other | self.copy()

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def watched(real: dict[Any, Any]) -> WatchedDict:
    stand_in = dict.__new__(WatchedDict)
    dict.update(stand_in, real)
    stand_in._real = real
    return stand_in
