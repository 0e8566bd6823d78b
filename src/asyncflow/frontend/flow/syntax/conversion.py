"""Rewrites the statements of a function as calls of a `Frame`, from `flow/statements.py`.

    while x > 1:                 def test(): return x > 1
        if x % 2:                def body():
            break                    def yes(): frame.leave(BREAK)
        x //= 2                      frame.branch(x % 2, yes, None)
                                     def rest(): nonlocal x; x //= 2
                                     frame.unless_left(rest)
                                 frame.repeat(test, body, None)

So every variable is a cell, which a `Region` can read and put back. A jump only notes where it goes, and what
follows a statement that may jump runs `unless_left`.
"""

import ast
import copy
import itertools
import sys
import warnings
from collections.abc import Iterable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

from asyncflow.frontend.flow.exits import Way
from asyncflow.frontend.flow.syntax import rewrites, sources
from asyncflow.frontend.flow.syntax.expressions import (
    FLOW,
    ITEM,
    Expressions,
    call,
    load,
    parameters,
    placed,
    unpacked,
)
from asyncflow.frontend.flow.syntax.groups import groupings_read_once
from asyncflow.frontend.flow.syntax.liveness import (
    Liveness,
    jumps_in,
    names_bound,
    names_captured,
    names_read,
    own_nodes,
)

_FRAME, _CONVERTED = "__asyncflow_frame__", "__asyncflow_converted__"
_WAYS = {ast.Return: Way.RETURN, ast.Break: Way.BREAK, ast.Continue: Way.CONTINUE}
# These look at the frame that calls them.
_INTROSPECTION = {"locals", "eval", "exec"}


def converted(code: CodeType) -> CodeType:
    """The code itself, if it can't be converted."""
    return _converted(code, code.co_filename)


@lru_cache(maxsize=1024)
def _converted(code: CodeType, file: str) -> CodeType:
    found = sources.definition_of(code)
    if found is None or _INTROSPECTION & names_read(found):
        return code
    node: Any = copy.deepcopy(found)
    if isinstance(node, ast.Lambda):
        node = placed(_function("", node.args, [placed(ast.Return(node.body), node.body)]), node)
    node.name, node.decorator_list = _CONVERTED, []
    _Function(rewrites.Matches().visit(node), set(code.co_freevars))
    outer: Any = _function("outer", parameters(*code.co_freevars), [node])
    # Its class decides how private names are spelt.
    *scopes, _ = code.co_qualname.split(".")
    classes = [name for name, after in zip(scopes, [*scopes[1:], ""]) if "<locals>" not in (name, after)]
    if classes:
        outer = ast.ClassDef(classes[-1], [], [], [outer], [], **_NO_TYPE_PARAMETERS)
    module = ast.fix_missing_locations(ast.Module([placed(outer, node)], []))
    with warnings.catch_warnings(action="ignore"):
        whole = compile(module, file, "exec", code.co_flags & sources.FUTURE_FLAGS, dont_inherit=True)
    own = next(each for each in sources.codes_in(whole) if each.co_name == _CONVERTED)
    return own.replace(co_name=code.co_name, co_qualname=code.co_qualname)


_NO_TYPE_PARAMETERS: dict[str, Any] = {"type_params": []} if sys.version_info >= (3, 12) else {}


def _function(name: str, arguments: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    return ast.FunctionDef(name, arguments, body, [], None, None, **_NO_TYPE_PARAMETERS)


def _names(names: Iterable[str]) -> ast.expr:
    """Private names are left out, as the compiler would spell them differently."""
    return ast.Constant(tuple(sorted(name for name in names if not name.startswith("__"))))  # type: ignore[arg-type]


def _keeps_its_statements(nodes: Sequence[ast.AST]) -> bool:
    """A generator can't yield from a nested function, and a `finally` runs while a jump is under way."""
    finals = (x for node in nodes for part in getattr(node, "finalbody", ()) for x in own_nodes(part))
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes) or any(
        isinstance(node, ast.Return | ast.Break | ast.Continue | ast.For | ast.While) for node in finals
    )


