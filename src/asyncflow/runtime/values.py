"""A result that may not be ready yet."""

from __future__ import annotations

from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any

from asyncflow.errors import Error
from asyncflow.ir import Type
from asyncflow.runtime.outlet import Outlet
from asyncflow.runtime.results import exported


class AsyncValue:
    """Pending, a value or an error, and resolved once. Await it under trio or asyncio, on any thread."""

    def __init__(self, type: Type, outlet: Outlet | None = None) -> None:
        self.type, self._outlet = type, outlet
        # Its result is the value or the error, as the executor holds them.
        self.future: Future[Any] = Future()
        # Whether someone has taken on its failure, by awaiting it or passing it to another call.
        self.observed = False

    @property
    def ready(self) -> bool:
        return self.future.done()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._get().__await__()

    def __repr__(self) -> str:
        state = (
            "pending" if not self.ready else "error" if isinstance(self.future.result(), Error) else "ready"
        )
        return f"<async {self.type}, {state}>"

    async def outcome(self) -> Any:
        """The value or the error, once it is ready."""
        from asyncflow.runtime.waiting.event_loops import wait_for  # trio is slow to import.

        with nullcontext() if self._outlet is None else self._outlet.awaiting_result():
            return await wait_for(self.future)

    async def _get(self) -> Any:
        value = await self.outcome()
        self.observed = True
        if isinstance(value, Error):
            raise value
        return exported(value, self.type)

    def checked(self, check: Callable[[Any], Any]) -> PendingArgument:
        return PendingArgument(self, check)


class PendingArgument:
    """An async value on its way into another call, with the check that it must pass on arrival."""

    def __init__(self, source: AsyncValue, check: Callable[[Any], Any]) -> None:
        self.source = source
        self._check = check

    def arrived(self) -> Any:
        """The argument, or an error."""
        value = self.source.future.result()
        try:
            return value if isinstance(value, Error) else self._check(exported(value, self.source.type))
        except Error as error:
            return error
