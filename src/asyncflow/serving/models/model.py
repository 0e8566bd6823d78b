"""One model's versions: which are serving, which have failed, and the swap from one to the next."""

import asyncio
import gc
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from asyncflow.errors import Error
from asyncflow.serving import logs
from asyncflow.serving.models.sources import Entry, Functions, Stamp, versions_at
from asyncflow.serving.models.versions import Loader, Version
from asyncflow.serving.refusals import Code, Refusal
from asyncflow.serving.tf_serving.warmup import replay_warmup

# Files must stand unchanged for this many seconds before they are worth loading.
SETTLE_SECONDS = 0.1
REMEMBERED_VERSIONS = 8
RELEASE_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Status:
    number: int
    state: Literal["LOADING", "AVAILABLE", "UNLOADING", "END"]
    # An available version has one if its files were replaced by broken ones.
    error: str = ""

    @property
    def code(self) -> Code:
        return Code.FAILED_PRECONDITION if self.error else Code.OK


class Model:
    def __init__(self, entry: Entry, loader: Loader) -> None:
        self.entry = entry
        self.enabled = True
        self.versions: dict[int, Version] = {}
        self.labels: Mapping[str, int] = {}
        self._loader = loader
        self._loading: int | None = None
        self._failed: dict[int, tuple[Stamp, str]] = {}
        self._retiring: dict[asyncio.Task[None], int] = {}
        self._ended: list[int] = []

    def find(self, number: int | None = None, label: str | None = None) -> Version:
        name = self.entry.name
        if label is not None:
            if label not in self.labels:
                known = ", ".join(self.labels) or "none"
                raise Refusal(f"model '{name}' has no label {label!r:.80}. Its labels are: {known}")
            number = self.labels[label]
        if number is None and self.versions:
            return self.versions[max(self.versions)]
        if number in self.versions:
            return self.versions[number]
        if self._loading is not None and number in (None, self._loading):
            raise Refusal(f"version {self._loading} of model '{name}' is still loading", Code.UNAVAILABLE)
        failures = [f"; version {n} failed to load: {why}" for n, (_, why) in self._failed.items()]
        serving = ", ".join(map(str, sorted(self.versions))) or "none"
        problem = "no version available" if number is None else f"no version {number} (available: {serving})"
        raise Refusal(f"model '{name}' has {problem}{''.join(failures[:1])}", Code.NOT_FOUND)

    def statuses(self) -> list[Status]:
        """Highest version first."""
        errors = {number: error for number, (_, error) in self._failed.items()}
        found = {number: Status(number, "END", errors.get(number, "")) for number in (*self._ended, *errors)}
        found |= {number: Status(number, "UNLOADING") for number in self._retiring.values()}
        if self._loading is not None:
            found[self._loading] = Status(self._loading, "LOADING")
        found |= {number: Status(number, "AVAILABLE", errors.get(number, "")) for number in self.versions}
        return [found[number] for number in sorted(found, reverse=True)]

    def statuses_of(self, number: int | None, label: str | None) -> list[Status]:
        """Those of one version, or of all. Refuses if there is none."""
        if label is not None:
            number = self.labels[label] if label in self.labels else self.find(label=label).number
        statuses = [status for status in self.statuses() if number in (None, status.number)]
        if not statuses:
            self.find(number)
        return statuses

    async def refresh(self, retry: bool = False) -> None:
        """Loads what the policy wants, and only then lets go of the rest. A broken version is passed over."""
        on_disk = await self._look()
        self._failed = {n: failure for n, failure in self._failed.items() if n in on_disk and not retry}
        entry, kept = self.entry, list[int]()
        for number in sorted(on_disk, reverse=True):
            if len(kept) == entry.latest:
                break
            if entry.only is not None and number not in entry.only:
                continue
            origin, stamp = on_disk[number]
            is_loaded = number in self.versions and self.versions[number].stamp == stamp
            has_failed = number in self._failed and self._failed[number][0] == stamp
            if not (is_loaded or has_failed) and not await self._load(number, origin, stamp):
                return  # Its files are still changing. The next poll looks again.
            if number in self.versions:
                kept.append(number)
        if not self.label_problem():
            self.labels = entry.labels
        if kept:
            for number in self.versions.keys() - {*kept, *self.labels.values()}:
                self._retire(self.versions.pop(number))
            self._loader.metrics.version.labels(entry.name).set(max(self.versions))

    def label_problem(self) -> str | None:
        """Why the entry's labels can't be used: a label in use never moves to a version that can't answer."""
        lenient = self._loader.settings.allow_labels_for_unavailable
        for label, number in self.entry.labels.items():
            unchanged_or_new = self.labels.get(label) == number or (lenient and label not in self.labels)
            if number not in self.versions and not unchanged_or_new:
                return (
                    f"label '{label}' of model '{self.entry.name}' points to version {number}, which is not "
                    "available. Add that version, and cover it in model_version_policy"
                )
        return None

    def unload(self) -> None:
        while self.versions:
            self._retire(self.versions.popitem()[1])
        self._loader.metrics.version.labels(self.entry.name).set(0)

    async def _look(self) -> Mapping[int, tuple[Path | Functions, Stamp]]:
        if isinstance(self.entry.origin, Path):
            return await asyncio.to_thread(versions_at, self.entry.origin)
        return {1: (self.entry.origin, frozenset())}

    async def _load(self, number: int, origin: Path | Functions, stamp: Stamp) -> bool:
        """Returns False, having changed nothing, if the files changed meanwhile."""

        async def unchanged() -> bool:
            return (await self._look()).get(number) == (origin, stamp)

        name, loads = self.entry.name, self._loader.metrics.loads
        if self.versions:
            await asyncio.sleep(SETTLE_SECONDS)
            if not await unchanged():
                return False
        self._loading, start = number, time.perf_counter()
        try:
            version = await self._loader.load(name, number, origin, stamp)
            await replay_warmup(version)
            if not await unchanged():
                return False
        except Exception as error:
            reason = str(
                Refusal(str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}")
            )
            self._failed[number] = stamp, reason
            loads.labels(name, "failed").inc()
            logs.warning("a version failed to load", model=name, version=number, error=reason)
            return True
        finally:
            self._loading = None
        if number in self.versions:
            self._retire(self.versions[number])
        self.versions[number] = version
        self._failed.pop(number, None)
        loads.labels(name, "ok").inc()
        logs.info("loaded", model=name, version=number, seconds=round(time.perf_counter() - start, 3))
        return True

    def _retire(self, version: Version) -> None:
        task = asyncio.create_task(self._release(version))
        self._retiring[task] = version.number
        task.add_done_callback(self._retiring.pop)

    async def _release(self, version: Version) -> None:
        while version.busy:
            await asyncio.sleep(RELEASE_POLL_SECONDS)
        # A compiled function has cycles, and a quiet server might not collect them for a long time.
        version.signatures.clear()
        gc.collect()
        self._ended = [*self._ended, version.number][-REMEMBERED_VERSIONS:]
        logs.info("unloaded", model=version.name, version=version.number)
