"""Times calls."""

import time
from collections.abc import Callable, Iterator
from typing import Any

MIN_CALLS = 5


def timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def repeated(call: Callable[[], Any], seconds: float) -> Iterator[float]:
    end, count = time.perf_counter() + seconds, 0
    while count < MIN_CALLS or time.perf_counter() < end:
        count += 1
        yield timed(call)
