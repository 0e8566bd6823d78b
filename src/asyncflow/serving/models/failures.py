"""What comes of a model's failures: the client learns which op it was, and the log and the metrics why."""

import time
from collections.abc import Container

from asyncflow.errors import Error, OpError
from asyncflow.serving import logs
from asyncflow.serving.metrics import Metrics
from asyncflow.serving.refusals import Code, Refusal, as_refusal, withheld

# While a store is down, each failure gets a line, but each kind gets a traceback only this often.
TRACEBACK_SECONDS = 60.0


class Failures:
    def __init__(self, model: str, kernels: Container[str], metrics: Metrics) -> None:
        self._model, self._kernels, self._metrics = model, kernels, metrics
        self._traced_at: dict[tuple[str, type], float] = {}

    def count_failure(self, kernel: str, error: BaseException) -> None:
        self._metrics.kernel_failures.labels(self._model, kernel, type(error).__name__).inc()

    def count_recovery(self, error: Error) -> None:
        kind = type(error.__cause__ or error).__name__
        self._metrics.recoveries.labels(self._model, getattr(error, "op", ""), kind).inc()

    def explained(self, error: Exception) -> Refusal:
        refusal = self._of_op(error) if isinstance(error, OpError) else as_refusal(error)
        if refusal is not error:
            refusal.__cause__ = error
        return refusal

    def _of_op(self, error: OpError) -> Refusal:
        """A built-in op fails for its inputs' sake, but a Python kernel may fail for any reason."""
        cause = error.__cause__
        if error.op not in self._kernels:
            logs.debug("an op refused a request", model=self._model, error=str(error))
            node = f" at node {error.location.name!r}" if error.location and error.location.name else ""
            code = Code.RESOURCE_EXHAUSTED if isinstance(cause, MemoryError) else Code.INVALID_ARGUMENT
            return Refusal(f"{error.op} failed{node}: {error.reason}", code)
        kind, now = (error.op, type(cause)), time.monotonic()
        is_news = kind not in self._traced_at or now - self._traced_at[kind] > TRACEBACK_SECONDS
        if is_news:
            self._traced_at[kind] = now
        logs.warning("a kernel failed", cause if is_news else None, model=self._model, error=str(error))
        if isinstance(cause, TimeoutError):
            return withheld(f"kernel {error.op} timed out", Code.DEADLINE_EXCEEDED)
        code = Code.RESOURCE_EXHAUSTED if isinstance(cause, MemoryError) else Code.INTERNAL
        return withheld(f"kernel {error.op} failed", code)
