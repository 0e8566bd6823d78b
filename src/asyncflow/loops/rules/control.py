"""Rules for checks, and for a switch between a few steps of scalar arithmetic."""

from asyncflow.ir import BOOL, INT64, Graph, Op
from asyncflow.loops.lowering import Lowering, arrays, is_chain, rule, scalar
from asyncflow.loops.views import View
from asyncflow.ops.registry import Trait, has_trait

MAX_BRANCHES = 8
MAX_BRANCH_OPS = 32
# With the elementwise ops: these can't fail, or fail only through `Lowering.require`.
_SAFE_TO_TRY = ("check", "constant", "ensure", "join", "switch")


@rule("check", always=True)
def _check(lowering: Lowering, op: Op) -> list[View]:
    lowering.require(lowering.view(op.operands[0]))
    return []


@rule("ensure", always=True)
def _ensure(lowering: Lowering, op: Op) -> View:
    lowering.require(lowering.view(op.operands[1]))
    return lowering.view(op.operands[0])


@rule("join", is_free=True, always=True)
def _join(lowering: Lowering, op: Op) -> list[View]:
    return []


def _is_scalar(op: Op) -> bool:
    return all(value.shape == () for value in arrays(op.operands + op.results))


def _is_trivial(branch: Graph) -> bool:
    is_safe = all(has_trait(op, Trait.ELEMENTWISE) or op.name in _SAFE_TO_TRY for op in branch.ops)
    is_small = sum(1 + 8 * len(op.graphs) for op in branch.ops) <= MAX_BRANCH_OPS
    return is_safe and is_small and all(map(_is_scalar, branch.ops))


def _is_scalar_switch(op: Op) -> bool:
    has_few_branches = len(op.graphs) <= MAX_BRANCHES
    return bool(op.results) and _is_scalar(op) and has_few_branches and all(map(_is_trivial, op.graphs))


@rule("switch", accepts=_is_scalar_switch, always=True)
def _switch(lowering: Lowering, op: Op) -> list[View]:
    """Computes every branch, and selects. A check counts only in the branch that is taken."""
    index, branches = lowering.cast(lowering.view(op.operands[0]), INT64), op.attributes["branches"]
    last = scalar(len(branches) - 1, INT64)
    index = lowering.apply("where", INT64, lowering.apply("less", BOOL, index, scalar(0, INT64)), last, index)
    index = lowering.apply("minimum", INT64, index, last)
    chosen: list[View] = []
    for number, branch in enumerate(branches):
        skipped = lowering.apply("not_equal", BOOL, index, scalar(number, INT64))
        values = dict(zip(branch.parameters, op.operands[1:]))
        lowering.excuses.append(skipped)
        lowering.run(branch.ops, values)
        lowering.excuses.pop()
        results = [
            lowering.view(values.get(result, result)) for result in branch.results if not is_chain(result)
        ]
        chosen = [
            lowering.apply("where", own.dtype, skipped, other, own) for other, own in zip(chosen, results)
        ] or results
    return chosen
