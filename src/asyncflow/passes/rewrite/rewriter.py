"""Copies a graph op by op, and replaces each op that ends a pattern.

Patterns are matched against the copy, so one replacement can set up the next, and one pass is enough. A
replacement only adds ops: those that it makes needless go as dead code. It is written as calls of ops, like
traced code. It must give the same result but for rounding, and fail on the same operands.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from asyncflow.ir import Attributes, Graph, Op, Value
from asyncflow.ops.builder import Builder
from asyncflow.ops.registry import RECORDER, Form, OpDef, Trait, definition_of, has_trait, plain
from asyncflow.passes.simplify import folded, without_dead_code
from asyncflow.scopes import setting


class Rewrite(NamedTuple):
    # An op, then the op that makes its first operand, and so on: each by its name or by a trait.
    pattern: tuple[str | Trait, ...]
    # (rewriter, *those ops) -> the value to stand for the first one's result, or None to leave it.
    replacement: Callable[..., Value | None]


def rewritten(graph: Graph, rewrites: Sequence[Rewrite]) -> Graph:
    """A graph, with its branches and loops, after the first rewrite that suits each op."""
    return Rewriter(graph, rewrites).finish()


class Rewriter:
    def __init__(self, graph: Graph, rewrites: Sequence[Rewrite]) -> None:
        self._graph, self._rewrites, self._builder = graph, rewrites, Builder(graph.name)
        self._makers: dict[Value, Op] = {}
        self._replaced: dict[Value, Value] = {}
        self._by_name: dict[str, list[Rewrite]] = {}

    def maker(self, value: Value, *kinds: str | Trait) -> Op | None:
        """The op that makes a value, if it is of one of these kinds."""
        op = self._makers.get(value)
        return op if op is not None and any(_is_of(op, kind) for kind in kinds) else None

    def record(self, definition: OpDef, operands: Sequence[Any], attributes: Attributes) -> Value:
        """Adds an op of a replacement, in the place and on the device of the op that it replaces."""
        value = self.unfolded(definition, *operands, **attributes)
        arrays = None if Trait.UNPACKS in definition.traits else folded(self._makers[value])
        return value if arrays is None else self._builder.constant(arrays[0])

    def unfolded(self, definition: OpDef, /, *operands: Any, **attributes: Any) -> Value:
        """`record`, which leaves the op as it is even if its operands are constants."""
        builder = self._builder
        values = [each if isinstance(each, Value) else builder.constant(plain(each)) for each in operands]
        op = builder.add(definition, values, attributes, self._current.location, self._current.device)
        self._makers[op.result] = op
        return op.result

    def finish(self) -> Graph:
        graph, replaced = self._graph, self._replaced
        with setting(RECORDER, self):
            for op in graph.ops:
                self._current = op = self._renewed(op)
                if (value := self._replacement(op)) is not None:
                    replaced[op.result] = value
                else:
                    self._builder.ops.append(op)
                    self._makers.update(dict.fromkeys(op.results, op))
        results = tuple(replaced.get(result, result) for result in graph.results)
        copy = replace(graph, ops=tuple(self._builder.ops), results=results)
        return without_dead_code(copy) if replaced else copy

    def _renewed(self, op: Op) -> Op:
        if not self._replaced.keys().isdisjoint(op.operands):
            op = replace(op, operands=tuple(self._replaced.get(value, value) for value in op.operands))
        if definition_of(op).form in (Form.SWITCH, Form.LOOP):
            op = op.with_graphs(rewritten(body, self._rewrites) for body in op.graphs)
        return op

    def _replacement(self, op: Op) -> Value | None:
        if op.name not in self._by_name:
            self._by_name[op.name] = [each for each in self._rewrites if _is_of(op, each.pattern[0])]
        for pattern, replacement in self._by_name[op.name]:
            matched = [op]
            for kind in pattern[1:]:
                if (earlier := self.maker(matched[-1].operands[0], kind)) is None:
                    break
                matched.append(earlier)
            else:
                value = replacement(self, *matched)
                # Later ops keep their types, which may name the sizes of this one's.
                if value is not None and value.type == op.result.type:
                    return value
        return None


def _is_of(op: Op, kind: str | Trait) -> bool:
    return op.name == kind if isinstance(kind, str) else has_trait(op, kind)
