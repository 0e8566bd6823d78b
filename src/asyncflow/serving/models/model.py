"""One model's versions: which are serving, which have failed, and the swap from one to the next."""

import asyncio
import gc
import time
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from asyncflow.errors import Error
from asyncflow.serving import logs
from asyncflow.serving.models.candidates import Candidate, FindMember, candidate, look_at
from asyncflow.serving.models.files import Contents
from asyncflow.serving.models.loader import CodeFailure, Loader, public_text
from asyncflow.serving.models.sources import Entry, Opener, Policy
from asyncflow.serving.models.triton_config import Config
from asyncflow.serving.models.versions import Version
from asyncflow.serving.refusals import Code, Refusal, withheld

# Files must stand unchanged for this many seconds before they are worth loading.
SETTLE_SECONDS = 0.1
REMEMBERED_VERSIONS = 8
RELEASE_POLL_SECONDS = 0.05
# A failed load is tried again after the first, and then after twice as long each time, up to the second.
RETRY_SECONDS = 1.0, 60.0


@dataclass(frozen=True)
class Failure:
    candidate: Candidate
    # For clients, and for the operator.
    reason: str
    detail: str
    # Whether the fault lies outside the version, as with a store that is down.
    may_pass: bool
    delay: float
    retry_at: float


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
    def __init__(self, entry: Entry, loader: Loader, find_member: FindMember) -> None:
        self.entry = entry
        self.enabled = True
        self.versions: dict[int, Version] = {}
        self.labels: Mapping[str, int] = {}
        # Why the entry's labels are not in use, if they aren't.
        self.refused_labels: str | None = None
        self.failed: dict[int, Failure] = {}
        self._loader, self._settings, self._metrics = loader, loader.settings, loader.facilities.metrics
        self._find_member, self._config = find_member, Config()
        self._policy = entry.policy
        self._on_disk: Mapping[int, Path | Opener] = {}
        self._loading: int | None = None
        self._retiring: dict[asyncio.Task[None], Version] = {}
        self._ended: list[int] = []

    @property
    def held(self) -> list[Version]:
        """The versions that serve, and those that are finishing their requests."""
        return [*self.versions.values(), *self._retiring.values()]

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
        failures = [f"; version {n} failed to load: {each.reason}" for n, each in self.failed.items()]
        serving = ", ".join(map(str, sorted(self.versions))) or "none"
        problem = "no version available" if number is None else f"no version {number} (available: {serving})"
        raise Refusal(f"model '{name}' has {problem}{''.join(failures[:1])}", Code.NOT_FOUND)

    def statuses(self) -> list[Status]:
        """Highest version first."""
        errors = {number: failure.reason for number, failure in self.failed.items()}
        found = {number: Status(number, "END", errors.get(number, "")) for number in (*self._ended, *errors)}
        found |= {each.number: Status(each.number, "UNLOADING") for each in self._retiring.values()}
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

    async def refresh(self, looks: bool = True) -> None:
        """Loads what the policy wants, and only then lets go of the rest. A broken version is passed over."""
        entry, kept = self.entry, list[int]()
        if (looks or not self._on_disk) and not await self._look(entry):
            return
        latest, only = self._policy
        self.failed = {number: each for number, each in self.failed.items() if number in self._on_disk}
        for number in sorted(self._on_disk, reverse=True):
            if len(kept) == latest:
                break
            if only is not None and number not in only:
                continue
            is_due = looks or number in self.failed or number not in self.versions
            if is_due and not await self._update(number):
                return  # Its files are still changing. The next poll looks again.
            if number in self.versions:
                kept.append(number)
        self.refused_labels = self._label_problem(entry)
        if not self.refused_labels:
            self.labels = entry.labels
        if kept:
            for number in self.versions.keys() - {*kept, *self.labels.values()}:
                self._retire(self.versions.pop(number))
            self._metrics.version.labels(entry.name).set(max(self.versions))

    def _label_problem(self, entry: Entry) -> str | None:
        """Why the entry's labels can't be used: a label in use never moves to a version that can't answer."""
        lenient = self._settings.allow_labels_for_unavailable
        for label, number in entry.labels.items():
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
        self._metrics.version.labels(self.entry.name).set(0)

    async def wait_until_released(self) -> None:
        await asyncio.gather(*self._retiring)

    async def _look(self, entry: Entry) -> bool:
        """Returns False if the config is being rewritten: for a moment it is empty, which is valid."""
        config, on_disk = await asyncio.to_thread(look_at, entry)
        if self.versions and (config, config.policy) != (self._config, self._config.policy):
            await asyncio.sleep(SETTLE_SECONDS)
            again, on_disk = await asyncio.to_thread(look_at, entry)
            if (again, again.policy) != (config, config.policy):
                return False
        self._config, self._on_disk = config, on_disk
        # TF Serving's config wins, if it says anything. A config.pbtxt that can't be read changes nothing.
        if entry.policy != Policy():
            self._policy = entry.policy
        elif not config.problem:
            self._policy = config.policy
        return True

    def _candidate(self, number: int) -> Awaitable[Candidate]:
        origin, with_code = self._on_disk[number], self._settings.allow_code
        return candidate(self.entry, origin, self._config, with_code, self._find_member)

    async def _update(self, number: int) -> bool:
        """Loads a version, if it is new or has changed. Returns False if its files changed meanwhile."""
        found = await self._candidate(number)
        loaded, failure = self.versions.get(number), self.failed.get(number)
        if failure is not None and failure.candidate != found:
            failure = None
        if failure is not None and asyncio.get_running_loop().time() < failure.retry_at:
            return True
        if loaded is not None and await _is_current(loaded, found):
            self.failed.pop(number, None)
            return True
        if self.versions and failure is None:
            await asyncio.sleep(SETTLE_SECONDS)
            if await self._candidate(number) != found:
                return False
        # While a version is tried again, its error stays in view.
        self._loading = None if failure else number
        try:
            return await self._load(number, found)
        except Exception as error:
            self._note_failure(number, error, found, failure)
            return True
        finally:
            self._loading = None

    async def _load(self, number: int, found: Candidate) -> bool:
        if found.problem:
            raise Error(found.problem)
        start, stamps = time.perf_counter(), found.files.watched(found.files.beside)
        contents = await asyncio.to_thread(Contents().updated, stamps)
        version = await self._loader.load(self.entry.name, number, found)
        try:
            now = (await self._candidate(number)).files.watched(stamps)
            if not found.files.needed.items() <= now.items() <= stamps.items():
                return False
            version.contents = contents.updated(now)
            if number in self.versions:
                self._retire(self.versions[number])
            self.versions[number] = version
        finally:
            if self.versions.get(number) is not version:
                await self._loader.close(version)
        self.failed.pop(number, None)
        self._metrics.loads.labels(version.name, "ok").inc()
        logs.info("loaded", model=version.name, version=number, seconds=round(time.perf_counter() - start, 3))
        return True

    def _note_failure(self, number: int, error: Exception, found: Candidate, last: Failure | None) -> None:
        detail = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        cause, may_pass = None, False
        if isinstance(error, CodeFailure):
            reason, cause, may_pass = withheld(error.summary), error.__cause__, error.may_pass
        elif isinstance(error, Error):
            reason = Refusal(public_text(detail, found.origin))
        else:
            reason, cause = withheld(type(error).__name__), error
        delay = min(2 * last.delay, RETRY_SECONDS[1]) if last else RETRY_SECONDS[0]
        retry_at = asyncio.get_running_loop().time() + delay
        self.failed[number] = Failure(found, str(reason), detail, may_pass, delay, retry_at)
        self._metrics.loads.labels(self.entry.name, "failed").inc()
        if last is None or last.detail != detail:
            logs.warning(
                "a version failed to load", cause, model=self.entry.name, version=number, error=detail
            )

    def _retire(self, version: Version) -> None:
        task = asyncio.create_task(self._release(version))
        self._retiring[task] = version
        task.add_done_callback(self._retiring.pop)

    async def _release(self, version: Version) -> None:
        while version.busy:
            await asyncio.sleep(RELEASE_POLL_SECONDS)
        await self._loader.close(version)
        folder, mirror = self._on_disk.get(version.number), self.entry.mirror
        is_wanted = version.number in (*self.versions, self._loading) or folder == self.entry.origin
        if mirror is not None and isinstance(folder, Path) and not is_wanted:
            await asyncio.to_thread(mirror.drop, folder)
        if self._loader.is_serving:
            # A compiled function has cycles, and a quiet server might not collect them for a long time.
            gc.collect()
            logs.info("unloaded", model=version.name, version=version.number)
        self._ended = [*self._ended, version.number][-REMEMBERED_VERSIONS:]


async def _is_current(version: Version, found: Candidate) -> bool:
    if found.problem or (version.config, version.members) != (found.config, found.members):
        return False
    stamps = found.files.watched(version.contents.stamps)
    if stamps != version.contents.stamps:
        contents = await asyncio.to_thread(version.contents.updated, stamps)
        # A file that the version has come to write itself is no longer watched.
        if not contents.digests.items() <= version.contents.digests.items():
            return False
        version.contents = contents
    return True
