"""A value that a traced branch or loop chose among some that no one traced value can stand for.

It may be assigned, returned, tested and compared. Any other use needs one option: the call then checks that
it isn't None or unassigned, and if several options remain, that use is an error.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from asyncflow import ops
from asyncflow.errors import Location
from asyncflow.frontend import control, nests
from asyncflow.frontend.numpy.dispatch import as_common, hook
from asyncflow.frontend.trace.aliasing import make_rivals, sharing
from asyncflow.frontend.trace.locations import current_location, trace_error
from asyncflow.frontend.trace.tracer import Tracer, is_weak, type_of, weakened
from asyncflow.frontend.varying import columns
from asyncflow.frontend.varying.lists import TracedList


class _Marker:
    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return self._name


# What an empty cell holds; and a value that nothing will read on this side.
UNBOUND: Any = _Marker("unassigned")
UNUSED: Any = _Marker("unused")
ONE_FORM = (
    "Give it one form and dtype on every path; or if that value is an argument that is an option, name it in "
    "@af.function(static=...)"
)


class _Unusable:
    def refusal(self) -> Exception:
        raise NotImplementedError

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.refusal()

    __bool__ = __eq__ = __array__ = __iter__ = __len__ = __index__ = __float__ = __hash__ = _refuse
    __getitem__ = __call__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __truediv__ = __rtruediv__ = __neg__ = _refuse


class Conflict(_Unusable):
    """A variable that couldn't be merged, which matters only if it is read."""

    def __init__(self, why: str) -> None:
        self.why = why

    def refusal(self) -> Exception:
        return trace_error(self.why)


@hook("choice")
@dataclass(frozen=True, eq=False)
class Choice(_Unusable):
    index: Any
    options: tuple[Any, ...]
    # The options that only a loop which never ran would leave.
    unlikely: frozenset[int] = frozenset()
    name: str = "this value"
    location: Location | None = field(default_factory=current_location)

    def __post_init__(self) -> None:
        columns.require_conversion()

    def refusal(self) -> Exception:
        return trace_error(
            f"{self.name} is {' or '.join(map(describe, self.options))}, depending on a traced value at "
            f"{self.location}. {ONE_FORM}"
        )

    def without(self, dropped: set[int]) -> Any:
        """The call fails here if it is one of these."""
        kept = [at for at in range(len(self.options)) if at not in dropped]
        if not kept or not dropped:
            return self
        for at in sorted(dropped):
            why = f"the loop at {self.location} never ran, so " * (at in self.unlikely)
            error = "UnboundLocalError" if self.options[at] is UNBOUND else "TypeError"
            ops.check(
                self.index != at, message=f"{error}: {why}{self.name} is {describe(self.options[at])} here"
            )
        if len(kept) == 1:
            return self.options[kept[0]]
        index = weakened(
            ops.take([kept.index(at) if at in kept else 0 for at in range(kept[-1] + 1)], self.index, axis=0)
        )
        return Choice(index, tuple(self.options[at] for at in kept), frozenset(), self.name, self.location)

    def is_assigned(self) -> Any:
        places = [at for at, option in enumerate(self.options) if option is UNBOUND]
        return self.index != places[0] if places else True

    def resolved(self) -> Any:
        one = self.without({at for at, option in enumerate(self.options) if option is None})
        return one._as_array() if type(one) is Choice else one

    def _as_array(self) -> Any:
        """Arrays may differ in rank; and an empty one, or a list of numbers, takes on the others' dtype."""
        full = [x for x in self.options if not _is_empty(x)]
        kinds = [x for option in full for x in (option if _are_numbers(option) else [option])]
        if all(type(x) is list for x in full) or not all(map(columns.is_data, kinds)):
            raise self.refusal()
        try:
            dtype = columns.common_dtype((columns.item_dtype(x), is_weak(x)) for x in kinds)
        except columns.Mismatch:
            raise self.refusal() from None
        like = (0, *(size if type(size) is int else 0 for size in getattr(full[0], "shape", ())[1:]))
        sides = [
            partial(ops.broadcast_to, dtype.type(0), *like) if _is_empty(x) else partial(as_common, x, dtype)
            for x in self.options
        ]
        result = control.switch(self.index, sides)
        make_rivals(result, (root for x in full if isinstance(x, Tracer) for root in sharing(x)))
        return result


def _are_numbers(x: Any) -> bool:
    return type(x) is list and all(type(item) in (int, float) for item in x)


def _is_empty(x: Any) -> bool:
    return not x if type(x) is list else columns.is_data(x) and 0 in (type_of(x).shape or ())  # type: ignore[union-attr]


def describe(x: Any) -> str:
    if type(x) is TracedList or nests.has_rows(x):
        return "a list"
    if callable(x) and hasattr(x, "__name__"):
        return str(x.__name__)
    return str(type_of(x)) if isinstance(x, Tracer) else nests.describe(x)
