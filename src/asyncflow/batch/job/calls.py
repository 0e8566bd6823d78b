"""The calls that a pipeline's threads make, all of which one call of `stop` ends."""

import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

from asyncflow.batch.outcomes import JobError
from asyncflow.frontend.interface import Interface
from asyncflow.ir import Array


class Calls:
    def __init__(self) -> None:
        self._stopped = threading.Event()
        self._waiting: set[Any] = set()

    def call(self, interface: Interface, inputs: Mapping[str, Array]) -> dict[str, Array]:
        self._check()
        if not interface.kernels:
            return interface.call(inputs)
        from asyncflow.runtime.waiting.event_loops import Job  # trio is slow to import.

        # On the runtime's own event loop, so that a kernel's connections last from one call to the next.
        job = Job(partial(interface.acall, inputs), caller=None)
        self._waiting.add(job)
        try:
            self._check()
            job.start()
            outputs: dict[str, Array] = job.done.result().unwrap()
        finally:
            self._waiting.discard(job)
        return outputs

    def pause(self, seconds: float) -> None:
        self._stopped.wait(seconds)

    def stop(self) -> None:
        self._stopped.set()
        for job in self._waiting.copy():
            job.cancel()

    def _check(self) -> None:
        if self._stopped.is_set():
            raise JobError("the job was stopped")
