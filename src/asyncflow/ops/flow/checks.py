"""Ops that exist to fail: checks of a whole call or of one value, and stand-ins for ops that misfit."""

from typing import Any, NoReturn

import numpy as np

from asyncflow.ir import BOOL, CHAIN, STRING, Array, ChainType, Op, TensorType, Type, Value
from asyncflow.ir.types import loosened
from asyncflow.ops.registry import CHECKS, Effects, Trait, define
from asyncflow.ops.rules import require

MAX_REPORTED_STRINGS = 3


def _ensure_type(x: Value, condition: Value, *, message: str) -> TensorType:
    require(condition.dtype == BOOL, f"the condition must be bool, not {condition.type}")
    return x.tensor


def _ensure(x: Array, condition: Array, *, message: str) -> Array:
    if not np.asarray(condition).all():
        raise ValueError(message)
    return x


def _ensure_rows(op: Op, index: int, axis: int) -> int | None:
    """A condition's rows are those of `x` where their sizes are the same."""
    same = op.operands[index].shape[: axis + 1] == op.result.shape[: axis + 1]
    return axis if same else None


# `x`, or a failure unless the condition is true everywhere. Unlike `check`, it is pure: it fails only what
# depends on it, and doesn't run if nothing does.
ensure = define(
    "ensure",
    _ensure_type,
    _ensure,
    sizes=lambda x, condition, *, message: x.sizes,
    rows=_ensure_rows,
    gradient=lambda g, result, x, condition, *, message: g,
    traits=Trait.ALIAS,
)


def _checking(**attributes: Any) -> Effects:
    return Effects(reads=(CHECKS,))


def _report_type(condition: Value, *details: Value) -> ChainType:
    require(condition.dtype == BOOL, f"the condition must be bool, not {condition.type}")
    require(all(detail.dtype == STRING for detail in details), "the details must be strings")
    return CHAIN


def _report(condition: Array, *details: Array) -> None:
    if not np.asarray(condition).all():
        texts = (text for detail in details for text in np.ravel(detail)[:MAX_REPORTED_STRINGS])
        raise AssertionError(b" ".join(texts).decode("utf-8", "replace"))


# `check`, with a message that is computed at run time.
check_reporting = define("check_reporting", _report_type, _report, effects=_checking, traits=Trait.CHECK)


def _check_type(condition: Value, *, message: str) -> ChainType:
    require(condition.dtype == BOOL, f"a check takes booleans, not {condition.type}")
    return CHAIN


def _check(condition: Array, *, message: str) -> None:
    if not np.all(condition):
        raise AssertionError(message)


check = define("check", _check_type, _check, effects=_checking, traits=Trait.CHECK)


# The attribute of a trace's function that has a call raise a failed check sooner than a failed result.
CHECKS_FIRST = "checks_first"


def _fail_types(*operands: Value, message: str, results: tuple[Type, ...], op: str) -> list[Type]:
    return [loosened(type) for type in results]


def _fail(*operands: Any, message: str, results: tuple[Type, ...], op: str) -> NoReturn:
    raise ValueError(message)


# Stands in for an op, named by `op`, that turns out not to fit its operands once their sizes are known.
# It fails only if it runs.
fail = define("fail", _fail_types, _fail, multiple=True, traits=Trait.ONLY_WAITS)
