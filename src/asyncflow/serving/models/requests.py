"""Holds a version for as long as an inference request needs it, and then accounts for the request."""

import time
from collections.abc import Mapping
from typing import Any

from asyncflow.serving import logs
from asyncflow.serving.models.inference import Inference
from asyncflow.serving.models.repository import Repository
from asyncflow.serving.models.timing import Timing
from asyncflow.serving.models.versions import Version
from asyncflow.serving.refusals import Code, Refusal, code_of


class Answering:
    __slots__ = ("_model", "_protocol", "_repository", "_timing", "_version")

    def __init__(
        self,
        repository: Repository,
        protocol: str,
        headers: Mapping[Any, Any],
        name: str,
        number: int | None = None,
        label: str | None = None,
        timing: Timing | None = None,
    ) -> None:
        self._repository, self._protocol = repository, protocol
        self._timing = timing = timing or Timing(repository.settings.timeout)
        # A name that a client made up must not become a label.
        self._model = name if name in repository.models else ""
        if (spans := repository.facilities.spans) is not None:
            timing.span = spans.start_request(self._model, protocol, headers, time.monotonic() - timing.start)
        try:
            self._version = repository.model(name).find(number, label)
        except Refusal as refusal:
            self._count(None, refusal.code)
            raise

    def __enter__(self) -> Inference:
        self._version.requests_in_flight += 1
        return Inference(self._version, self._timing)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._version.requests_in_flight -= 1
        self._count(self._version, Code.OK if error is None else code_of(error))

    def _count(self, version: Version | None, code: Code) -> None:
        timing, settings = self._timing, self._repository.settings
        seconds, number = time.monotonic() - timing.start, version.number if version else None
        self._repository.facilities.metrics.count_request(self._model, self._protocol, code, seconds)
        if version is not None:
            version.statistics.count_request(timing, seconds, code is Code.OK)
        if timing.span is not None:
            timing.span.end(number, code)
        is_slow = settings.log_slow is not None and seconds > settings.log_slow
        if settings.log_requests or is_slow:
            fields = {"model": self._model, "version": number, "protocol": self._protocol, "code": code.name}
            if settings.log_requests:
                logs.info("request", **fields, seconds=round(seconds, 6))
            if is_slow:
                logs.warning("a slow request", None, **fields, **timing.account(seconds))
