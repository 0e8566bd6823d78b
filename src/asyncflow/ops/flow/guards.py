"""Checks that belong to one value, or that say more than a fixed message."""

import numpy as np

from asyncflow.ir import BOOL, CHAIN, STRING, Array, ChainType, Op, TensorType, Value
from asyncflow.ops.registry import CHECKS, Effects, define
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
)


def _report_type(condition: Value, *details: Value) -> ChainType:
    require(condition.dtype == BOOL, f"the condition must be bool, not {condition.type}")
    require(all(detail.dtype == STRING for detail in details), "the details must be strings")
    return CHAIN


def _report(condition: Array, *details: Array) -> None:
    if not np.asarray(condition).all():
        texts = (text for detail in details for text in np.ravel(detail)[:MAX_REPORTED_STRINGS])
        raise AssertionError(b" ".join(texts).decode("utf-8", "replace"))


# `check`, with a message that is computed at run time.
check_reporting = define("check_reporting", _report_type, _report, effects=lambda: Effects(reads=(CHECKS,)))
