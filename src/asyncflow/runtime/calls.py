"""The three ways to run a plan that needs an event loop: blocking, awaited, and started."""

from collections.abc import AsyncIterator, Sequence
from concurrent.futures import InvalidStateError
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import trio

from asyncflow.errors import Error
from asyncflow.ir import Type
from asyncflow.runtime.executor import execute
from asyncflow.runtime.outlet import Outlet, emitting_to
from asyncflow.runtime.plan import Plan
from asyncflow.runtime.profiling import new_timeline
from asyncflow.runtime.segments.segment import Segment
from asyncflow.runtime.turns import Claim
from asyncflow.runtime.values import AsyncValue
from asyncflow.runtime.waiting import event_loops
from asyncflow.runtime.waiting.awaiting import compute_on_thread, raise_ungrouped
from asyncflow.runtime.waiting.shares import Share


def run_blocking(plan: Plan, arguments: Sequence[Any]) -> list[Any]:
    return event_loops.run_blocking(partial(_collect, plan, arguments))


async def run(plan: Plan, arguments: Sequence[Any], needs_trio: bool) -> Sequence[Any]:
    """From asyncio, going to trio's loop and back takes longer than a small call does."""
    collect = partial(_collect, plan, arguments)
    return await (event_loops.with_trio(collect) if needs_trio else collect())


async def run_on_thread(segment: Segment, arguments: Sequence[Any], share: Share) -> Sequence[Any]:
    return await compute_on_thread(segment, [*arguments], new_timeline(), share)


async def yield_to_trio() -> None:
    """Trio expects every await to yield, and to notice cancellation."""
    if event_loops.under_trio():
        await trio.lowlevel.checkpoint()


async def _collect(plan: Plan, arguments: Sequence[Any]) -> list[Any]:
    results: list[Any] = [None] * (len(plan.steps) - len(plan.work))
    await execute(plan, arguments, results.__setitem__)
    return results


@asynccontextmanager
async def started(
    plan: Plan, arguments: Sequence[Any], types: Sequence[Type], outlet: Outlet, claim: Claim
) -> AsyncIterator[list[AsyncValue]]:
    """Runs the call beside the block. If the block raises, the call is cancelled."""
    results = [AsyncValue(type, outlet) for type in types]

    unresolved = set(range(len(results)))

    def resolve(at: int, value: Any) -> None:
        unresolved.discard(at)
        if not unresolved:
            claim.leave()  # The block may go on for long, and make other calls.
        results[at].future.set_result(value)

    async def work() -> None:
        with emitting_to(outlet), claim.running_kernels():
            await execute(plan, arguments, resolve)

    try:
        if event_loops.under_trio():
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(work)
                    yield results
                    outlet.close()
            except BaseExceptionGroup as group:
                raise_ungrouped(group)
        else:
            job = event_loops.start_from_asyncio(work)
            job.done.add_done_callback(lambda _: _abandon(results))
            try:
                yield results
            except BaseException:
                await job.stop()
                raise
            outlet.close()
            await job.join()
    finally:
        outlet.end()
        _abandon(results)


def _abandon(results: Sequence[AsyncValue]) -> None:
    """Nobody may be left waiting for a call that has stopped."""
    for result in results:
        if not result.ready:
            with suppress(InvalidStateError):
                result.future.set_result(Error("the call was cancelled before this result was ready"))
