"""Compiles runs of ops to native code. LLVM is loaded when the first cluster runs."""

from collections.abc import Callable, Sequence, Set
from typing import Any

from asyncflow.ir import Array, Graph, Op, Value

__all__ = ["Cluster", "fuse", "prepare"]


class Cluster:
    ops: tuple[Op, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    def run(self, inputs: Sequence[Any], poll: Callable[[], None]) -> Sequence[Array] | None:
        return None

    def describe(self) -> list[str]:
        return []


def prepare(graph: Graph) -> Graph:
    return graph


def fuse(ops: Sequence[Op], live: Set[Value], threads: int | None) -> list[Op | Cluster]:
    return list(ops)
