"""Rewrites the expressions of a function as calls of `flow/expressions.py`."""

import ast
from typing import Any

from asyncflow.frontend.flow.syntax.liveness import consumed_generator

# The global by which converted code reaches that module.
FLOW = "__asyncflow__"
ITEM, _ADD = "__asyncflow_item__", "__asyncflow_add__"

_METHODS = {"add", "count", "discard", "extend", "get", "index", "insert", "join", "pop", "remove", "sort"}
# These mean something else inside a lambda.
_BOUND_TO_SCOPE = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def placed(new: Any, old: ast.AST) -> Any:
    """Gives a new node the first line of another, which errors and ops then name."""
    new.lineno = new.end_lineno = getattr(old, "lineno", 1)
    new.col_offset = new.end_col_offset = 0
    return new


def call(owner: str, name: str, near: ast.AST, *args: ast.expr) -> ast.expr:
    function = placed(ast.Attribute(placed(load(owner), near), name, ast.Load()), near)
    return placed(ast.Call(function, list(args), []), near)  # type: ignore[no-any-return]


def parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def unpacked(value: ast.expr, *targets: ast.expr) -> ast.expr:
    """In `a, (b, *c) = value`, nothing reads the inner list before Python counts its items."""
    inner = [
        x for target in targets for x in getattr(target, "elts", ()) if isinstance(x, ast.Tuple | ast.List)
    ]
    return call(FLOW, "without_rows", value, value) if _contains((ast.Starred,), *inner) else value


def _later(body: ast.expr, *names: str) -> ast.expr:
    return placed(ast.Lambda(parameters(*names), body), body)  # type: ignore[no-any-return]


def _contains(kinds: tuple[type, ...], *nodes: ast.AST) -> bool:
    return any(isinstance(each, kinds) for node in nodes for each in ast.walk(node))


