"""One request's clock: its deadline, and where its time has gone."""

import asyncio
import time
from collections.abc import Awaitable
from typing import Any, TypeVar

from asyncflow.serving.refusals import late

T = TypeVar("T")


class Timing:
    __slots__ = ("deadline", "kernels", "stages", "start")

    def __init__(self, seconds: float) -> None:
        self.start = time.monotonic()
        self.deadline = self.start + seconds
        # Seconds in `read`, `wait`, `batch` and `write`; and within `batch`, in each Python kernel.
        self.stages: dict[str, float] = {}
        self.kernels: dict[str, float] = {}

    def shorten(self, seconds: float | None) -> None:
        if seconds is not None:
            self.deadline = min(self.deadline, self.start + seconds)

    def add(self, stage: str, seconds: float) -> None:
        self.stages[stage] = self.stages.get(stage, 0.0) + seconds

    def account(self, seconds: float) -> dict[str, Any]:
        return {
            "seconds": round(seconds, 6),
            "stages": {name: round(each, 6) for name, each in self.stages.items()},
            "kernels": {name: round(each, 6) for name, each in list(self.kernels.items())},
        }

    async def within(self, work: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(self.deadline - time.monotonic()):
                return await work
        except TimeoutError:
            raise late() from None
