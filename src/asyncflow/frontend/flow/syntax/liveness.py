"""Which of a function's variables may still be read, at each statement. The others needn't be merged.

It goes backwards through the syntax tree: a read makes a name live, and an assignment that is sure to happen
ends that. A jump takes the names of its target. Whatever is in doubt counts as live, which only costs a slot;
a name wrongly taken for dead would keep its old value.
"""

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Names = frozenset[str]
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# These use up a generator at once.
CONSUMERS = {"sum", "min", "max", "list", "sorted", "tuple", "any", "all", "next", "join", "extend"}


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """It and its parts, without the bodies of the functions and classes that it defines."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not (
            isinstance(node, _SCOPES) and child in (node.body if type(node.body) is list else [node.body])
        ):
            yield from own_nodes(child)


def names_read(*nodes: ast.AST | None) -> Names:
    parts = [each for node in nodes if node is not None for each in ast.walk(node)]
    updated = [each.target for each in parts if isinstance(each, ast.AugAssign)]
    return frozenset(
        each.id
        for each in parts
        if isinstance(each, ast.Name) and (not isinstance(each.ctx, ast.Store) or each in updated)
    )


def names_bound(statements: Sequence[ast.AST]) -> set[str]:
    """What these assign to in their own scope."""
    nodes = [node for statement in statements for node in own_nodes(statement)]
    inner = {x for node in nodes if isinstance(node, ast.comprehension) for x in ast.walk(node.target)}
    found: set[str | None] = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load) and node not in inner:
            found.add(node.id)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        else:  # A function, a class, an exception or a part of a pattern.
            found.add(getattr(node, "name", None) or getattr(node, "rest", None))
    return {name for name in found if name is not None}


def name_called(node: ast.AST) -> str | None:
    """The `f` of `f(...)` or of `x.f(...)`."""
    function = node.func if isinstance(node, ast.Call) else None
    return function.id if isinstance(function, ast.Name) else getattr(function, "attr", None)


def consumed_generator(node: ast.AST) -> ast.GeneratorExp | None:
    """The argument in `sum(x for ...)` and the like."""
    if not isinstance(node, ast.Call) or not node.args or not isinstance(node.args[0], ast.GeneratorExp):
        return None
    name, is_method = name_called(node), isinstance(node.func, ast.Attribute)
    return node.args[0] if name in CONSUMERS and is_method == (name in ("join", "extend")) else None


def names_captured(statements: Sequence[ast.stmt]) -> set[str]:
    """Those that a nested function or a generator may use at any time, or a `finally` after a `return`."""
    nodes = [node for statement in statements for node in own_nodes(statement)]
    consumed = set(map(consumed_generator, nodes))
    found = set(names_read(*(each for node in nodes for each in getattr(node, "finalbody", ()))))
    for node in nodes:
        if isinstance(node, (*_SCOPES, ast.GeneratorExp)) and node not in consumed:
            shared = {
                name for each in ast.walk(node) if isinstance(each, ast.Nonlocal) for name in each.names
            }
            own = set()
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                own = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
                own |= names_bound(node.body) if isinstance(node.body, list) else set()
            found |= (names_read(node) - own) | shared
    return found


def jumps_in(statements: Sequence[ast.AST]) -> set[type]:
    """Which of `return`, `break` and `continue` can leave these statements."""
    found: set[type] = set()
    for node in statements:
        if isinstance(node, ast.Return | ast.Break | ast.Continue):
            found.add(type(node))
        elif isinstance(node, ast.For | ast.While):
            found |= (jumps_in(node.body) & {ast.Return}) | jumps_in(node.orelse)
        elif not isinstance(node, (*_SCOPES, ast.expr)):
            found |= jumps_in(list(ast.iter_child_nodes(node)))
    return found


class _Targets(NamedTuple):
    """What is live where `break` and `continue` go, and where an exception may."""

    broken: Names = frozenset()
    continued: Names = frozenset()
    caught: Names = frozenset()


class Liveness:
    def __init__(self, body: Sequence[ast.stmt]) -> None:
        # For each statement: what is live wherever it, or it with the rest of its block, may lead.
        self.after: dict[ast.stmt, Names] = {}
        self.after_block: dict[ast.stmt, Names] = {}
        # For each loop: what is live between its iterations.
        self.between: dict[ast.stmt, Names] = {}
        self._block(body, frozenset(), _Targets())

    def _block(self, body: Sequence[ast.stmt], live: Names, targets: _Targets) -> Names:
        end, jumps = live | targets.caught, set[type]()

        def at_targets(kinds: set[type]) -> Names:
            places = {ast.Break: targets.broken, ast.Continue: targets.continued}
            return targets.caught.union(*(names for kind, names in places.items() if kind in kinds))

        for node in reversed(body):
            jumps |= (own := jumps_in([node]))
            self.after[node], self.after_block[node] = live | at_targets(own), end | at_targets(jumps)
            live = self._statement(node, live | targets.caught, targets)
        return live

    def _statement(self, node: ast.stmt, live: Names, targets: _Targets) -> Names:
        if isinstance(node, ast.If):
            return names_read(node.test).union(
                *(self._block(x, live, targets) for x in (node.body, node.orelse))
            )
        if isinstance(node, ast.For | ast.While):
            return self._loop(node, live, targets)
        if isinstance(node, ast.Break | ast.Continue):
            return targets.broken if isinstance(node, ast.Break) else targets.continued
        if isinstance(node, ast.Return | ast.Raise):
            return names_read(node)
        if isinstance(node, ast.Try | ast.TryStar | ast.With | ast.Match):
            # Its other parts, or what follows it, may come next at any point.
            body = getattr(node, "body", [])
            caught = self.after[node] | names_read(*(x for x in ast.iter_child_nodes(node) if x not in body))
            parts = (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ()))
            blocks = [getattr(part, field, []) for part in parts for field in ("body", "orelse", "finalbody")]
            return caught.union(*(self._block(x, caught, targets._replace(caught=caught)) for x in blocks))
        return (live - _surely_bound(*getattr(node, "targets", ()))) | names_read(node)

    def _loop(self, node: ast.For | ast.While, live: Names, targets: _Targets) -> Names:
        head = self._block(node.orelse, live, targets) | names_read(getattr(node, "test", None))
        bound = _surely_bound(node.target) if isinstance(node, ast.For) else frozenset()
        head |= names_read(getattr(node, "target", None))
        # One round is enough: what it adds is read before it is assigned, whatever else is live.
        head |= self._block(node.body, head, _Targets(live, head, targets.caught)) - bound
        self._block(node.body, head, _Targets(live, head, targets.caught))
        self.between[node] = head | self.after[node]
        return head | names_read(getattr(node, "iter", None))


def _surely_bound(*targets: ast.expr) -> Names:
    names = (each for target in targets for each in ast.walk(target) if isinstance(each, ast.Name))
    inner = any(isinstance(each, _COMPREHENSIONS) for target in targets for each in ast.walk(target))
    return frozenset(each.id for each in names if isinstance(each.ctx, ast.Store) and not inner)
