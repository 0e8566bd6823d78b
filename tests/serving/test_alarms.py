"""Timeouts that share a timer."""

import asyncio
import time

from asyncflow.serving.alarms import Alarms


def test_only_what_is_due_and_not_cancelled_rings_on_one_loop_after_another():
    rung = []
    alarms = Alarms(rung.append)

    async def ring(last_delay):
        now = time.monotonic()
        delays = {"gone": 0.01, "first": 0.02, "second": 0.03, "last": last_delay, "early": 0, "also gone": 0}
        for item, delay in delays.items():
            alarms.set(item, now + delay)
        alarms.cancel("gone")
        alarms.cancel("also gone")
        async with asyncio.timeout(30):
            while len(rung) < 3:
                await asyncio.sleep(0.005)
        for item in delays:
            alarms.cancel(item)

    for last_delay in (1000, 2000):
        asyncio.run(ring(last_delay))
        assert sorted(rung) == ["early", "first", "second"]
        rung.clear()
