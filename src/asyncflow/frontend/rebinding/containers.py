"""Stand-ins for tuples, lists, dicts, sets and deques, and for the user's subclasses of them."""

import copy
from collections import deque
from types import FunctionType
from typing import Any

from asyncflow.frontend.holders import are_same, contents_of, refilled
from asyncflow.frontend.nests import Rows
from asyncflow.frontend.outside import reads
from asyncflow.frontend.outside.states import note_state
from asyncflow.frontend.rebinding import rules
from asyncflow.frontend.rebinding.origins import Origin, origin_of
from asyncflow.frontend.rebinding.session import Session, carried_state, replaces_number, settled

KINDS: tuple[type[Any], ...] = (tuple, list, dict, set, frozenset, deque)
_BY_POSITION = (tuple.__getitem__, list.__getitem__, deque.__getitem__)


def container(real: Any, session: Session) -> Any:
    """The container itself if nothing of it needs a stand-in, and otherwise a copy. All of it is read."""
    session.remember(real, real)  # It may hold itself.
    items, kind = contents_of(real), type(real)
    changed = _rebound_items(real, items, session)
    kind = kind if kind in KINDS else rules.rebound(kind)
    needs_copy = kind is not type(real) or not are_same(items, changed)
    if type(real).__dictoffset__ and id(real) not in session.made:
        note_state(session.reads, [vars(real)])
        session.reads.pinned.add(id(real))
    if isinstance(real, tuple | frozenset):
        return getattr(kind, "_make", kind)(changed) if needs_copy else real
    seen = refilled(copy.copy(real), changed) if needs_copy else real
    if kind is not type(real):
        object.__setattr__(seen, "__class__", kind)
        if type(real).__dictoffset__ and seen is not vars(real):
            object.__setattr__(seen, "__dict__", vars(real))

    def write_back() -> None:
        now = contents_of(seen)
        if are_same(now, changed):
            return
        if id(real) not in session.made:
            session.touched.add(id(real))
            session.changed("a " + type(real).__name__, lambda: refilled(real, items))
            if Rows in map(type, now):
                refilled(real, items)
                raise carried_state(f"a {type(real).__name__} from outside")
        if isinstance(real, dict):
            for key, value in zip(changed[::2], changed[1::2]):
                if replaces_number(seen.get(key), value) and id(real) not in session.made:
                    refilled(real, items)
                    raise carried_state(str(key))
        kept = list(map(settled, now))
        if seen is not real or not are_same(kept, now):
            refilled(real, kept)

    if id(real) not in session.made:
        session.probe(lambda: contents_of(seen))
    session.at_end(write_back)
    return seen


def _rebound_items(real: Any, items: list[Any], session: Session) -> list[Any]:
    is_made, noted = id(real) in session.made, session.reads
    if not is_made and len(real) <= reads.MAX_SEPARATE_ITEMS:
        if isinstance(real, dict):
            noted.note_whole(reads.members if real else reads.length, real)
            pairs = zip(items[::2], items[1::2])
            return [x for k, v in pairs for x in (rules.rebound(k), rules.seen(reads.item, real, k, v))]
        if getattr(type(real), "__getitem__", None) in _BY_POSITION:
            noted.note_whole(reads.length, real)
            return [rules.seen(reads.item, real, at, item) for at, item in enumerate(items)]
    if not is_made:
        noted.note_whole(reads.members, real)
        if isinstance(real, dict):
            noted.note_whole(reads.dict_values, real)
    return items if set(map(type, items)) <= rules.PLAIN else [rules.rebound(x, is_made) for x in items]


def with_rebound_methods(kind: type, session: Session) -> type:
    """A subclass of the user's named tuple or dict, as a proxy wouldn't be a tuple or a dict."""
    members = {name: member for base in kind.__mro__[::-1] for name, member in vars(base).items()}
    hooked = isinstance(members["__init_subclass__"], classmethod)
    methods = {name: member for name, member in members.items() if name != "__new__"}
    own = {name: member for name, member in methods.items() if _is_users(_function_of(member), session)}
    if hooked or not own:
        return kind
    subclass = type(kind)(kind.__name__, (kind,), {"__slots__": (), "__module__": kind.__module__})
    session.remember(kind, subclass)
    for name, member in own.items():
        function = rules.rebound(_function_of(member))
        if isinstance(member, property):
            setattr(subclass, name, member.getter(function))
        else:
            setattr(subclass, name, function if isinstance(member, FunctionType) else type(member)(function))
    return subclass


def _function_of(member: Any) -> Any:
    if isinstance(member, classmethod | staticmethod):
        return member.__func__
    return member.fget if isinstance(member, property) else member


def _is_users(function: Any, session: Session) -> bool:
    return isinstance(function, FunctionType) and origin_of(function, session.package) is Origin.USER
