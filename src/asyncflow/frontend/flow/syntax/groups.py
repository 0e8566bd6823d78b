"""Which calls of `itertools.groupby` may give slices of an array for their groups.

Python's group is empty once it has been read, or once the next has been asked for. A slice never is. So
the two agree only if the loop reads each group once, on the spot, and keeps it nowhere.
"""

import ast
from collections.abc import Iterator, Sequence
from functools import cache

from asyncflow.frontend.flow.syntax.liveness import CONSUMERS, Liveness, name_called, names_bound, names_read

# Besides the built-ins. Without its module, such a name may be the user's own function.
_CONSUMERS = {
    "np.fromiter",
    "math.prod",
    "math.fsum",
    "statistics.mean",
    "statistics.fmean",
    "functools.reduce",
}
# These read an iterator only when they are read themselves.
_WRAPPERS = {"enumerate", "zip", "map", "filter", "islice"}
# A use that may read the group later, or again.
_MANY = 2


def groupings_read_once(body: Sequence[ast.stmt]) -> set[ast.expr]:
    found: set[ast.expr] = set()
    live_after = cache(lambda: Liveness(body).after)
    for node in (each for statement in body for each in ast.walk(statement)):
        if isinstance(node, ast.For):
            for grouping, name in _groupings(node.iter, node.target):
                is_replaced = any(_assigns(each, name) for each in node.body)
                later = live_after().get(node, frozenset([name])) | names_read(*node.orelse)
                if _reads(name, *node.body) < _MANY and (
                    is_replaced or name not in later or not _is_read_outside(name, node, body)
                ):
                    found.add(grouping)
        elif isinstance(node, ast.ListComp | ast.GeneratorExp):
            for at, clause in enumerate(node.generators):
                for grouping, name in _groupings(clause.iter, clause.target):
                    inside = _reads_in_clauses(name, node.generators[at + 1 :], node.elt)
                    if _reads(name, *clause.ifs) + inside < _MANY:
                        found.add(grouping)
    return found


def _groupings(source: ast.expr, target: ast.expr) -> Iterator[tuple[ast.expr, str]]:
    """Each call of `groupby` in a loop's head, with the variable that gets its groups or its pairs."""
    match name_called(source), source, target:
        case "groupby", _, ast.Name(name) | ast.Tuple(
            [_, ast.Name(name) | ast.Starred(ast.Name("_" as name))]
        ) | ast.List([_, ast.Name(name)]):
            yield source, name
        case "enumerate", ast.Call(args=[inner, *_]), ast.Tuple([_, item]):
            yield from _groupings(inner, item)
        case "zip", ast.Call(args=sources), ast.Tuple(items):
            for inner, item in zip(sources, items):
                yield from _groupings(inner, item)


def _is_read_outside(name: str, loop: ast.For, body: Sequence[ast.stmt]) -> bool:
    """A comprehension's own variable of that name doesn't count."""
    nodes = [each for statement in body for each in ast.walk(statement)]
    inside = {each for statement in loop.body for each in ast.walk(statement)}
    for node in nodes:
        if isinstance(node, ast.ListComp | ast.GeneratorExp) and name in names_bound(
            [node.generators[0].target]
        ):
            inside |= set(ast.walk(node)) - set(ast.walk(node.generators[0].iter))
    return any(isinstance(x, ast.Name) and name in names_read(x) for x in nodes if x not in inside)


def _is_item(node: ast.AST, name: str, at: int) -> bool:
    return isinstance(node, ast.Subscript) and ast.unparse(node) == f"{name}[{at}]"


def _assigns(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Assign) and name in names_bound([node])


def _reads(name: str, *nodes: ast.AST) -> int:
    """At most, on one path through these and until the name is assigned."""
    count = 0
    for node in nodes:
        if isinstance(node, ast.Name):
            count += _MANY * (node.id == name and isinstance(node.ctx, ast.Load))
        elif _is_item(node, name, 0):
            continue  # A pair's key.
        elif isinstance(node, ast.If):
            count += _reads(name, node.test) + max(_reads(name, *x) for x in (node.body, node.orelse))
        elif isinstance(node, ast.IfExp):
            count += _reads(name, node.test) + max(_reads(name, x) for x in (node.body, node.orelse))
        elif isinstance(node, ast.For):
            count += _consumed(name, node.iter) + _MANY * _reads(name, *node.body, *node.orelse)
        elif isinstance(node, ast.ListComp | ast.SetComp):
            count += _reads_in_clauses(name, node.generators, node.elt)
        elif isinstance(node, ast.Starred):
            count += _consumed(name, node.value)
        elif isinstance(node, ast.Call) and (
            name_called(node) in CONSUMERS or ast.unparse(node.func) in _CONSUMERS
        ):
            count += _reads(name, node.func, *node.keywords) + sum(_consumed(name, x) for x in node.args)
        elif isinstance(node, ast.While | ast.Lambda | ast.FunctionDef | ast.GeneratorExp | ast.DictComp):
            count += _MANY * (name in names_read(node))
        else:
            count += _reads(name, *ast.iter_child_nodes(node))
        if _assigns(node, name):
            break
    return count


def _consumed(name: str, node: ast.expr) -> int:
    """The reads in an expression that is gone through at once."""
    if isinstance(node, ast.Name):
        return int(node.id == name)
    if _is_item(node, name, 1):
        return 1
    if isinstance(node, ast.GeneratorExp):
        return _reads_in_clauses(name, node.generators, node.elt)
    if isinstance(node, ast.Call) and name_called(node) in _WRAPPERS:
        return _reads(name, *node.keywords) + sum(_consumed(name, x) for x in node.args)
    return _reads(name, node)


def _reads_in_clauses(name: str, clauses: Sequence[ast.comprehension], item: ast.expr) -> int:
    if not clauses:
        return _reads(name, item)
    first, *others = clauses
    return _consumed(name, first.iter) + _MANY * (
        _reads(name, *first.ifs) + _reads_in_clauses(name, others, item)
    )
