"""Says `match` and `:=` in terms that the rest of the conversion knows."""

import ast
from collections.abc import Collection
from typing import Any

from asyncflow.frontend.flow.syntax.expressions import FLOW, call, load, parameters, placed


class Matches(ast.NodeTransformer):
    """Makes an `if` of each `match` whose patterns are only values."""

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        return node

    def visit_Match(self, node: ast.Match) -> Any:
        self.generic_visit(node)
        name = f"_subject_of_line_{node.lineno}"
        chain: list[ast.stmt] = []
        for case in reversed(node.cases):
            if (test := _test_for(case.pattern, name)) is None:
                return node
            test = test if case.guard is None else placed(ast.BoolOp(ast.And(), [test, case.guard]), test)
            chain = [placed(ast.If(test, case.body, chain), case.pattern)]
        return [placed(ast.Assign([ast.Name(name, ast.Store())], node.subject), node), *chain]


def _test_for(pattern: ast.pattern, name: str) -> ast.expr | None:
    test: ast.expr
    match pattern:
        case ast.MatchValue(value):
            test = ast.Compare(placed(load(name), pattern), [ast.Eq()], [value])
        case ast.MatchSingleton(constant):
            test = ast.Compare(
                placed(load(name), pattern), [ast.Is()], [placed(ast.Constant(constant), pattern)]
            )
        case ast.MatchAs(None, None):
            test = ast.Constant(True)
        case ast.MatchOr(patterns) if all(tests := [_test_for(each, name) for each in patterns]):
            test = ast.BoolOp(ast.Or(), [each for each in tests if each])
        case _:
            return None
    return placed(test, pattern)  # type: ignore[no-any-return]


class Walruses(ast.NodeTransformer):
    """Makes these `:=` assign to their variables' cells, so that they can move into lambdas."""

    def __init__(self, own: Collection[ast.NamedExpr]) -> None:
        self.own = own

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.generic_visit(node)
        if node not in self.own:
            return node
        cell = placed(ast.Lambda(parameters(), placed(load(node.target.id), node)), node)
        return call(FLOW, "assigned", node, cell, node.value)
