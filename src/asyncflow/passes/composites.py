"""Composites: functions that say which named op they implement, so that a back end may replace them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from asyncflow.errors import Error
from asyncflow.ir import Graph, Type, Value
from asyncflow.ir.types import conflicts
from asyncflow.ops.builder import RULE_ERRORS
from asyncflow.ops.flow.control import call

# The attributes of a composite's graph: the op's name, and its settings as (name, value) pairs.
IMPLEMENTS = "implements"
SETTINGS = "with"

# (the arguments' types, the settings, the device) -> a function to run instead, or None to decline.
Replacement = Callable[[Sequence[Type], Mapping[str, Any], str | None], Graph | None]

_REPLACEMENTS: dict[str, list[Replacement]] = {}


def register(name: str, replacement: Replacement) -> Callable[[], None]:
    """Offers a replacement for functions that are lowered from now on. Returns what withdraws it."""
    _REPLACEMENTS.setdefault(name, []).append(replacement)
    return lambda: _REPLACEMENTS[name].remove(replacement)


def implementation(function: Graph, arguments: Sequence[Value], device: str | None) -> Graph:
    """What to run for a call of `function`: the newest replacement that accepts it, or else itself."""
    name, settings = function.attributes.get(IMPLEMENTS), function.attributes.get(SETTINGS, ())
    if not isinstance(name, str) or name not in _REPLACEMENTS or not _are_settings(settings):
        return function
    for replacement in reversed(_REPLACEMENTS[name]):
        found = replacement([argument.type for argument in arguments], dict(settings), device)
        if found is not None:
            return _checked(name, found, function, arguments)
    return function


def _are_settings(settings: Any) -> bool:
    """A file may hold anything under that name."""
    return isinstance(settings, tuple) and all(
        isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str) for pair in settings
    )


def _checked(name: str, found: Graph, function: Graph, arguments: Sequence[Value]) -> Graph:
    try:
        wanted = call.infer(*arguments, function=function)
    except RULE_ERRORS:
        return function  # The call doesn't fit its arguments, and fails if it runs.
    given = call.infer(*arguments, function=found)
    if len(given) != len(wanted) or any(map(conflicts, given, wanted)):
        shown = [", ".join(map(str, types)) for types in (given, wanted)]
        raise Error(f"the replacement for '{name}' returns ({shown[0]}), but the op returns ({shown[1]})")
    return found
