"""All that a branch or a loop body could change, so that its changes can be found and taken back.

A *holder* is a cell, a list, a dict, a set, a deque, or an object that the function made. The heap has the
items of each one that can be reached from the variables. Arrays keep their own journal; see
`trace/aliasing.py`. What can't be put back, such as an iterator or anything from outside, is only watched.
"""

import gc
from collections import Counter, UserList, deque
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from queue import Queue
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from asyncflow.frontend.flow import watching
from asyncflow.frontend.flow.watching import ATOMS
from asyncflow.frontend.holders import are_same, contents_of, held_by, refilled
from asyncflow.frontend.outside.states import is_stateless
from asyncflow.frontend.rebinding import Session, original, rebound
from asyncflow.frontend.rebinding.dicts import WatchedDict
from asyncflow.frontend.rebinding.functions import Globals
from asyncflow.frontend.rebinding.origins import Origin, origin_of
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.frontend.varying.choices import UNBOUND, Choice
from asyncflow.frontend.varying.lists import TracedList
from asyncflow.frontend.varying.sets import TracedSet

CONTAINERS = (list, dict, set, deque)

# By the holder's id.
Changes = dict[int, list[Any]]


@lru_cache(maxsize=256)
def _slots(kind: Any, /) -> list[str]:
    members = (pair for base in kind.__mro__ for pair in vars(base).items())
    return [name for name, x in members if type(x) is MemberDescriptorType and not name.startswith("__")]


def items_of(holder: Any) -> list[Any]:
    """A dict's keys alternate with its values, and so do an object's names."""
    if type(holder) is CellType:
        return [held_by(holder, UNBOUND)]
    if isinstance(holder, (*CONTAINERS, tuple)):
        return contents_of(holder)
    slots = {name: getattr(holder, name) for name in _slots(holder.__class__) if hasattr(holder, name)}
    return contents_of(getattr(holder, "__dict__", {}) | slots)


def refill(holder: Any, items: list[Any]) -> Any:
    if type(holder) is CellType:
        holder.cell_contents = items[0]
        if items[0] is UNBOUND:
            del holder.cell_contents
    elif isinstance(holder, CONTAINERS):
        refilled(holder, items)
    else:
        for name in items_of(holder)[::2]:
            object.__delattr__(holder, name)
        for name, value in zip(items[::2], items[1::2]):
            object.__setattr__(holder, name, value)
    return holder


