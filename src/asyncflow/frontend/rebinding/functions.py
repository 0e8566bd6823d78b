"""Copies of functions, whose globals, closures and defaults are rebound."""

import builtins
import functools
from collections.abc import Mapping
from types import CellType, FunctionType, ModuleType
from typing import Any

from asyncflow.frontend.holders import held_by
from asyncflow.frontend.outside import reads
from asyncflow.frontend.outside.reads import MISSING
from asyncflow.frontend.rebinding import containers, libraries, python_builtins, rules
from asyncflow.frontend.rebinding.origins import Origin
from asyncflow.frontend.rebinding.session import (
    Session,
    carried_state,
    class_of,
    is_traced,
    replaces_number,
    settled,
    unbound,
)
from asyncflow.frontend.trace.locations import CLASS_OF, REBOUND

_REPLACED = {*python_builtins.BUILTINS, "open", "print"}


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class Globals(dict[str, Any]):
    """A module's globals, rebound as they are read. Python stores assignments in the dict itself."""

    def __init__(self, real: dict[str, Any], is_users: bool, session: Session) -> None:
        super().__init__({name: value for name, value in real.items() if _is_special(name)})
        self.update({"__builtins__": _Builtins(self, real), REBOUND: is_users})
        self.update({} if session.converter is None else session.converter.names)
        self.real = real
        session.probe(lambda: [value for name, value in dict.items(self) if not _is_special(name)])
        session.at_end(lambda: self._write_back(session))

    def __missing__(self, name: str) -> Any:
        value = self.real.get(name, MISSING)
        # Each read costs every call a little, and a library's own names don't change.
        if not self[REBOUND] and value is MISSING and name in vars(builtins):
            raise KeyError(name)
        if not self[REBOUND] and (callable(value) or isinstance(value, ModuleType)):
            return rules.rebound(value)
        value = rules.seen(reads.item, self.real, name, value)
        if value is MISSING:
            raise KeyError(name)
        return value

    # These are written in terms of `__missing__`.
    get, __contains__ = Mapping.get, Mapping.__contains__  # type: ignore[assignment]

    def _write_back(self, session: Session) -> None:
        for name in [name for name in self if not _is_special(name)]:
            value, before = self.pop(name), reads.item(self.real, name)
            if is_traced(unbound(value)) and session.reads.has(reads.item, self.real, name):
                raise carried_state(name)
            session.written.add((id(self.real), name))
            session.changed(f"'{name}'", functools.partial(self._restore, name, before))
            self.real[name] = settled(value)

    def _restore(self, name: str, value: Any) -> None:
        self.real.pop(name, None) if value is MISSING else self.real.update({name: value})


class _Builtins(dict[str, Any]):
    """The body of a class doesn't ask the globals for a missing name, but it does ask the built-ins."""

    def __init__(self, scope: Globals, real: dict[str, Any]) -> None:
        super().__init__(vars(builtins))
        for name in self.keys() & {*real, *_REPLACED}:
            del self[name]
        # Python looks this one up past `__missing__`.
        self["__import__"] = rules.rebound(__import__)
        self[CLASS_OF] = lambda x: rules.rebound(class_of(x))
        self._scope = scope

    def __missing__(self, name: str) -> Any:
        if name in _REPLACED and name not in self._scope.real:
            return self.setdefault(name, rules.rebound(getattr(builtins, name)))
        return self._scope[name]


def copied(real: FunctionType, origin: Origin, session: Session) -> Any:
    is_users = origin is Origin.USER
    if id(real.__globals__) not in session.scopes:
        session.scopes[id(real.__globals__)] = Globals(real.__globals__, is_users, session)
    if is_users:
        session.codes.append(real.__code__)
        # A notebook's autoreload swaps the code and defaults of a function in place.
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if value := getattr(real, name):
                session.reads.note(reads.attribute, real, name, value)
    unseen = [cell for cell in real.__closure__ or () if id(cell) not in session.stand_ins]
    for cell in unseen:
        session.remember(cell, CellType())
    cells = [session.stand_ins[id(cell)][1] for cell in real.__closure__ or ()]
    code = session.converter.converted(real.__code__) if is_users and session.converter else real.__code__
    closure = tuple(cells[real.__code__.co_freevars.index(name)] for name in code.co_freevars)
    function = FunctionType(code, session.scopes[id(real.__globals__)], real.__name__, None, closure)
    functools.update_wrapper(function, real, updated=())
    # Before anything that it holds is rebound, as that may hold the function.
    stand_in = session.remember(real, function if is_users else libraries.library_function(real, function))
    # Python reads a function's attributes past the methods of any stand-in for a dict.
    function.__dict__ = containers.container(real.__dict__, session) if is_users else real.__dict__
    function.__defaults__ = real.__defaults__ and tuple(map(rules.rebound, real.__defaults__))
    if keywords := real.__kwdefaults__:
        see: Any = (
            functools.partial(rules.seen, reads.item, keywords) if is_users else lambda _, x: rules.rebound(x)
        )
        function.__kwdefaults__ = {name: see(name, value) for name, value in keywords.items()}
    for name, cell, own in zip(real.__code__.co_freevars, real.__closure__ or (), cells):
        if any(cell is other for other in unseen):
            _fill(own, cell, name, session)
    return stand_in


def _fill(own: CellType, real: CellType, name: str, session: Session) -> None:
    before = value = held_by(real, MISSING)
    if value is not MISSING:
        if name != "__class__":
            before = rules.seen(reads.attribute, real, "cell_contents", value)
        own.cell_contents = before
    session.probe(lambda: [held_by(own, MISSING)])

    def write_back() -> None:
        now = held_by(own, MISSING)
        if now is not before and now is not MISSING:
            if replaces_number(now, before):
                raise carried_state(name)
            session.written.add((id(real), "cell_contents"))
            session.changed(f"'{name}'", functools.partial(setattr, real, "cell_contents", value))
            real.cell_contents = settled(now)

    session.at_end(write_back)
