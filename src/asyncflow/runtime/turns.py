"""Calls take turns where one could undo another's update of a variable or a table.

A read and a later assignment are two ops, and what another call wrote between them would be lost. So a call
that does both never runs beside another that writes the same resource. A call gets all its resources at once,
and holds none while it waits.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from asyncflow import ops
from asyncflow.errors import Error
from asyncflow.ir import Graph, Resource
from asyncflow.ir.graph import once_per_graph, reachable
from asyncflow.ops.registry import effects_of, graph_effects
from asyncflow.runtime.outlet import Outlet
from asyncflow.scopes import setting

T = TypeVar("T")

# The calls that this code is a kernel of.
_CALLERS: ContextVar[tuple[Claim, ...]] = ContextVar("callers", default=())
_STUCK = (
    "this writes a variable that another call is updating, and that call can't end first: this is one of its "
    "kernels, or would stop its event loop. Make the write after that call, or in a function that you call "
    "with `await f.acall(...)`; or update the variable only with assign_add"
)


class Access(NamedTuple):
    writes: frozenset[Resource]
    # Those that it reads and also sets.
    overwrites: frozenset[Resource] = frozenset()

    def clashes(self, other: Access) -> bool:
        return not (self.overwrites.isdisjoint(other.writes) and other.overwrites.isdisjoint(self.writes))


@once_per_graph
def access_of(graph: Graph) -> Access | None:
    """None for a function that writes no variable or table."""
    effects = graph_effects(graph)
    writes = frozenset(each for each in effects.writes if isinstance(each, Resource))
    if not writes:
        return None
    all_ops = [op for each in reachable([graph]) for op in each.ops]
    sets = [
        op for op in all_ops if op.attributes.get("combine", "set") == "set" and "resource" in op.attributes
    ]
    assigned = {op.attributes["resource"] for op in sets if effects_of(op).writes}
    computed = {op.attributes["resource"] for op in sets if any(x.constant is None for x in op.operands)}
    # A flag that a loop polls, and that the function only resets, is there for another call to raise.
    loops = [effects_of(op) for op in all_ops if op.name == ops.loop.name]
    flags = {each for loop in loops for each in loop.reads if each not in loop.writes} - computed
    return Access(writes, writes.intersection(effects.reads, assigned - flags))


class Claim:
    """One call's turn."""

    __slots__ = ("access", "needs_loop", "outlet", "thread")

    def __init__(self, access: Access | None, needs_loop: bool = False, outlet: Outlet | None = None) -> None:
        self.access, self.needs_loop, self.outlet = access, needs_loop, outlet
        self.thread = threading.get_ident()

    def run(self, runs_kernels: bool, work: Callable[..., T], *arguments: Any) -> T:
        try:
            if (turn := _BOARD[0].enter(self, blocks=True)) is not None:
                turn.result()
            if not runs_kernels:
                return work(*arguments)
            with self.running_kernels():
                return work(*arguments)
        finally:
            _BOARD[0].leave(self)

    async def take(self) -> None:
        if self.access is not None and (turn := _BOARD[0].enter(self, blocks=False)) is not None:
            from asyncflow.runtime.waiting.event_loops import wait_for  # trio is slow to import.

            await wait_for(turn)

    def running_kernels(self) -> AbstractContextManager[None]:
        return nullcontext() if self.access is None else setting(_CALLERS, (*_CALLERS.get(), self))

    def leave(self) -> None:
        """Any thread may call this, and more than once."""
        if self.access is not None:
            _BOARD[0].leave(self)


class _Waiter:
    _numbers = itertools.count()

    def __init__(self, claim: Claim, blocks: bool) -> None:
        from asyncflow.runtime.waiting.event_loops import on_shared_loop  # trio is slow to import.

        self.claim, self.number, self.turn = claim, next(self._numbers), Future[None]()
        self.callers, self.blocks = [each for each in _CALLERS.get() if each is not claim], blocks
        self.stops_shared_loop = blocks and on_shared_loop()

    def holds_up(self, other: Claim) -> bool:
        stops_it = (self.blocks and other.thread == self.claim.thread) or (
            self.stops_shared_loop and other.needs_loop
        )
        return stops_it or other in self.callers


