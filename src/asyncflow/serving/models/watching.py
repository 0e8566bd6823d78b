"""Watches one call of a model, and tells each request that shares it where the time went."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from asyncflow.runtime import observing_kernels, observing_recoveries
from asyncflow.serving.models.failures import Failures
from asyncflow.serving.models.timing import Timing


@contextmanager
def watching_kernels(timings: Sequence[Timing], failures: Failures) -> Iterator[None]:
    @contextmanager
    def watch(kernel: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except Exception as error:
            failures.count_failure(kernel, error)
            raise
        finally:
            seconds = time.monotonic() - start
            for timing in timings:
                timing.kernels[kernel] = timing.kernels.get(kernel, 0.0) + seconds

    with observing_kernels(watch), observing_recoveries(failures.count_recovery):
        yield