class _Function:
    """Converts a function in place."""

    def __init__(self, node: ast.FunctionDef, outer: set[str]) -> None:
        nodes = [each for statement in node.body for each in own_nodes(statement)]
        given = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
        self.globals = {name for each in nodes if isinstance(each, ast.Global) for name in each.names}
        shared = {name for each in nodes if isinstance(each, ast.Nonlocal) for name in each.names}
        own = (names_bound(node.body) | set(given)) - self.globals - shared
        inner = {each.arg for each in nodes if isinstance(each, ast.arg)}
        inner |= {
            x for each in nodes if isinstance(each, ast.comprehension) for x in names_bound([each.target])
        }
        self.variables = (outer | own | inner) - self.globals - {"__class__"}
        positional = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
        is_method = "__class__" in outer and positional
        self.expressions = Expressions(
            self.variables, positional[0] if is_method else None, groupings_read_once(node.body)
        )
        self.numbers = itertools.count()
        self.is_plain = _keeps_its_statements(nodes)
        private = _names(own - names_captured(node.body))

        start: list[ast.stmt] = [ast.Global(sorted(self.globals))] if self.globals else []
        start += [ast.Nonlocal(sorted(shared))] if shared else []
        if self.is_plain:
            node.body = start + self.block(node.body)
            return
        self.liveness = Liveness(body := [*node.body, placed(ast.Return(None), node)])
        walruses = [
            each for each in nodes if isinstance(each, ast.NamedExpr) and each.target.id in own | shared
        ]
        rewrites.Walruses(walruses).generic_visit(node)
        # An annotation makes a name local, even if only nested functions assign it.
        start += [
            ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(0), None, 1) for name in sorted(own)
        ]
        cells = ast.Lambda(parameters(), ast.Tuple([load(name) for name in sorted(own | shared)], ast.Load()))
        start.append(ast.Assign([ast.Name(_FRAME, ast.Store())], call(FLOW, "Frame", node, cells, private)))
        node.body = [*start, *self.block(body), ast.Return(call(_FRAME, "finish", node))]

    def block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        new: list[ast.stmt] = []
        for at, node in enumerate(statements):
            jumps, rest = not self.is_plain and jumps_in([node]), statements[at + 1 :]
            new += self.statement(node)
            if jumps:
                if rest and type(node) not in _WAYS:
                    new += self._unless_left(rest, node)
                break
        return new or [ast.Pass()]

    def _unless_left(self, statements: Sequence[ast.stmt], near: ast.stmt) -> list[ast.stmt]:
        new: list[ast.stmt] = []
        live = self.liveness.after_block[statements[0]]
        return self._calling(new, "unless_left", near, self._nested(new, statements), _names(live))

    def _calling(self, before: list[ast.stmt], name: str, near: ast.stmt, *args: ast.expr) -> list[ast.stmt]:
        return [*before, placed(ast.Expr(call(_FRAME, name, near, *args)), near)]

    def _nested(self, into: list[ast.stmt], statements: Sequence[ast.stmt], *first: ast.stmt) -> ast.expr:
        """Defines a function that runs the statements, and gives its name."""
        if not statements and not first:
            return ast.Constant(None)
        bound, name = names_bound([*first, *statements]), f"__asyncflow_{next(self.numbers)}__"
        body: list[ast.stmt] = [ast.Global(sorted(self.globals))] if self.globals else []
        body += [ast.Nonlocal(sorted(bound - self.globals))] if bound - self.globals else []
        body += [*first, *self.block(statements)]
        takes_item = bool(first) and isinstance(first[0], ast.Assign)
        into.append(placed(_function(name, parameters(*[ITEM] * takes_item), body), (*first, *statements)[0]))
        return load(name)

    def statement(self, node: ast.stmt) -> list[ast.stmt]:
        expressions = self.expressions
        if isinstance(node, ast.Global | ast.Nonlocal):
            return []
        if isinstance(node, ast.FunctionDef):
            _Function(node, self.variables)
            expressions.convert_defaults(node.args)
            return [node]
        if isinstance(node, ast.ClassDef | ast.AsyncFunctionDef):
            for method in node.body if isinstance(node, ast.ClassDef) else ():
                if isinstance(method, ast.FunctionDef):
                    _Function(method, self.variables | {"__class__"})
            return [node]
        if isinstance(node, ast.AnnAssign):
            return self.statement(placed(ast.Assign([node.target], node.value), node)) if node.value else []
        if isinstance(node, ast.Assign):
            unpacks = any(isinstance(target, ast.Tuple | ast.List) for target in node.targets)
            is_held = not unpacks or isinstance(node.value, ast.Tuple | ast.List)
            value = expressions.held(node.value) if is_held else expressions.visit(node.value)
            node.value = unpacked(value, *node.targets)
            node.targets = list(map(expressions.visit, node.targets))
            return [node]
        if isinstance(node, ast.AugAssign):
            return self._update(node)
        if isinstance(node, ast.Expr):
            node.value = expressions.held(node.value)
            return [node]
        if not self.is_plain and (new := self._control(node)) is not None:
            return new
        return [self._with_parts_converted(node)]

    def _update(self, node: ast.AugAssign) -> list[ast.stmt]:
        node.target, node.value = self.expressions.visit(node.target), self.expressions.visit(node.value)
        if isinstance(node.op, ast.Add):
            node.value = call(FLOW, "held", node.value, node.value)
        if not isinstance(node.target, ast.Name):
            node.target.value = call(FLOW, "Updated", node, node.target.value)
        if not isinstance(node.target, ast.Name) or node.target.id not in self.variables:
            return [node]
        read = call(FLOW, "read", node, placed(load(node.target.id), node))
        return [placed(ast.Assign([ast.Name(node.target.id, ast.Store())], read), node), node]

    def _control(self, node: ast.stmt) -> list[ast.stmt] | None:
        expressions, new = self.expressions, list[ast.stmt]()
        if type(node) in _WAYS:
            value = getattr(node, "value", None)
            result = [expressions.held(value) if value else ast.Constant(None)] * isinstance(node, ast.Return)
            return self._calling(new, "leave", node, ast.Constant(int(_WAYS[type(node)])), *result)
        if isinstance(node, ast.Assert) and not sys.flags.optimize:
            error = placed(ast.Call(load("AssertionError"), [node.msg] if node.msg else [], []), node)
            failed, test = (
                self._nested(new, [placed(ast.Raise(error, None), node)]),
                expressions.test(node.test),
            )
            return self._calling(new, "branch", node, test, ast.Constant(None), failed, self._live(node))
        if isinstance(node, ast.If):
            sides = self._nested(new, node.body), self._nested(new, node.orelse)
            return self._calling(new, "branch", node, expressions.test(node.test), *sides, self._live(node))
        if not isinstance(node, ast.For | ast.While):
            return None
        if isinstance(node, ast.For):
            item = unpacked(call(FLOW, "read", node, load(ITEM)), node.target)
            first = placed(ast.Assign([expressions.visit(node.target)], item), node)
            source = expressions.iterable(node.iter)
            name, body = "each", self._nested(new, node.body, first)
        else:
            is_endless = isinstance(node.test, ast.Constant) and node.test.value
            tests = [] if is_endless else [placed(ast.Return(expressions.test(node.test)), node)]
            name, source, body = "repeat", self._nested(new, [], *tests), self._nested(new, node.body)
        between = _names(self.liveness.between[node])
        return self._calling(new, name, node, source, body, self._nested(new, node.orelse), between)

    def _live(self, node: ast.stmt) -> ast.expr:
        return _names(self.liveness.after[node])

    def _with_parts_converted(self, node: Any) -> Any:
        """For `try`, `with`, `match` and the simple statements, which stay what they are."""
        may_have_left = not self.is_plain and isinstance(node, ast.Try) and jumps_in(node.body)
        for field, value in ast.iter_fields(node):
            if field == "orelse" and value and may_have_left:
                node.orelse = self._unless_left(value, node)
            elif field in ("body", "orelse", "finalbody"):
                setattr(node, field, value and self.block(value))
            elif field in ("handlers", "cases"):
                setattr(node, field, list(map(self._with_parts_converted, value)))
            elif isinstance(value, list):
                setattr(
                    node, field, [self.expressions.visit(x) if isinstance(x, ast.AST) else x for x in value]
                )
            elif isinstance(value, ast.expr):
                setattr(node, field, self.expressions.visit(value))
        if isinstance(node, ast.Match):
            node.subject = call(FLOW, "without_rows", node, node.subject)
        for handler in node.handlers if may_have_left else ():
            # An exception ends a jump that is under way, as when a `with` fails on the way out.
            handler.body[:0] = self._calling([], "leave", node, ast.Constant(int(Way.ONWARD)))
        return node