class Expressions(ast.NodeTransformer):
    def __init__(self, variables: set[str], receiver: str | None, read_once: set[ast.expr]) -> None:
        """`receiver` is the first parameter, which `super()` can't find from a nested function."""
        self.variables, self.receiver, self._groupings_read_once = variables, receiver, read_once

    def held(self, node: ast.expr) -> ast.expr:
        """For a value that is only passed on, and so may stay a `Choice`."""
        if isinstance(node, ast.Tuple | ast.List):
            node.elts = list(map(self.held, node.elts))
            return node
        if isinstance(node, ast.Dict):
            node.keys, node.values = (
                [x and self.visit(x) for x in node.keys],
                list(map(self.held, node.values)),
            )
            return node
        new: ast.expr = self.visit(node)
        match new:
            case ast.Call(ast.Attribute(ast.Name(owner), "read") as function) if owner == FLOW:
                function.attr = "held"
        return new

    def test(self, node: ast.expr) -> ast.expr:
        """For a value of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and not _contains(_BOUND_TO_SCOPE, *node.values[1:]):
            first, *others = map(self.test, node.values)
            name = "both" if isinstance(node.op, ast.And) else "either"
            return call(FLOW, name, node, first, *map(_later, others))
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return call(FLOW, "negation", node, self.test(node.operand))
        return call(FLOW, "truth", node, self.held(node))

    def iterable(self, node: ast.expr) -> ast.expr:
        """For what a `for` goes through."""
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name | ast.Attribute):
            return self.visit(node)  # type: ignore[no-any-return]
        name = node.func.id if isinstance(node.func, ast.Name) else node.func.attr
        if name not in ("enumerate", "zip", "reversed", "ndindex", "product", "groupby") and (
            name != "count" or len(node.args) > 2
        ):
            return self.visit(node)  # type: ignore[no-any-return]
        rereads = node not in self._groupings_read_once
        node.func = call(FLOW, "iterating", node, self.visit(node.func), ast.Constant(rereads))
        node.args = list(map(self.iterable, node.args))
        node.keywords = list(map(self.visit, node.keywords))
        return node

    def _read(self, node: Any) -> Any:
        return (
            call(FLOW, "read", node, node) if isinstance(getattr(node, "ctx", ast.Load()), ast.Load) else node
        )

    def visit_Name(self, node: ast.Name) -> Any:
        return self._read(node) if node.id in self.variables else node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        return self._read(self.generic_visit(node))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        inner = node.value
        if (
            isinstance(inner, ast.Subscript)
            and not isinstance(node.ctx, ast.Del)
            and _are_plain(inner.slice, node.slice)
        ):
            keys = ast.Tuple([self.visit(inner.slice), self.visit(node.slice)], ast.Load())
            node.value, node.slice = call(FLOW, "Table", node, self.visit(inner.value)), placed(keys, node)
        else:
            self.generic_visit(node)
            node.value = call(FLOW, "container", node, node.value)
        return self._read(node)

    def visit_Call(self, node: ast.Call) -> Any:
        function, generator = node.func, consumed_generator(node)
        name = function.id if isinstance(function, ast.Name) and function.id not in self.variables else None
        if name == "super" and not node.args and self.receiver is not None:
            node.args = [load("__class__"), load(self.receiver)]
            return node
        if (
            generator is not None
            and (name or isinstance(function, ast.Attribute))
            and _can_convert(generator)
        ):
            if isinstance(function, ast.Attribute) and function.attr == "extend" and len(node.args) == 1:
                added = placed(ast.Call(load(_ADD), [self.held(generator.elt)], []), generator)
                fill = _later(self._collected(generator, added), _ADD)
                return call(FLOW, "extended", node, self.visit(function.value), fill)
            if name == "next":
                item = placed(ast.List([self.held(generator.elt)], ast.Load()), node)
                found = self._clauses(generator, "first", item, ast.List([], ast.Load()))
                return self._read(call(FLOW, "taken", node, function, found, *map(self.held, node.args[1:])))
            if name not in ("any", "all"):
                node.args[0] = ast.copy_location(ast.ListComp(generator.elt, generator.generators), generator)
            elif len(node.args) == 1:
                return self._search(function, generator, name == "any")
        argument = self.held if name in ("min", "max") else self.visit
        node.args, node.keywords = list(map(argument, node.args)), list(map(self.visit, node.keywords))
        if isinstance(function, ast.Attribute):
            function.value = self.visit(function.value)
            if function.attr in _METHODS:
                function.value = call(FLOW, "container", function, function.value)
        else:
            function = self.visit(function)
        node.func = call(FLOW, "callee", node, function)
        return self._read(node)

    def visit_Starred(self, node: ast.Starred) -> Any:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            node.value = call(FLOW, "spread", node, node.value)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        if _contains(_BOUND_TO_SCOPE, *node.values[1:]):
            return self.generic_visit(node)
        first, *others = map(self.held, node.values)
        name = "and_" if isinstance(node.op, ast.And) else "or_"
        return self._read(call(FLOW, name, node, first, *map(_later, others)))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return self.test(node) if isinstance(node.op, ast.Not) else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if _contains(_BOUND_TO_SCOPE, node.body, node.orelse):
            return self.generic_visit(node)
        sides = (_later(self.held(side)) for side in (node.body, node.orelse))
        return self._read(call(FLOW, "conditional", node, self.test(node.test), *sides))

    def visit_Compare(self, node: ast.Compare) -> Any:
        names = ast.Constant(" ".join(type(operator).__name__ for operator in node.ops))
        if _contains(_BOUND_TO_SCOPE, *node.comparators[1:]):
            return self.generic_visit(node)
        left, right, *others = map(self.held, (node.left, *node.comparators))
        return self._read(call(FLOW, "compare", node, names, left, right, *map(_later, others)))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        self.generic_visit(node)
        if (
            isinstance(node.op, ast.Mod)
            and isinstance(node.left, ast.Constant)
            and type(node.left.value) is str
        ):
            node.right = call(FLOW, "formatted", node, node.left, node.right)
            return node.right
        return node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        node.value = self.held(node.value)
        return self._read(node)

    def convert_defaults(self, node: ast.arguments) -> None:
        node.defaults = list(map(self.held, node.defaults))
        node.kw_defaults = [x and self.held(x) for x in node.kw_defaults]

    def visit_Lambda(self, node: ast.Lambda) -> Any:
        self.convert_defaults(node.args)
        node.body = call(FLOW, "returned", node.body, self.held(node.body))
        return node

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        if not _can_convert(node):
            return self.generic_visit(node)
        return self._read(self._collected(node, placed(ast.List([self.held(node.elt)], ast.Load()), node)))

    def _collected(self, node: ast.ListComp | ast.GeneratorExp, part: ast.expr) -> ast.expr:
        return self._clauses(node, "collected", part, ast.List([], ast.Load()))

    def _clauses(
        self, node: ast.ListComp | ast.GeneratorExp, loop: str, body: ast.expr, skipped: ast.expr
    ) -> ast.expr:
        """Calls of `loop` around `body`. An item that an `if` leaves out gives `skipped` instead."""
        for clause in reversed(node.generators):
            if clause.ifs:
                test = self.test(_joined(ast.And(), clause.ifs))
                body = call(FLOW, "conditional", node, test, _later(body), _later(placed(skipped, node)))
            body = call(FLOW, loop, node, self.iterable(clause.iter), _for_item(clause, body))
        return body

    def _search(self, function: ast.expr, node: ast.GeneratorExp, wanted: bool) -> ast.expr:
        """`any` or `all`, which stop at the item that settles it."""
        found = self.test(node.elt if wanted else placed(ast.UnaryOp(ast.Not(), node.elt), node))
        return call(
            FLOW, "searched", node, function, self._clauses(node, "exists", found, ast.Constant(False))
        )


def _are_plain(row: ast.expr, column: ast.expr) -> bool:
    """Whether both keys can be computed before anything is indexed."""
    return not (
        _contains((ast.Slice, ast.Starred, *_BOUND_TO_SCOPE), row, column) or _contains((ast.Call,), column)
    )


def _joined(operator: ast.boolop, values: list[ast.expr]) -> ast.expr:
    return values[0] if len(values) == 1 else placed(ast.BoolOp(operator, values), values[0])


def _for_item(clause: ast.comprehension, body: ast.expr) -> ast.expr:
    """A function of one item. A comprehension over just that item unpacks it."""
    if isinstance(clause.target, ast.Name):
        return _later(body, clause.target.id)
    items = ast.Tuple([unpacked(call(FLOW, "read", body, load(ITEM)), clause.target)], ast.Load())
    single = placed(ast.ListComp(body, [ast.comprehension(clause.target, items, [], 0)]), body)
    return _later(placed(ast.Subscript(single, ast.Constant(0), ast.Load()), body), ITEM)


def _can_convert(node: ast.ListComp | ast.GeneratorExp) -> bool:
    """Not if a lambda or a generator in it may see its variable later, when Python's has moved on."""
    consumed = set(map(consumed_generator, ast.walk(node)))
    keys = {each.value for each in ast.walk(node) if isinstance(each, ast.keyword) and each.arg == "key"}
    later = (x for x in ast.walk(node.elt) if isinstance(x, ast.Lambda | ast.GeneratorExp))
    is_plain = not _contains(_BOUND_TO_SCOPE, node) and not any(x.is_async for x in node.generators)
    return is_plain and all(each in consumed or each in keys for each in later)
