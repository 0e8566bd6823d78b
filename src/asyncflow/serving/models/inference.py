"""The three steps of every inference request, whatever its protocol: read it, run it, write the reply.

Reading and writing are plain functions of their arguments, so a heavy one can go to a child process.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from asyncflow.frontend.interface import named_leaves
from asyncflow.ir import STRING, Array
from asyncflow.runtime.outlet import OFFERED, Outlet
from asyncflow.scopes import setting
from asyncflow.serving.children import COPY_DISCOUNT, LIGHT
from asyncflow.serving.facilities import Facilities
from asyncflow.serving.models.merging import Tensors
from asyncflow.serving.models.timing import Timing
from asyncflow.serving.models.versions import Version
from asyncflow.serving.refusals import too_large

T = TypeVar("T")

# What a value that is written out singly counts as: towards a reply's limit, and towards a job's weight.
LISTED_BYTES = 16
LISTED_WEIGHT = 8


class Inference:
    __slots__ = ("timing", "version")

    def __init__(self, version: Version, timing: Timing) -> None:
        self.version, self.timing = version, timing

    def read(self, weight: float, read: Callable[..., T], *args: Any) -> Awaitable[T]:
        """`read(contract, *args)`."""
        return step(
            self.version.facilities, self.timing, "read", weight, read, (self.version.contract, *args)
        )

    def run(self, signature: str, inputs: Tensors) -> Awaitable[Tensors]:
        return self.version.signatures[signature].run(inputs, self.timing)

    async def stream(
        self, signature: str, inputs: Tensors, deliver: Callable[[Tensors], Awaitable[None]]
    ) -> None:
        """Runs a function that emits, no faster than `deliver` takes each value."""
        outlet = Outlet(named_leaves)
        with setting(OFFERED, outlet):
            call = asyncio.ensure_future(self.run(signature, inputs))
        call.add_done_callback(lambda _: outlet.end())
        try:
            async for tensors in outlet:
                self.timing.renew()
                await self.timing.within(deliver(tensors))
                self.timing.renew()
            await call
        finally:
            if not call.cancel() and not call.cancelled():
                call.exception()  # It may have failed too, after the reason for leaving.

    async def write(
        self, listed: Iterable[Array], raw: Iterable[Array], write: Callable[..., T], *args: Any
    ) -> T:
        """`write(*args)`, which writes the `listed` arrays value by value, and copies the `raw` ones."""
        values = text = copied = 0
        for arrays, is_listed in ((listed, True), (raw, False)):
            for array in arrays:
                if array.dtype == STRING:
                    text += await _text_bytes(array)
                if is_listed or array.dtype == STRING:
                    # An empty tensor is still a list for each of its rows.
                    values += array.size or math.prod(size or 1 for size in array.shape)
                else:
                    copied += array.nbytes
        facilities, size = self.version.facilities, values * LISTED_BYTES + text + copied
        if size > (limit := facilities.settings.max_reply_bytes):
            counted = f", at {LISTED_BYTES} bytes for each of its {values} values," if values else ""
            raise too_large(f"the reply{counted}", limit, "--max-reply-bytes")
        facilities.replies.take(size)
        try:
            weight = values * LISTED_WEIGHT + text + copied / COPY_DISCOUNT
            return await step(facilities, self.timing, "write", weight, write, args)
        finally:
            facilities.replies.give_back(size)


async def step(
    facilities: Facilities,
    timing: Timing,
    stage: str,
    weight: float,
    work: Callable[..., T],
    args: tuple[Any, ...],
) -> T:
    start = time.monotonic()
    try:
        if weight <= LIGHT:
            return work(*args)
        return await timing.within(facilities.children.run(weight, work, *args))
    finally:
        timing.add(stage, time.monotonic() - start)


async def _text_bytes(strings: Array) -> int:
    if strings.size * LISTED_WEIGHT <= LIGHT:
        return sum(map(len, strings.flat))
    # Unlike `map`, a generator lets go of the GIL as it runs.
    return await asyncio.to_thread(sum, (len(each) for each in strings.flat))
