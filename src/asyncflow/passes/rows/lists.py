"""Applies the rules for ragged arrays, and the ordinary rules to their items."""

from collections.abc import Sequence
from dataclasses import replace

from asyncflow.ir import Op
from asyncflow.ops.registry import Trait, definition_of
from asyncflow.passes.rows import padding  # noqa: F401  # It adds its rules.
from asyncflow.passes.rows.facts import (
    MIXES,
    Fact,
    Kind,
    Role,
    Unproved,
    varies,
)
from asyncflow.passes.rows.kernels import by_rule
from asyncflow.passes.rows.ragged import ITEM_ROLES, LIST_MAKERS, RULES, made_lists


def list_facts(op: Op, operands: Sequence[Fact]) -> list[Fact] | None:
    """None if the op is one for the ordinary rules."""
    if Trait.READS_SHAPE in (traits := definition_of(op).traits):
        return None
    if all(value.ranked for value in (*op.operands, *op.results)):
        if op.name in LIST_MAKERS and (made := made_lists(op, operands)):
            return made
        for rule in (each for kind in (op.name, *traits) for each in RULES.get(kind, ())):
            if (ruled := rule(op, *operands)) is not None:
                return [ruled]
    ragged = [fact for fact in operands if fact.kind is Kind.RAGGED]
    if not ragged:
        return None
    if any(fact.role is Role.GRID for fact in ragged):
        raise Unproved("depends on the longest row in the batch")
    if not all(fact.kind is Kind.SHARED or fact.role in ITEM_ROLES for fact in operands):
        raise Unproved("uses the place of an item among those of the whole batch")
    # Items are like rows: an op that keeps them apart keeps their rows apart.
    found = by_rule(op, [replace(x, kind=Kind.ROWS) if x.kind is Kind.RAGGED else x for x in operands])
    is_plain = all(fact.axis == 0 and not any(map(varies, fact.value.shape[1:])) for fact in found)
    if not is_plain or (Trait.VIEW in traits and operands[0] is not ragged[0]):
        raise Unproved(MIXES)
    return [Fact(fact.value, Kind.RAGGED, role=Role.ITEMS, items=ragged[0].items) for fact in found]