class Heap:
    def __init__(self, session: Session, starts: Iterable[Any], dead: set[int]) -> None:
        """`dead` has the ids of the cells that nothing will read."""
        self.session, self.dead = session, dead
        # Each by id.
        self.met: dict[int, Any] = {}
        self.before: Changes = {}
        self.references: Counter[int] = Counter()
        # The lists and sets that belong to code which isn't converted, and so can't hold `Rows`.
        self.foreign: set[int] = set()
        self._watched: list[tuple[Any, list[Any]]] = []
        self._caches: list[tuple[Any, int]] = []
        self._assignments = session.assignments
        self._outside = [look() for look, _ in session.probes]
        waiting = [(x, True) for x in starts][::-1]
        while waiting:
            x, counts = waiting.pop()
            x = self.unwrapped(x)
            self.references[id(x)] += counts
            if id(x) not in self.met:
                self.met[id(x)] = x
                parts = self._parts(x)
                if not ATOMS.issuperset(map(type, parts)):
                    waiting += [(part, id(x) not in dead) for part in parts[::-1] if type(part) not in ATOMS]

    def unwrapped(self, x: Any) -> Any:
        """The holder that a stand-in's changes go to."""
        if type(x) in (TracedList, TracedSet):
            return x.items
        if type(x) is CellType or isinstance(x, Tracer) or type(x) in ATOMS:
            return x
        if type(x) in (list, set, deque):
            return self.session.stand_ins.get(id(x), (x, x))[1]
        return real if id(real := original(x)) in self.session.made else x

    def has_parts(self, x: Any) -> bool:
        """Whether it can be merged part by part."""
        return isinstance(x, (*CONTAINERS, tuple)) or self.is_own_object(x)

    def is_own_object(self, x: Any) -> bool:
        """Whether it is an object with attributes, which the function made."""
        if id(x) in self.session.made:
            return not isinstance(x, (*CONTAINERS, tuple, np.ndarray, Iterator)) and not is_stateless(x)
        has_attributes = type(x).__dictoffset__ or _slots(x.__class__)
        return bool(has_attributes) and not (
            self._is_outside(x)
            or is_stateless(x)
            or isinstance(x, (*CONTAINERS, tuple, *_CALLABLES, Iterator))
        )

    def _parts(self, x: Any) -> list[Any]:
        if type(x) is CellType:
            return self.before.setdefault(id(x), items_of(x))
        if isinstance(x, Tracer) or type(x) is WatchedDict:
            return []
        if type(x) is Choice:
            return list(x.options)
        if isinstance(x, tuple):
            return list(x)
        if type(x) is FunctionType:
            if type(x.__globals__) is Globals:
                return [*(x.__closure__ or ()), *(x.__defaults__ or ()), x.__kwdefaults__, vars(x)]
            is_ours = x.__module__.startswith(__name__.rpartition(".")[0]) if x.__module__ else False
            return [items_of(cell)[0] for cell in x.__closure__ or ()] if is_ours else []
        if self.session.is_own_cache(x):
            self._caches.append((x, x.cache_info().misses))
            return [x.__wrapped__]
        if isinstance(x, _CALLABLES):
            return gc.get_referents(x)
        is_holder = isinstance(x, CONTAINERS) or self.is_own_object(x)
        return [*(self._noted(x) if is_holder else ()), *self._watch(original(x), is_holder)]

    def _noted(self, holder: Any) -> list[Any]:
        items = self.before[id(holder)] = items_of(holder)
        if id(holder) in self.session.made:
            # Reading a list through a stand-in may copy it, and the changes would go to that copy.
            for item in items:
                if type(item) in (list, set, deque):
                    rebound(item, made=True)
        if isinstance(holder, (*CONTAINERS, SimpleNamespace)):
            return items
        kind = type(holder)
        if origin_of(kind, self.session.package) is not Origin.USER or issubclass(kind, UserList | Queue):
            self.foreign.update(map(id, items))
        return [*items, kind]

    def _watch(self, x: Any, is_holder: bool) -> list[Any]:
        """Keeps the state that no holder has, and gives the holders that are part of it."""
        if not watching.is_drawn_from(x):
            is_whole = is_holder and not (isinstance(x, CONTAINERS) and type(x).__dictoffset__)
            if watching.is_array_like(x) and origin_of(type(x), self.session.package) is not Origin.USER:
                is_whole = False
            if is_whole or self._is_outside(x) or not watching.may_change(x):
                return []
        self._watched.append((x, watching.hidden_state(x)))
        parts = [each for each in watching.held_inside(x) if isinstance(each, (Iterator, *CONTAINERS, tuple))]
        self.foreign.update(map(id, parts))
        return parts

    def _is_outside(self, x: Any) -> bool:
        session = self.session
        return id(x) not in session.made and (id(x) in session.stand_ins or id(x) in session.originals)

    def changes(self) -> Changes:
        now = ((key, items_of(self.met[key])) for key in self.before)
        return {key: items for key, items in now if not are_same(items, self.before[key])}

    def install(self, changes: Changes) -> None:
        for key, items in changes.items():
            refill(self.met[key], items)

    def take_back(self, changes: Changes) -> None:
        self.install({key: self.before[key] for key in changes})

    def lasting_change(self) -> str | None:
        """What has been done that can't be taken back."""
        session = self.session
        first = [*self._outside, *(items for _, items in session.probes[len(self._outside) :])]
        if session.assignments != self._assignments or not all(
            are_same(look(), items) for (look, _), items in zip(session.probes, first)
        ):
            return "changes something outside the function"
        for x, state in self._watched:
            if watching.hidden_state(x) != state:
                return f"takes from or changes a {type(x).__name__}"
        for cached, misses in self._caches:
            if cached.cache_info().misses != misses:
                return f"fills the functools.cache of '{cached.__name__}'"
        return None


_CALLABLES = (FunctionType, MethodType, BuiltinMethodType, partial)
