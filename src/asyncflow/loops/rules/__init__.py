"""How each family of ops is lowered. A back end gets these, and adds its own, from `rules_for`."""

from collections.abc import Mapping

from asyncflow.loops.lowering import SHARED_RULES, RuleTable
from asyncflow.loops.rules import control, indexing, padding, products, quantised, reductions, windows  # noqa: F401 (they register)
from asyncflow.loops.rules.elementwise import elementwise_rule


def rules_for(arithmetic: Mapping[str, str]) -> RuleTable:
    """`arithmetic` has each elementwise op that a renderer can write, and the kinds of dtype for which."""
    return RuleTable({name: elementwise_rule(kinds) for name, kinds in arithmetic.items()} | SHARED_RULES)
