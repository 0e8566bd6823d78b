"""Which columns feed each input, and which are kept."""

from __future__ import annotations

import fnmatch
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from asyncflow.errors import Error

MAX_LISTED_COLUMNS = 30


class MissingColumn(Error):
    pass


def plain(name: str) -> str:
    """A name without the differences that people don't see or don't mean."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\ufeff", "").casefold().split())


class Header:
    """Columns' names, found by a term: a name, names with commas between them, or a glob."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names: list[str] = []
        self._alike: dict[str, list[str]] = {}
        self.extend(names)

    def extend(self, names: Iterable[str]) -> Header:
        """With those that it doesn't have yet, however they are spelt."""
        for key, name in [(key, name) for name in names if (key := plain(name)) not in self._alike]:
            self.names.append(name)
            self._alike.setdefault(key, []).append(name)
        return self

    def __contains__(self, name: str) -> bool:
        return plain(name) in self._alike

    def find(self, name: str) -> str | None:
        alike = self._alike.get(plain(name), [])
        found = [own for own in alike if own == name] or alike
        if len(found) > 1:
            remedy = "Rename one" if len(set(found)) == 1 else "Give its exact name, with --column or --keep"
            raise Error(f"{len(found)} columns could be {name!r}: {', '.join(map(repr, found))}. {remedy}")
        return found[0] if found else None

    def matches(self, term: str) -> list[tuple[str, str]]:
        """Pairs of the name that the user knows and the header's own."""
        own = self.find(term)
        if own is not None:
            return [(term, own)]
        if "," in term:
            return [match for part in term.split(",") for match in self.matches(part.strip())]
        pattern = re.compile(fnmatch.translate(plain(term)))
        globbed = {name for key, names in self._alike.items() if key and pattern.match(key) for name in names}
        if not globbed:
            raise MissingColumn(f"there is no column {term!r}")
        return [(name.strip(), self.find(name) or name) for name in self.names if name in globbed]

    def listed(self) -> str:
        names = [f"{name!r:.40}" for name in self.names[:MAX_LISTED_COLUMNS]]
        return f"The columns are: {', '.join(names) or 'none'}{', ...' * (len(self.names) > len(names))}"


@dataclass(frozen=True)
class Selection:
    """Columns by the names that a header gives them."""

    feeds: Mapping[str, tuple[str, ...]]
    # By the name that each has in the output.
    kept: Mapping[str, str]
    # What a null stands for, by input and column.
    fills: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    @cached_property
    def fed(self) -> list[str]:
        return list(dict.fromkeys(column for columns in self.feeds.values() for column in columns))

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.kept.values(), *self.fed]))


@dataclass(frozen=True)
class Wanted:
    """Columns as the user names them, by terms."""

    feeds: Mapping[str, tuple[str, ...]]
    keep: tuple[str, ...]
    # Inputs that may have no column at all.
    optional: frozenset[str]
    # Columns that a file has besides its own, from its folders' names.
    besides: tuple[str, ...] = ()

    @cached_property
    def terms(self) -> list[str]:
        terms = [*self.keep, *(term for terms in self.feeds.values() for term in terms)]
        return [part.strip() for term in terms for part in term.split(",")]

    def select(self, names: Iterable[str]) -> Selection:
        header, feeds = Header(names).extend(self.besides), {}
        for name, terms in self.feeds.items():
            try:
                feeds[name] = tuple(column for term in terms for _, column in header.matches(term))
            except MissingColumn as error:
                if name not in self.optional:
                    raise MissingColumn(
                        f"{error} for input '{name}'. {header.listed()}. "
                        f"Choose with --column {name}=COLUMN, or gather several with --column {name}=A,B,C"
                    ) from None
        try:
            kept = dict(match for term in self.keep for match in _kept(term, header))
        except MissingColumn as error:
            raise MissingColumn(f"{error} to --keep. {header.listed()}") from None
        if not feeds:
            raise MissingColumn(f"no column is named after an input. {header.listed()}. Use --column")
        return Selection(feeds, kept)

    def select_nested(self, outermost: Sequence[str], paths: Sequence[str]) -> Selection:
        """Nested fields are columns too, as `features.age`, where the outermost ones won't do."""
        with suppress(MissingColumn):
            selection = self.select(outermost)
            if selection.feeds.keys() == self.feeds.keys() or len(paths) == len(outermost):
                return selection
            if self.select(paths).feeds.keys() == selection.feeds.keys():
                return selection
        return self.select(paths)

    def names_found(self, names: Iterable[str]) -> int:
        return len(set(map(plain, self.terms)) & set(map(plain, names)))

    def is_named_in(self, names: Iterable[str]) -> bool:
        """Then more columns would change nothing."""
        header = Header(names)
        return all(term in header or term.partition("=")[2] in header for term in self.terms)


def _kept(term: str, header: Header) -> list[tuple[str, str]]:
    """A term that names no column may be NEW_NAME=COLUMN."""
    try:
        return header.matches(term)
    except MissingColumn:
        if "=" not in term:
            raise
    name, _, column = term.partition("=")
    found = header.matches(column)
    if len(found) > 1:
        raise Error(f"--keep {term} gives {len(found)} columns one name. Use a --keep for each")
    return [(name, found[0][1])]
