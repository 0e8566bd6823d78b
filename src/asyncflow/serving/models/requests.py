"""Holds a version for as long as an inference request needs it, and then accounts for the request."""

import time

from asyncflow.serving import logs
from asyncflow.serving.models.inference import Inference
from asyncflow.serving.models.repository import Repository
from asyncflow.serving.models.timing import Timing
from asyncflow.serving.refusals import Code, Refusal, code_of


class Answering:
    __slots__ = ("_label", "_name", "_number", "_protocol", "_repository", "_timing", "_version")

    def __init__(
        self, repository: Repository, protocol: str, name: str, number: int | None, label: str | None = None
    ) -> None:
        self._repository, self._protocol = repository, protocol
        self._name, self._number, self._label = name, number, label

    def __enter__(self) -> Inference:
        self._timing = Timing(self._repository.settings.timeout)
        try:
            self._version = self._repository.model(self._name).find(self._number, self._label)
        except Refusal as refusal:
            self._count(self._name if self._name in self._repository.models else "", None, refusal.code)
            raise
        self._version.requests_in_flight += 1
        return Inference(self._version, self._timing)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._version.requests_in_flight -= 1
        self._count(self._name, self._version.number, Code.OK if error is None else code_of(error))

    def _count(self, model: str, version: int | None, code: Code) -> None:
        seconds, settings = time.monotonic() - self._timing.start, self._repository.settings
        self._repository.facilities.metrics.count_request(model, self._protocol, code, seconds)
        is_slow = settings.log_slow is not None and seconds > settings.log_slow
        if settings.log_requests or is_slow:
            fields = {"model": model, "version": version, "protocol": self._protocol, "code": code.name}
            if settings.log_requests:
                logs.info("request", **fields, seconds=round(seconds, 6))
            if is_slow:
                logs.warning("a slow request", None, **fields, **self._timing.account(seconds))
