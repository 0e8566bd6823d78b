"""A function that uses devices, made ready to run."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from asyncflow.backends import names
from asyncflow.backends.driver import ENQUEUED, DeviceArray, Enqueued, wait_until_computed
from asyncflow.backends.runs import DeviceAbilities
from asyncflow.errors import Error, OpError
from asyncflow.ir import Graph
from asyncflow.passes import placement
from asyncflow.passes.lower import lower
from asyncflow.passes.placement import HOST
from asyncflow.runtime.executable import Executable
from asyncflow.runtime.options import Options
from asyncflow.runtime.outlet import Outlet
from asyncflow.runtime.profiling import PROFILE, new_timeline
from asyncflow.runtime.values import AsyncValue
from asyncflow.scopes import setting


def executable_for(graph: Graph, options: Options, homes: Sequence[str] = ()) -> Executable:
    if options.device == HOST and not homes and placement.first_device(graph) is None:
        return Executable(graph, options)
    return PlacedExecutable(graph, options, homes)


def homes_of(arguments: Sequence[Any]) -> tuple[str, ...]:
    """Where each argument is, unless they are all on the host."""
    if DeviceArray not in map(type, arguments):
        return ()
    return tuple(each.device if type(each) is DeviceArray else HOST for each in arguments)


class PlacedExecutable(Executable):
    """For arguments at `homes`, by default the host. A call ends only when its work on devices has."""

    def __init__(self, graph: Graph, options: Options, homes: Sequence[str]) -> None:
        super().__init__(graph, replace(options, placed=True))
        self._homes = homes or [HOST] * len(graph.parameters)

    def _lower(self) -> Graph:
        options = self.options
        graph = placement.with_default(self.graph, options.device)
        flat = lower(graph, optimise=options.optimise, is_native=False)
        abilities = cache(lambda name: DeviceAbilities(names.driver(name), options.jit))
        keep_on = options.device if options.keep_on_device else None
        return placement.placed(flat, self._homes, abilities, keep_on)

    def call(self, arguments: Sequence[Any]) -> Sequence[Any]:
        enqueued = Enqueued(timed=PROFILE.get() is not None)
        try:
            with setting(ENQUEUED, enqueued):
                results = super().call(arguments)
        finally:
            enqueued.wait()
            _record(enqueued)
        return self._computed(results)

    async def acall(self, arguments: Sequence[Any]) -> list[Any]:
        async with _owning_its_work():
            results = await super().acall(arguments)
        return self._computed(results)

    @asynccontextmanager
    async def start(self, arguments: Sequence[Any], outlet: Outlet) -> AsyncIterator[list[AsyncValue]]:
        if self.options.keep_on_device:
            raise Error("start() brings each result to the host; with keep_on_device=True, use acall()")
        async with _owning_its_work(), super().start(arguments, outlet) as results:
            yield results

    def _outcome(self, results: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        if not self.options.keep_on_device:
            return super()._outcome(results, arguments)
        kept = {at: result for at, result in enumerate(results) if type(result) is DeviceArray}
        # Placement made each of those an array of its own, so a stand-in takes the way of the others.
        others = super()._outcome([0 if at in kept else each for at, each in enumerate(results)], arguments)
        return [kept.get(at, result) for at, result in enumerate(others)]

    def _computed(self, results: Sequence[Any]) -> list[Any]:
        """No copy to the host has shown whether the device failed while making a result that it keeps."""
        for result in results if self.options.keep_on_device else ():
            if type(result) is DeviceArray:
                try:
                    wait_until_computed(result)
                except Exception as cause:
                    raise OpError(result.device, None, f"{type(cause).__name__}: {cause}") from cause
        return list(results)


@asynccontextmanager
async def _owning_its_work() -> AsyncIterator[None]:
    enqueued = Enqueued(timed=PROFILE.get() is not None)
    try:
        with setting(ENQUEUED, enqueued):
            yield
    finally:
        if enqueued.has_ended():
            enqueued.wait()
        else:
            from asyncflow.runtime.waiting.threads import to_the_end  # trio is slow to import.

            # Work on a device can't be called back, so not even a cancelled call stops waiting for it.
            await to_the_end(enqueued.wait)
        _record(enqueued)


def _record(enqueued: Enqueued) -> None:
    """Adds the streams' lanes to the profile, now that their times are known."""
    timeline = new_timeline() if enqueued.spans else None
    if timeline is not None:
        for label, lane, start, end in enqueued.spans or ():
            timeline.record(label.name, label.ops, start(), lane, end())
