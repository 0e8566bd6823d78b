"""Which of a file's columns feed each input, and which are kept."""

from __future__ import annotations

import fnmatch
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from asyncflow.errors import Error

T = TypeVar("T")

MAX_LISTED_COLUMNS = 30


class MissingColumn(Error):
    pass


@dataclass(frozen=True)
class Selection:
    """Columns by the names that one file gives them."""

    feeds: Mapping[str, tuple[str, ...]]
    # By the name that each has in the output.
    kept: Mapping[str, str]

    @property
    def fed(self) -> list[str]:
        return list(dict.fromkeys(column for columns in self.feeds.values() for column in columns))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.fed, *self.kept.values()]))

    def kept_from(self, by_column: Mapping[str, T]) -> dict[str, T]:
        """The kept columns' entries, under their names in the output."""
        return {name: by_column[own] for name, own in self.kept.items()}


@dataclass(frozen=True)
class Wanted:
    """Columns as the user names them. A term is a name, names with commas between them, or a glob."""

    feeds: Mapping[str, tuple[str, ...]]
    keep: tuple[str, ...]
    # Inputs that may have no column, and inputs that take numbers.
    optional: frozenset[str]
    numeric: frozenset[str]

    def select(self, header: Sequence[str]) -> Selection:
        feeds = {}
        for name, terms in self.feeds.items():
            try:
                feeds[name] = tuple(column for term in terms for _, column in _matches(term, header))
            except MissingColumn as error:
                if name not in self.optional:
                    raise MissingColumn(
                        f"{error} for input '{name}'. {_listed(header)}. "
                        f"Choose with --column {name}=COLUMN, or gather several with --column {name}=A,B,C"
                    ) from None
        try:
            kept = dict(match for term in self.keep for match in _kept(term, header))
        except MissingColumn as error:
            raise MissingColumn(f"{error} to --keep. {_listed(header)}") from None
        if not feeds:
            raise MissingColumn(f"no column is named after an input. {_listed(header)}. Use --column")
        return Selection(feeds, kept)

    def select_nested(self, outermost: Sequence[str], paths: Iterable[str]) -> Selection:
        """Nested fields are columns too, as `features.age`, where the outermost ones won't do."""
        with suppress(MissingColumn):
            selection = self.select(outermost)
            if selection.feeds.keys() == self.feeds.keys():
                return selection
        return self.select(list(paths))

    def names_found(self, header: Sequence[str]) -> int:
        terms = [*self.keep, *(term for terms in self.feeds.values() for term in terms)]
        return len({plain(name) for term in terms for name in term.split(",")} & set(map(plain, header)))

    def settled(self, first: Selection) -> Wanted:
        """Globs mean what they meant in the first file, even if a later one orders its columns otherwise."""
        keep = (own if name == own else f"{name}={own}" for name, own in first.kept.items())
        return replace(self, feeds={**self.feeds, **first.feeds}, keep=tuple(keep))


def plain(name: str) -> str:
    """A name without the differences that people don't see or don't mean."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\ufeff", "").casefold().split())


def _kept(term: str, header: Sequence[str]) -> list[tuple[str, str]]:
    """A term that names no column may be NEW_NAME=COLUMN."""
    try:
        return _matches(term, header)
    except MissingColumn:
        if "=" not in term:
            raise
    name, _, column = term.partition("=")
    found = _matches(column, header)
    if len(found) > 1:
        raise Error(f"--keep {term} gives {len(found)} columns one name. Use a --keep for each")
    return [(name, found[0][1])]


def _matches(term: str, header: Sequence[str]) -> list[tuple[str, str]]:
    """Pairs of the name that the user knows and the file's own."""
    found = [name for name in header if name == term] or [n for n in header if plain(n) == plain(term)]
    if len(found) > 1:
        remedy = "Rename one" if len(set(found)) == 1 else "Give its exact name, with --column or --keep"
        raise Error(f"{len(found)} columns could be {term!r}: {', '.join(map(repr, found))}. {remedy}")
    if found:
        return [(term, found[0])]
    if "," in term:
        return [match for part in term.split(",") for match in _matches(part.strip(), header)]
    globbed = [name for name in header if name.strip() and fnmatch.fnmatchcase(plain(name), plain(term))]
    if not globbed:
        raise MissingColumn(f"there is no column {term!r}")
    return [(name.strip(), _matches(name, header)[0][1]) for name in globbed]


def _listed(header: Sequence[str]) -> str:
    names = [f"{name!r:.40}" for name in header[:MAX_LISTED_COLUMNS]]
    return f"The columns are: {', '.join(names) or 'none'}{', ...' * (len(header) > len(names))}"
