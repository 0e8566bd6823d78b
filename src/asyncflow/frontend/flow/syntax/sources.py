"""Finds the syntax tree of a function, and makes sure that it is what Python compiled."""

import __future__

import ast
import dis
import linecache
import os
import sys
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

Definition = ast.FunctionDef | ast.Lambda
FUTURE_FLAGS = __future__.annotations.compiler_flag
_WITH_ARGUMENT = {*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hasfree}
_OPERATORS = ("BINARY_OP", "COMPARE_OP", "IS_OP", "CONTAINS_OP", "UNARY_")


def definition_of(code: CodeType) -> Definition | None:
    """None if there is no source, or it has changed since. The tree is shared: don't change it."""
    for is_stale in (False, True):
        if is_stale:
            linecache.checkcache(code.co_filename)
        if (found := _find(code, _text_of(code.co_filename))) is not None:
            return found
    return None


def _text_of(file: str) -> str:
    if file == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1]
    return "".join(linecache.getlines(file))


def _find(code: CodeType, text: str) -> Definition | None:
    tree, compiled = _parsed(text, code.co_flags & FUTURE_FLAGS)
    twins = [
        each
        for each in compiled
        if (each.co_name, each.co_firstlineno) == (code.co_name, code.co_firstlineno)
    ]
    for node in sorted(_candidates(tree, code), key=lambda node: node.col_offset, reverse=True):
        if any(twin == code or _is_compiled_differently(twin, code, node) for twin in twins):
            return node
    return None


@lru_cache(maxsize=32)
def _parsed(text: str, flags: int) -> tuple[ast.AST, list[CodeType]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
            flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            return tree, list(codes_in(compile(tree, "", "exec", flags, dont_inherit=True)))
    except (SyntaxError, ValueError):
        return ast.Pass(), []


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def _candidates(tree: ast.AST, code: CodeType) -> Iterator[Definition]:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if min([node.lineno, *(each.lineno for each in node.decorator_list)]) == code.co_firstlineno:
                yield node
        elif (
            isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno and _lies_in(code, node.body)
        ):
            yield node


def _lies_in(code: CodeType, body: Any) -> bool:
    """Tells the lambdas of one line apart."""
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [((first, left), (last, right)) for first, last, left, right in code.co_positions() if right]
    return code.co_name == "<lambda>" and bool(spans) and all(start <= a and b <= end for a, b in spans)


def _is_compiled_differently(twin: CodeType, code: CodeType, node: Definition) -> bool:
    """pytest rewrites `assert`, and a notebook compiles each statement alone. The rest must be the same."""
    is_rewritten = any("@pytest_ar" in each.co_names for each in codes_in(code))
    if not is_rewritten and os.path.exists(code.co_filename):
        return False
    asserts = [each for each in ast.walk(node) if isinstance(each, ast.Assert)] if is_rewritten else []
    skipped = {line for each in asserts for line in range(each.lineno, (each.end_lineno or 0) + 1)}
    return _steps(twin, skipped) == _steps(code, skipped)


def _steps(code: CodeType, skipped: set[int]) -> set[Any]:
    """The names, constants and operators, each with its place."""
    return {
        (step.positions, repr(step.argval))
        for each in codes_in(code)
        for step in dis.get_instructions(each)
        if (step.opcode in _WITH_ARGUMENT or step.opname.startswith(_OPERATORS))
        and not (step.argval is None and step.opcode in dis.hasconst)
        and not isinstance(step.argval, CodeType)
        and step.positions is not None
        and step.positions.lineno not in (None, *skipped)
    }
