"""The models that a server holds, kept in step with their source."""

import asyncio
import contextvars
from collections.abc import Coroutine
from functools import partial
from pathlib import Path
from typing import Any

from asyncflow.errors import Error
from asyncflow.frontend.interface import Interface
from asyncflow.serving import logs
from asyncflow.serving.models.loader import Loader
from asyncflow.serving.models.model import RETRY_SECONDS, Model
from asyncflow.serving.models.sources import Entry, Source
from asyncflow.serving.models.versions import Version
from asyncflow.serving.refusals import Code, Refusal

# When the server stops, cancelled calls have this long to end, and connections to close.
CLOSING_SECONDS = 7.0


class Repository:
    def __init__(self, source: Source, loader: Loader) -> None:
        self.loader, self.facilities, self.settings = loader, loader.facilities, loader.settings
        self.models: dict[str, Model] = {}
        self.draining = False
        self._source = source
        self._listed: list[Entry] | None = None
        # The only paths that a request may name: those that the operator did.
        self._trusted_paths: set[Path] = set()
        self._changing = asyncio.Lock()
        # Each model changes in a task of its own, so one that waits for its store holds no other back.
        self._refreshes: dict[Model, asyncio.Task[None]] = {}
        self._watcher: asyncio.Task[None] | None = None
        self._waits_for: dict[str, str] = {}
        self._removed: list[Model] = []
        self._complaints: dict[str | None, str] = {}

    @property
    def ready(self) -> bool:
        """One broken model doesn't make a server unready, as that would take the others out of service."""
        has_work = self.settings.allow_model_control or any(model.versions for model in self.models.values())
        return has_work and not self.draining

    @property
    def is_open(self) -> bool:
        return self._watcher is not None

    def model(self, name: str) -> Model:
        if name not in self.models:
            known = ", ".join(name for name, model in self.models.items() if model.versions) or "none"
            raise Refusal(f"there is no model {name!r:.80}. The models are: {known}", Code.NOT_FOUND)
        return self.models[name]

    async def open(self) -> None:
        """Loads the models that are there, and from then on watches for changes."""
        async with self._changing:
            if self._watcher is None:
                self.draining = False
                await self._list()
                await self._refresh_all()
                await self.loader.start_serving()
                self.facilities.open()
                self._watcher = _detached(self._watch())

    async def close(self) -> None:
        """Refuses the requests that are left, and closes every version's connections."""
        self.draining = True
        self.loader.stop_serving()
        watcher, self._watcher = self._watcher, None
        tasks = [*self._refreshes.values(), *filter(None, [watcher])]
        for task in tasks:
            task.cancel()
        self.refuse_all()
        models = [*self.models.values(), *self._removed]
        for model in models:
            model.unload()
        if tasks := [*tasks, *(_detached(model.wait_until_released()) for model in models)]:
            await asyncio.wait(tasks, timeout=CLOSING_SECONDS)
        await self.facilities.close()

    def refuse_all(self) -> None:
        for version in (
            version for model in (*self.models.values(), *self._removed) for version in model.held
        ):
            for batcher in version.signatures.values():
                batcher.refuse_all(Refusal("the server is stopping. Try another", Code.UNAVAILABLE))

    async def load(self, name: str) -> None:
        self._require_control()
        async with self._changing:
            if name not in self.models:
                listed = await asyncio.to_thread(self._source)
                self.models |= {each.name: self._new_model(each) for each in listed if each.name == name}
            model = self.model(name)
            model.enabled = True
        await self._refresh_anew(model, forgets_failures=True)
        _require_loaded(model)

    async def unload(self, name: str) -> None:
        self._require_control()
        async with self._changing:
            self._disable(self.model(name))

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
            await self._refresh_all()
            for model in self.models.values():
                _require_loaded(model)

    async def _watch(self) -> None:
        """A source that can't be read changes nothing. Failed loads are retried even without polling."""
        looks = bool(self.settings.poll_interval)
        while True:
            await asyncio.sleep(self.settings.poll_interval or RETRY_SECONDS[0])
            try:
                async with self._changing:
                    if looks:
                        await self._list()
                    for model in self.models.values():
                        if model.enabled and (looks or model.failed or not model.versions):
                            self._refresh(model, looks)
                    self._require_labels()
                self._complain(None)
            except Exception as error:
                self._complain(error)

    def _complain(self, error: BaseException | None, model: str | None = None) -> None:
        """Once, for as long as the trouble stays the same."""
        last = self._complaints.pop(model, None)
        if error is not None:
            self._complaints[model] = str(error)
            if last != str(error):
                cause = None if isinstance(error, Error | OSError) else error
                logs.warning("a change was not applied", cause, model=model, error=str(error))

    async def _list(self) -> None:
        listed = await asyncio.to_thread(self._source)
        if listed != self._listed:
            self._listed = listed
            self._trusted_paths |= {entry.origin for entry in listed if isinstance(entry.origin, Path)}
            self._adopt(listed)

    def _adopt(self, entries: list[Entry]) -> None:
        for name in self.models.keys() - {entry.name for entry in entries}:
            self._removed.append(self.models.pop(name))
            self._disable(self._removed[-1])
        self._removed = [model for model in self._removed if model.held]
        for entry in entries:
            self.models.setdefault(entry.name, self._new_model(entry)).entry = entry

    def _new_model(self, entry: Entry) -> Model:
        return Model(entry, self.loader, partial(self._member, entry.name))

    async def _member(self, ensemble: str, name: str, number: int | None) -> Interface:
        """Waits for any change to the member that is under way, unless that waits for the ensemble."""
        waited, member = name, self.model(name)
        while waited != ensemble and waited in self._waits_for:
            waited = self._waits_for[waited]
        if waited != ensemble and member in self._refreshes:
            self._waits_for[ensemble] = name
            try:
                await asyncio.wait([self._refreshes[member]])
            finally:
                self._waits_for.pop(ensemble, None)
        version = member.versions.get(max(member.versions, default=0) if number is None else number)
        if version is None:
            raise Error(f"model '{name}' has no version {number or 'available'}")
        if self._contains(version, ensemble):
            raise Error(f"model '{name}' contains the ensemble itself")
        return version.batcher(None).interface

    def _contains(self, version: Version, name: str) -> bool:
        """No loaded version contains itself, so this ends."""
        members = (self.models[step.model] for step in version.config.steps if step.model in self.models)
        inner = (each for model in members for each in model.versions.values())
        return version.name == name or any(self._contains(each, name) for each in inner)

    def _disable(self, model: Model) -> None:
        model.enabled = False
        if model in self._refreshes:
            self._refreshes[model].cancel()
        model.unload()

    def _refresh(self, model: Model, looks: bool = True) -> asyncio.Task[None]:
        """The one that is under way, or a new one."""

        def finished(task: asyncio.Task[None]) -> None:
            del self._refreshes[model]
            if not task.cancelled():
                self._complain(task.exception(), model.entry.name)

        if model not in self._refreshes:
            self._refreshes[model] = _detached(model.refresh(looks))
            self._refreshes[model].add_done_callback(finished)
        return self._refreshes[model]

    async def _refresh_anew(self, model: Model, forgets_failures: bool = False) -> None:
        """One that is under way may have looked too early."""
        if model in self._refreshes:
            await asyncio.wait([self._refreshes[model]])
        if forgets_failures:
            model.failed.clear()
        if model.enabled:
            await asyncio.wait([self._refresh(model)])

    async def _refresh_all(self) -> None:
        await asyncio.gather(*map(self._refresh_anew, self.models.values()))
        self._require_labels()

    def _require_labels(self) -> None:
        for model in self.models.values():
            if model.enabled and model.refused_labels:
                raise Refusal(model.refused_labels, Code.FAILED_PRECONDITION)

    def _require_control(self) -> None:
        if not self.settings.allow_model_control:
            message = "requests can't load or unload models, unless the server has --allow-model-control"
            raise Refusal(message, Code.PERMISSION_DENIED)


def _detached(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A load may be set off by a request, whose context variables are none of its business."""
    return asyncio.create_task(work, context=contextvars.Context())


def _require_loaded(model: Model) -> None:
    lowest = min(model.versions, default=0)
    for status in model.statuses():
        if status.error and status.number >= lowest:
            message = f"version {status.number} of model '{model.entry.name}' failed to load: {status.error}"
            raise Refusal(message, Code.FAILED_PRECONDITION)
    if model.enabled:
        model.find()
