"""One request's clock: its deadline, and where its time has gone."""

import asyncio
import math
import time
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any, TypeVar

from asyncflow.serving.refusals import late

if TYPE_CHECKING:
    from asyncflow.serving.spans import RequestSpan

T = TypeVar("T")


class Timing:
    __slots__ = ("_patience", "_wanted_by", "deadline", "kernels", "span", "stages", "start")

    def __init__(self, seconds: float) -> None:
        self.start = time.monotonic()
        self.deadline = self.start + seconds
        # The server's own limit, and the client's deadline.
        self._patience, self._wanted_by = seconds, math.inf
        # Seconds in `read`, `wait`, `batch` and `write`; and within `batch`, in each Python kernel.
        self.stages: dict[str, float] = {}
        self.kernels: dict[str, float] = {}
        self.span: RequestSpan | None = None

    def shorten(self, seconds: float | None) -> None:
        if seconds is not None:
            self._wanted_by = min(self._wanted_by, self.start + seconds)
            self.deadline = min(self.deadline, self._wanted_by)

    def renew(self) -> None:
        """A stream may go on for as long as each of its replies comes in time."""
        self.deadline = min(time.monotonic() + self._patience, self._wanted_by)

    def add(self, stage: str, seconds: float) -> None:
        self.stages[stage] = self.stages.get(stage, 0.0) + seconds
        # A batch has its span while it runs, so that its kernels' can go under it.
        if self.span is not None and stage != "batch":
            self.span.add(stage, seconds)

    def account(self, seconds: float) -> dict[str, Any]:
        return {
            "seconds": round(seconds, 6),
            "stages": {name: round(each, 6) for name, each in self.stages.items()},
            "kernels": {name: round(each, 6) for name, each in list(self.kernels.items())},
            **({} if self.span is None else {"trace_id": self.span.trace_id}),
        }

    async def within(self, work: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(self.deadline - time.monotonic()):
                return await work
        except TimeoutError:
            raise late() from None
