"""The models that a server holds, kept in step with their source."""

import asyncio
import time
from pathlib import Path

from asyncflow.errors import Error
from asyncflow.serving import logs
from asyncflow.serving.models.model import Model
from asyncflow.serving.models.sources import Entry, Source
from asyncflow.serving.models.versions import Loader, Version
from asyncflow.serving.refusals import Code, Refusal, code_of


class Repository:
    def __init__(self, source: Source, loader: Loader) -> None:
        self.loader, self.settings, self.metrics = loader, loader.settings, loader.metrics
        self.budget = loader.budget
        self.models: dict[str, Model] = {}
        self.draining = False
        self._source = source
        self._listed: list[Entry] | None = None
        # The only paths that a request may name: those that the operator did.
        self._trusted_paths: set[Path] = set()
        self._changing = asyncio.Lock()

    @property
    def ready(self) -> bool:
        """One broken model doesn't make a server unready, as that would take the others out of service."""
        has_work = self.settings.allow_model_control or any(model.versions for model in self.models.values())
        return has_work and not self.draining

    def model(self, name: str) -> Model:
        if name not in self.models:
            known = ", ".join(name for name, model in self.models.items() if model.versions) or "none"
            raise Refusal(f"there is no model {name!r:.80}. The models are: {known}", Code.NOT_FOUND)
        return self.models[name]

    def request(self, protocol: str, name: str, number: int | None, label: str | None = None) -> "_Request":
        """`with` this, for the version that is to answer an inference request."""
        return _Request(self, protocol, name, number, label)

    async def refresh(self) -> None:
        async with self._changing:
            listed = await asyncio.to_thread(self._source)
            if listed != self._listed:
                self._listed = listed
                self._trusted_paths |= {entry.origin for entry in listed if isinstance(entry.origin, Path)}
                self._adopt(listed)
            await self._refresh_models()

    async def watch(self) -> None:
        """Refreshes at each poll, for ever. A source that can't be read changes nothing."""
        complaint = None
        while self.settings.poll_interval:
            await asyncio.sleep(self.settings.poll_interval)
            try:
                await self.refresh()
                complaint = None
            except (Error, OSError) as error:
                if complaint != str(error):
                    logs.warning("a change was not applied", error=str(error))
                complaint = str(error)
            except Exception as error:
                logs.fault("a change was not applied", error)

    async def load(self, name: str) -> None:
        self._require_control()
        async with self._changing:
            if name not in self.models:
                listed = await asyncio.to_thread(self._source)
                self.models |= {each.name: Model(each, self.loader) for each in listed if each.name == name}
            model = self.model(name)
            model.enabled = True
            await model.refresh(retry=True)
            _require_loaded(model)

    async def unload(self, name: str) -> None:
        self._require_control()
        async with self._changing:
            self.model(name).enabled = False
            self.model(name).unload()

    async def reconfigure(self, entries: list[Entry]) -> None:
        """Replaces the set of models, until the source next changes."""
        self._require_control()
        for entry in entries:
            if not isinstance(entry.origin, Path) or entry.origin not in self._trusted_paths:
                message = (
                    f"model '{entry.name}': a request may only name a base_path that this server was given"
                )
                raise Refusal(message, Code.PERMISSION_DENIED)
        async with self._changing:
            self._adopt(entries)
            await self._refresh_models()
            for model in self.models.values():
                _require_loaded(model)

    def _adopt(self, entries: list[Entry]) -> None:
        for name in self.models.keys() - {entry.name for entry in entries}:
            self.models.pop(name).unload()
        for entry in entries:
            self.models.setdefault(entry.name, Model(entry, self.loader)).entry = entry

    async def _refresh_models(self) -> None:
        enabled = [model for model in self.models.values() if model.enabled]
        for model in enabled:
            await model.refresh()
        for problem in filter(None, (model.label_problem() for model in enabled)):
            raise Refusal(problem, Code.FAILED_PRECONDITION)

    def _require_control(self) -> None:
        if not self.settings.allow_model_control:
            message = "requests can't load or unload models, unless the server has --allow-model-control"
            raise Refusal(message, Code.PERMISSION_DENIED)


def _require_loaded(model: Model) -> None:
    lowest = min(model.versions, default=0)
    for status in model.statuses():
        if status.error and status.number >= lowest:
            message = f"version {status.number} of model '{model.entry.name}' failed to load: {status.error}"
            raise Refusal(message, Code.FAILED_PRECONDITION)
    if model.enabled:
        model.find()


class _Request:
    """Holds a version for as long as a request needs it, and then counts the request."""

    __slots__ = ("_label", "_name", "_number", "_protocol", "_repository", "_start", "_version")

    def __init__(
        self, repository: Repository, protocol: str, name: str, number: int | None, label: str | None
    ) -> None:
        self._repository, self._protocol = repository, protocol
        self._name, self._number, self._label = name, number, label

    def __enter__(self) -> Version:
        self._start = time.perf_counter()
        try:
            self._version = self._repository.model(self._name).find(self._number, self._label)
        except Refusal as refusal:
            self._count(self._name if self._name in self._repository.models else "", None, refusal.code)
            raise
        self._version.requests_in_flight += 1
        return self._version

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._version.requests_in_flight -= 1
        self._count(self._name, self._version.number, Code.OK if error is None else code_of(error))

    def _count(self, model: str, version: int | None, code: Code) -> None:
        seconds = time.perf_counter() - self._start
        self._repository.metrics.count_request(model, self._protocol, code, seconds)
        if self._repository.settings.log_requests:
            fields = {"model": model, "version": version, "protocol": self._protocol, "code": code.name}
            logs.info("request", **fields, seconds=round(seconds, 6))
