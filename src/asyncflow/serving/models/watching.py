"""Watches one call of a model, for each request that shares it: its kernels' time, failures and spans."""

import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from asyncflow.runtime import observing_kernels, observing_recoveries
from asyncflow.serving.models.failures import Failures
from asyncflow.serving.models.merging import Tensors
from asyncflow.serving.models.timing import Timing


async def watched(
    call: Callable[[Tensors], Awaitable[Tensors]],
    inputs: Tensors,
    rows: int,
    timings: Sequence[Timing],
    failures: Failures,
) -> Tensors:
    @contextmanager
    def watch(kernel: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            with nullcontext() if spans is None else spans.kernel(kernel):
                yield
        except Exception as error:
            failures.count_failure(kernel, error)
            raise
        finally:
            seconds = time.monotonic() - start
            for timing in timings:
                timing.kernels[kernel] = timing.kernels.get(kernel, 0.0) + seconds

    traced = [timing.span for timing in timings if timing.span is not None]
    with (
        traced[0].batch(traced, rows) if traced else nullcontext() as spans,
        observing_kernels(watch),
        observing_recoveries(failures.count_recovery),
    ):
        return await call(inputs)