class _Board:
    """The calls in flight. Like ones are kept together, so that a thousand cost each no more than two do."""

    def __init__(self) -> None:
        # The collector may close an abandoned call at any moment.
        self._lock = threading.RLock()
        self._running: dict[Any, set[Claim]] = {}
        self._queues: dict[Any, OrderedDict[Claim, _Waiter]] = {}
        # Other calls can't end until these have, so they pass the queues.
        self._urgent: dict[Claim, _Waiter] = {}

    def enter(self, claim: Claim, blocks: bool) -> Future[None] | None:
        """What to wait for, if it can't run at once."""
        access: Any = claim.access
        with self._lock:
            if not self._running or not any(map(access.clashes, self._accesses())):
                self._running.setdefault(access, set()).add(claim)
                return None
            waiter = _Waiter(claim, blocks)
            if not self._is_urgent(waiter):
                self._queues.setdefault(access, OrderedDict())[claim] = waiter
            elif self._is_stuck(waiter):
                raise Error(_STUCK)
            else:
                self._urgent[claim] = waiter
            self._grant()
            return waiter.turn

    def leave(self, claim: Claim) -> None:
        access = claim.access
        with self._lock:
            if (running := self._running.get(access)) is not None:
                running.discard(claim)
                if not running:
                    del self._running[access]
            if self._queues or self._urgent:
                self._stop_waiting(claim)
                self._grant()

    def _accesses(self) -> list[Any]:
        return [*self._running, *self._queues, *(each.access for each in self._urgent)]

    def _stop_waiting(self, claim: Claim) -> None:
        self._urgent.pop(claim, None)
        if (queue := self._queues.get(claim.access)) is not None:
            queue.pop(claim, None)
            if not queue:
                del self._queues[claim.access]

    def _in_the_way(self, claim: Claim) -> Iterator[Claim]:
        return (x for access, claims in self._running.items() if access.clashes(claim.access) for x in claims)

    def _is_urgent(self, waiter: _Waiter) -> bool:
        others = itertools.chain(*self._running.values(), *self._queues.values())
        return (
            bool(waiter.callers)
            or waiter.stops_shared_loop
            or (waiter.blocks and any(map(waiter.holds_up, others)))
        )

    def _is_stuck(self, waiter: _Waiter) -> bool:
        """Whether it holds up a call that it would wait for, however indirectly."""
        for each in (reached := [waiter]):
            for call in self._in_the_way(each.claim):
                if waiter.holds_up(call):
                    return True
                reached += [x for x in self._urgent.values() if x not in reached and x.holds_up(call)]
        return False

    def _grant(self) -> None:
        """Lets each call run that clashes with none that is running, and with none ahead of it."""
        while (waiter := self._next()) is not None:
            self._stop_waiting(waiter.claim)
            self._running.setdefault(waiter.claim.access, set()).add(waiter.claim)
            waiter.turn.set_result(None)

    def _next(self) -> _Waiter | None:
        firsts = sorted((next(iter(each.values())) for each in self._queues.values()), key=lambda x: x.number)
        ahead: list[Any] = []
        for waiter in (*self._urgent.values(), *firsts):
            is_behind = waiter.claim not in self._urgent and any(
                x.clashes(waiter.claim.access) for x in ahead
            )
            if (call := next(self._in_the_way(waiter.claim), None)) is None and not is_behind:
                return waiter
            if call is not None and call.outlet is not None:
                call.outlet.hurry()  # Its reader may be the one who waits.
            ahead.append(waiter.claim.access)
        return None


_BOARD = [_Board()]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _BOARD.insert(0, _Board()))
