"""Checks of a finished trace, for Python that ran without complaint but didn't do what it would for NumPy."""

import dis
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType

import numpy as np

from asyncflow.errors import Location, TraceError
from asyncflow.frontend.nests import containers_in
from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.trace.texts import PLACEHOLDER
from asyncflow.ir import STRING, Graph, Tree


def refuse_placeholders(graph: Graph, results: Tree) -> None:
    """`f"{k}"` has to work, for logs and messages. But that text must not reach a result."""
    keys = (str(key) for each in containers_in(results) for key in each.keys)
    for text in (*keys, *_texts(graph)):
        if PLACEHOLDER in text:
            raise trace_error(
                f"'{graph.name}' uses the text {text!r}, made from a value that isn't known until it runs. "
                "Use .astype(str) and np.strings, or name the argument in @af.function(static=...)"
            )


def _texts(graph: Graph) -> Iterator[str]:
    for op in graph.ops:
        constant = op.results[0].constant if op.results else None
        if constant is not None and constant.dtype == STRING:
            yield from (item.decode(errors="replace") for item in constant.flat if b"<" in item)
        for called in op.graphs if op.name != "call" else ():
            yield from _texts(called)


def refuse_identity_tests(codes: Sequence[CodeType], has_flags: bool) -> None:
    """`has_flags`: whether a Python bool among the arguments has become a traced value."""
    for code in codes:
        found = _identity_tests(code, code.co_filename)
        if has_flags and "flag" in found:
            raise TraceError(
                f"{found['flag']}: `is` can't tell that a traced argument is True or False. "
                "Name the argument in @af.function(static=...)"
            )
        if "dtype" in found:
            raise TraceError(f"{found['dtype']}: `is` can't compare a traced dtype's type. Use ==")


def compares_variables(codes: Sequence[CodeType]) -> bool:
    """Whether the code has `a is b`."""
    return any("variables" in _identity_tests(code, code.co_filename) for code in codes)


@lru_cache(maxsize=1024)
def _identity_tests(code: CodeType, file: str) -> dict[str, Location]:
    """Where a function has `is True` ("flag"), `.type is` ("dtype") or `a is b`, as `is` has no hook."""
    found: dict[str, Location] = {}
    steps = list(dis.get_instructions(code))
    for at, step in enumerate(steps):
        if step.opname == "IS_OP":
            place = Location(file, (step.positions and step.positions.lineno) or 0)
            if type(steps[at - 1].argval) is bool:
                found.setdefault("flag", place)
            loads = "".join(each.opname for each in steps[max(at - 2, 0) : at])
            if len(re.findall("LOAD_FAST|LOAD_DEREF", loads)) > 1:
                found.setdefault("variables", place)
            names = [(each.opname, each.argval) for each in steps[max(at - 4, 0) : at - 1]]
            if ("LOAD_ATTR", "type") in names and steps[at - 1].argval in np.sctypeDict:
                found.setdefault("dtype", place)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found = _identity_tests(constant, file) | found
    return found
