"""Decides which ops of a segment run as native code, and gathers them into as few clusters as it can."""

import os
import platform
import sys
from collections.abc import Sequence, Set

from asyncflow.backends.cpu.clusters import Cluster, LoopCluster
from asyncflow.backends.cpu.halves import has_halves, is_supported_with_halves
from asyncflow.backends.cpu.launches import RULES
from asyncflow.backends.cpu.routines import sequential, trees  # noqa: F401 (these three register their rules)
from asyncflow.backends.cpu.windows import rules  # noqa: F401
from asyncflow.ir import Op, Value
from asyncflow.loops.lowering import arrays, is_known, is_plain
from asyncflow.ops.registry import Trait, has_trait

_HOST_IS_SUPPORTED = (
    os.name == "posix"
    and sys.implementation.name == "cpython"
    and sys.maxsize > 2**32
    and platform.machine().lower() in ("x86_64", "amd64", "aarch64", "arm64")
)
# NumPy gives the very same bits for these, and is about as fast when there is only one, but for float16.
_AS_GOOD_ALONE = frozenset([
    "absolute", "add", "bitwise_and", "bitwise_or", "bitwise_xor", "cast", "check", "concatenate", "divide",
    "ensure", "equal", "floor_divide", "greater", "greater_equal", "invert", "less", "less_equal",
    "logical_and", "logical_not", "logical_or", "multiply", "negative", "not_equal", "remainder", "sqrt",
    "square", "subtract", "take",
])  # fmt: skip


def fuse(ops: Sequence[Op], live: Set[Value], threads: int | None) -> list[Op | Cluster]:
    """The steps that compute `ops`, in a valid order. `live` are the values that are needed afterwards."""
    if not _HOST_IS_SUPPORTED:
        return list(ops)
    # Stage n is a cluster, then the other ops that can follow it. Each op goes in the first that it can.
    native: dict[int, list[Op]] = {}
    others: dict[int, list[Op]] = {}
    ready: dict[Value, tuple[int, bool]] = {}
    for op in ops:
        stage, after_cluster = max((ready.get(value, (-1, True)) for value in op.inputs), default=(-1, True))
        # Joins order effects, which needn't wait for a cluster.
        supported = op.name != "join" and is_supported_with_halves(op)
        stage += supported and after_cluster
        (native if supported else others).setdefault(stage, []).append(op)
        ready.update(dict.fromkeys(op.results, (stage, not supported)))

    runs: list[Op | list[Op]] = []
    for stage in sorted(native.keys() | others.keys()):
        inside, outside = _worth_compiling(native.get(stage, []))
        runs += [inside] * bool(inside) + outside + others.get(stage, [])

    steps: list[Op | Cluster] = []
    wanted = set(live)
    for run in reversed(runs):
        if isinstance(run, list):
            steps.append(
                Cluster(run, [value for op in run for value in op.results if value in wanted], threads)
            )
        else:
            steps.append(LoopCluster([run], run.results, threads) if _is_native_loop(run) else run)
        wanted.update(steps[-1].inputs)
    return steps[::-1]


def _worth_compiling(ops: list[Op]) -> tuple[list[Op], list[Op]]:
    """Leaves out the views and sizes that no native op needs, since NumPy makes those without a copy."""
    working = [op for op in ops if not _is_free(op)]
    if len(working) < 2 and all(op.name in _AS_GOOD_ALONE and not has_halves(op) for op in working):
        return [], ops
    inside, computed = set(working), {result for op in working for result in op.results}
    for op in ops:
        # A view of a result stays with it, which may save a copy. A broadcast would add one.
        if has_trait(op, Trait.VIEW) and op.name != "broadcast_to" and op.operands[0] in computed:
            inside.add(op)
            computed.add(op.result)
    needed: set[Value] = set()
    for op in reversed(ops):
        if op in inside or not needed.isdisjoint(op.results):
            inside.add(op)
            needed.update(op.operands)
    return [op for op in ops if op in inside], [op for op in ops if op not in inside]


def _is_free(op: Op) -> bool:
    return RULES[op.name].is_free or (not RULES[op.name].always and is_known(op.results[0]))


def _is_native_loop(op: Op) -> bool:
    """Whether this is a loop of supported ops, whose state keeps its shapes."""
    if op.name != "loop" or op.waits:
        return False
    body, carried = op.attributes["body"], op.attributes["carried"]
    values = (*op.operands, *op.results, *body.parameters, *body.results)
    if arrays(op.results[carried:]) != list(op.results[carried:]):
        return False
    if not all(is_plain(value) and 0 not in value.shape for value in arrays(values)):
        return False
    steady = all(
        result.type == operand.type for result, operand in zip(op.results[:carried], op.operands[1:])
    )
    return steady and RULES.supports_all(body)
