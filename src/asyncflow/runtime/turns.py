"""Calls take turns where one could undo another's update of a variable or a table.

A read and a later assignment are two ops, and what another call wrote between them would be lost. So once any
function does both to a resource, each call that writes it has it to itself, in order of arrival. A call that
would wait for ever fails instead.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from asyncflow.errors import Error
from asyncflow.ir import Graph, Resource
from asyncflow.ir.graph import reachable
from asyncflow.ops.registry import effects_of, graph_effects
from asyncflow.scopes import setting

T = TypeVar("T")


class Queue:
    """The first claim has the turn. Each step on the list is atomic, so it needs no lock."""

    _numbers = itertools.count()

    def __init__(self) -> None:
        # Calls join their queues in this order, so that no two wait for each other.
        self.number = next(self._numbers)
        self.is_contested = False
        self.claims: list[Claim] = []


_QUEUES: weakref.WeakKeyDictionary[Resource, Queue] = weakref.WeakKeyDictionary()
_LOCK = [threading.Lock()]
# The calls that can't end before this code does.
_CALLERS: ContextVar[tuple[Claim, ...]] = ContextVar("calls that hold a turn", default=())


def _forget_other_threads() -> None:
    _LOCK[0] = threading.Lock()
    for queue in _QUEUES.values():
        queue.claims.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


def queues_of(graph: Graph) -> list[Queue]:
    """Those of the resources that a function writes."""
    effects = graph_effects(graph)
    written = [each for each in effects.writes if isinstance(each, Resource)]
    if not written:
        return []
    read = set(effects.reads)
    overwritten: set[Resource] = {
        op.attributes["resource"]
        for each in reachable([graph])
        for op in each.ops
        if "resource" in op.attributes and op.attributes.get("combine", "set") == "set"
        if effects_of(op).writes and op.attributes["resource"] in read
    }
    with _LOCK[0]:
        shared = Queue()  # A streaming model has many variables, and little time for each call.
        queues = {_QUEUES.setdefault(each, shared if each in overwritten else Queue()) for each in written}
        for each in overwritten:
            _QUEUES[each].is_contested = True
    return sorted(queues, key=lambda queue: queue.number)


def updated(resource: Resource, update: Callable[[], T]) -> T:
    """Makes one write from outside any function."""
    queue = _QUEUES.get(resource)
    return in_turn([queue] if queue else [], False, update)


def in_turn(queues: Iterable[Queue], runs_kernels: bool, work: Callable[..., T], *arguments: Any) -> T:
    claim = Claim()
    try:
        for queue in queues:
            if queue.is_contested and not claim.join(queue):
                for wait in claim.waits(queue, blocks=True):
                    wait.result()
        if not runs_kernels:
            return work(*arguments)
        with claim.depending():
            return work(*arguments)
    finally:
        claim.leave()


class Claim:
    """One call's places in its queues."""

    __slots__ = ("_joined", "_thread", "_woken")

    def __init__(self) -> None:
        self._joined: list[Queue] = []
        self._thread = threading.get_ident()
        self._woken: Future[None] | None = None

    def join(self, queue: Queue) -> bool:
        """Whether it has the turn at once."""
        self._joined.append(queue)
        queue.claims.append(self)
        return queue.claims[0] is self

    async def take(self, queues: Iterable[Queue]) -> None:
        for queue in queues:
            if queue.is_contested and not self.join(queue):
                from asyncflow.runtime.waiting.event_loops import wait_for  # trio is slow to import.

                for wait in self.waits(queue, blocks=False):
                    await wait_for(wait)

    def waits(self, queue: Queue, blocks: bool) -> Iterator[Future[None]]:
        """What to wait for, until it has the turn."""
        if queue.claims[0] in _CALLERS.get():
            raise Error(
                "this writes a variable that another call reads and then sets. That call is waiting for this "
                "code, which is one of its kernels or reads what it emits. Make the write after that call, "
                "or update the variable only with assign_add"
            )
        if blocks and self._would_stop_a_loop(queue):
            raise Error(
                "this writes a variable that another call reads and then sets, and can't wait for that call "
                "without stopping its event loop. Use `await f.acall(...)`, or make the write after that call"
            )
        while True:
            self._woken = woken = Future[None]()
            if queue.claims[0] is self:
                return
            yield woken

    def _would_stop_a_loop(self, queue: Queue) -> bool:
        from asyncflow.runtime.waiting.event_loops import on_shared_loop  # trio is slow to import.

        ahead = list(itertools.takewhile(lambda each: each is not self, queue.claims.copy()))
        return any(each._thread == self._thread or on_shared_loop() for each in ahead)

    def depending(self) -> AbstractContextManager[None]:
        """Around code that the call may wait for."""
        return setting(_CALLERS, (*_CALLERS.get(), self)) if self._joined else nullcontext()

    def leave(self) -> None:
        """Any thread may call this, and more than once."""
        for queue in self._joined:
            claims = queue.claims
            try:
                claims.remove(self)
            except ValueError:
                continue
            for first in claims[:1]:
                if (woken := first._woken) is not None:
                    with suppress(InvalidStateError):
                        woken.set_result(None)
