"""Watches the Python kernels of one call of a model, for each request that shares the call."""

import time
from collections.abc import Sequence

from asyncflow.serving.models.failures import Failures
from asyncflow.serving.models.timing import Timing


class KernelCall:
    __slots__ = ("_failures", "_kernel", "_start", "_timings")

    def __init__(self, timings: Sequence[Timing], failures: Failures, kernel: str) -> None:
        self._timings, self._failures, self._kernel = timings, failures, kernel

    def __enter__(self) -> None:
        self._start = time.monotonic()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        kernel, seconds = self._kernel, time.monotonic() - self._start
        for timing in self._timings:
            timing.kernels[kernel] = timing.kernels.get(kernel, 0.0) + seconds
        if isinstance(error, Exception):
            self._failures.count_failure(kernel, error)
