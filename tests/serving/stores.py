"""A lookup that a test can watch and hold up."""

import asyncio

import asyncflow as af

IDS = af.Spec(["n"], "int64")


class Store:
    """A lookup that notes its calls, and waits while its gate is shut."""

    def __init__(self, per_row=True, effects=None):
        self.calls, self.cancelled, self.gate = [], [], asyncio.Event()
        self.gate.set()

        @af.op(returns=lambda ids: ids, per_row=per_row, effects=effects, loop="asyncio")
        async def fetch(ids):
            self.calls.append(ids.tolist())
            try:
                await self.gate.wait()
            except asyncio.CancelledError:
                self.cancelled.append(ids.tolist())
                raise
            if (ids < 0).any():
                raise KeyError("no such user")
            return ids * 10

        self.fetch = fetch
        self.models = {"m": af.function(lambda ids: fetch(ids)).trace(IDS)}
