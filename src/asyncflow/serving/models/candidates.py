"""What a version is made from. It is loaded again when any of that changes."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from asyncflow.errors import Error
from asyncflow.frontend.interface import Interface
from asyncflow.serving.models.files import Survey, survey
from asyncflow.serving.models.sources import Entry, Opener, versions_at
from asyncflow.serving.models.triton_config import Config, config_in

# Gives the function of another model, at a version or at its highest. Raises af.Error if there is none.
FindMember: TypeAlias = Callable[[str, int | None], Awaitable[Interface]]


@dataclass(frozen=True)
class Candidate:
    origin: Path | Opener
    config: Config = field(default_factory=Config)
    files: Survey = field(default_factory=Survey)
    # An ensemble's, by step; or why one of them is missing.
    members: tuple[Interface, ...] = ()
    problem: str | None = None


def look_at(entry: Entry) -> tuple[Config, Mapping[int, Path | Opener]]:
    """A model's config, and where each of its versions is."""
    if not isinstance(entry.origin, Path):
        return Config(), {1: entry.origin}
    if entry.mirror is not None and entry.mirror.root == entry.origin:
        entry.mirror.sync()
    config, versions = config_in(entry.origin), versions_at(entry.origin)
    # An ensemble's version is an empty folder, which Git and object stores lose.
    return config, versions or ({1: entry.origin} if config.steps or config.problem else {})


async def candidate(
    entry: Entry, origin: Path | Opener, config: Config, with_code: bool, find_member: FindMember
) -> Candidate:
    if not isinstance(origin, Path) or config.problem:
        return Candidate(origin, config, problem=config.problem)
    if config.steps:
        try:
            members = [await find_member(step.model, step.version) for step in config.steps]
        except Error as error:
            return Candidate(origin, config, problem=f"a member of the ensemble is missing: {error}")
        return Candidate(origin, config, members=tuple(members))

    def surveyed() -> Survey:
        if entry.mirror is not None:
            entry.mirror.fetch(origin)
        return survey(origin, config.file_name, with_code)

    return Candidate(origin, config, await asyncio.to_thread(surveyed))
