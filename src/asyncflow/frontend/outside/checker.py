"""Compiles a trace's reads into the test that each call makes.

The test is straight-line Python, a line for each read, which is several times quicker than a loop over
them. Its source holds only numbered names: owners, keys and values are its globals, and attribute names are
put into the finished code object.

An object is expected to be the very one that was read, unless its place is volatile. Then any object of its
class will do, and the reads of the old one are made of the new.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asyncflow.frontend.outside import reads
from asyncflow.frontend.outside.reads import MISSING, Input, Read, Reads
from asyncflow.ir import Array

# (a call's arrays, its static arguments by name) -> those arrays and the inputs' values; or None if the trace
# no longer holds.
Checker = Callable[..., list[Array] | None]
# Up to this size it is quicker to copy an array's bytes than to borrow them.
_MAX_COPIED_BYTES = 8192


def checker(noted: Reads, inputs: Sequence[Input]) -> Checker:
    source = _Source(noted)
    for read in noted.all:
        source.check(read)
    return source.compiled(inputs)


def values_as_read(inputs: Sequence[Input]) -> list[Array]:
    """For the call that made the trace, whatever has happened since."""
    found = [np.asarray(x.source.value if isinstance(x.source, Read) else x.source) for x in inputs]
    return [array.T if each.transposed else array for array, each in zip(found, inputs)]


def _has_bytes(array: Array, before: bytes) -> bool:
    return before.startswith(array.data) if array.flags.c_contiguous else array.tobytes() == before


_HELPERS = {"same": reads.same, "is_": operator.is_, "asarray": np.asarray, "has_bytes": _has_bytes}


class _Source:
    def __init__(self, noted: Reads) -> None:
        self._noted = noted
        self._lines: list[str] = []
        self._scope: dict[str, Any] = dict(_HELPERS)
        self._attributes: dict[str, str] = {}
        self._numbers = {each.source for each in noted.inputs if isinstance(each.source, Read)}
        # By id: the local variable that holds a number's read, or an object that may have been replaced.
        self._locals: dict[int, str] = {}
        self._replaced: list[str] = []
        self._fixed: set[int] = set()

    def _constant(self, value: Any) -> str:
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def _name(self, value: Any) -> str:
        return self._locals.get(id(value)) or self._constant(value)

    def _require(self, failure: str) -> None:
        self._lines.append(f"if {failure}: return None")

    def _fetched(self, read: Read) -> str:
        fetch, owner, kind = read.fetch, self._name(read.owner), type(read.owner)
        if fetch is reads.static_argument:
            return f"(statics or {owner})[{self._constant(read.key)}]"
        if read.value is not MISSING:
            if fetch is reads.item and (kind is dict or not issubclass(kind, dict)):
                return f"{owner}[{self._constant(read.key)}]"
            if fetch is reads.attribute or fetch is reads.method:
                self._attributes[name := f"a{len(self._attributes)}"] = sys.intern(str(read.key))
                return f"{owner}.{name}" + ".__func__" * (fetch is reads.method)
            if fetch is reads.length:
                return f"len({owner})"
        return f"{self._constant(fetch)}({owner}, {self._constant(read.key)})"

    def check(self, read: Read) -> None:
        value, is_fixed = read.value, id(read.owner) not in self._locals
        if read.fetch is reads.array_type:
            array, (shape, dtype) = self._name(read.owner), map(self._constant, value)
            if not is_fixed or read.owner.nbytes > reads.MAX_COMPARED_BYTES or self._is_input(read.owner):
                self._require(f"{array}.shape != {shape} or {array}.dtype != {dtype}")
        elif read.fetch is reads.contents and type(value) is bytes:
            array, before = self._name(read.owner), self._constant(value)
            is_large = len(value) > _MAX_COPIED_BYTES and read.owner.dtype.kind in "biufc"
            self._require(
                f"not has_bytes({array}, {before})" if is_large else f"{array}.tobytes() != {before}"
            )
        elif read.fetch is reads.item and value is MISSING and type(read.owner) is dict:
            self._require(f"{self._constant(read.key)} in {self._name(read.owner)}")
        elif type(value) is reads.Snapshot:
            differs = f"not same({self._fetched(read)}, {self._constant(value)})"
            self._require(self._unless_identical(read) + differs)
        elif read in self._numbers:
            self._assign(read, read)
        elif id(value) in self._locals:
            self._require(f"{self._fetched(read)} is not {self._locals[id(value)]}")
        elif self._may_be_replaced(read):
            self._assign(read, value)
            if not isinstance(value, np.ndarray | tuple):
                self._replaced.append(self._locals[id(value)])
        else:
            self._fixed.add(id(value))
            if not (is_fixed and isinstance(read.owner, tuple) and read.fetch in (reads.item, reads.length)):
                now, before = self._fetched(read), self._constant(value)
                self._require(f"{now} is not {before} and not same({now}, {before})")

    def _unless_identical(self, read: Read) -> str:
        """A library's settings are many small containers, whose items are quicker to compare in place."""
        is_plain = type(read.owner) in (dict, list, set)
        if not is_plain or read.fetch not in (reads.members, reads.dict_values):
            return ""
        owner, before = self._name(read.owner), self._constant(read.value)
        items = owner + ".values()" * (read.fetch is reads.dict_values)
        return f"(len({owner}) != {len(read.value)} or not all(map(is_, {items}, {before}))) and "

    def _is_input(self, array: Array) -> bool:
        return any(each.source is array for each in self._noted.inputs)

    def _may_be_replaced(self, read: Read) -> bool:
        noted, identity = self._noted, id(read.value)
        is_volatile = read.path in noted.treatment.volatile or read.fetch is reads.static_argument
        is_free = identity not in noted.pinned and identity not in self._fixed
        return is_volatile and is_free and identity in noted.replaceable

    def _assign(self, read: Read, known_as: Any) -> None:
        name = f"v{len(self._locals)}"
        self._require(f"type({name} := {self._fetched(read)}) is not {self._constant(type(read.value))}")
        self._locals[id(known_as)] = name

    def _value(self, given: Input) -> str:
        name = self._name(given.source)
        if type(given.source) is np.ndarray:
            return f"{name}.T" if given.transposed else name
        # With the dtype, an int that has outgrown 64 bits fails the test.
        return f"asarray({name}, {self._constant(given.parameter.dtype)})" + ".T" * given.transposed

    def compiled(self, inputs: Sequence[Input]) -> Checker:
        # The function may have told objects apart with `is`.
        if self._replaced:
            identities = f"{{{', '.join(f'id({name})' for name in self._replaced)}}}"
            self._require(f"len({identities} - {self._constant(self._fixed)}) != {len(self._replaced)}")
        body = "".join(f"        {line}\n" for line in self._lines)
        values = ", ".join(map(self._value, inputs))
        result = f"[*arrays, {values}]" if inputs else "arrays"
        text = f"def check(arrays=(), statics=None):\n    try:\n{body}        return {result}\n"
        exec(f"{text}    except Exception:\n        return None", self._scope)
        check = self._scope.pop("check")
        names = tuple(self._attributes.get(name, name) for name in check.__code__.co_names)
        check.__code__ = check.__code__.replace(co_names=names)
        return check  # type: ignore[no-any-return]
