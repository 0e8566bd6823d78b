"""The exceptions that users catch."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

_PASSWORD = re.compile(r"(://[^/:@]*:|https?://(?=[^/:]*@))[^/\s]*(?=@)")
# As in a signed link. Other parameters stay, since they may be all that tells two inputs apart.
_SECRET_PARAMETER = re.compile(r"""(?i)([?&][\w.-]*(sig|token|key|secret|cred|pass|auth)[\w.-]*=)[^&\s'"]+""")


class Location(NamedTuple):
    """Where an op came from: a line of Python, or a named node of an imported model."""

    file: str
    line: int = 0
    name: str = ""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return f"{place} ({self.name})" if self.name else place


class Error(Exception):
    """The base of every error that asyncflow raises."""


class TraceError(Error):
    """A function does something that can't be compiled."""


class SignatureError(Error):
    """A call's arguments fit nothing that the function accepts."""


class FormatError(Error):
    """A file is damaged, or too new."""


class UnsupportedError(Error):
    """A model needs ops or kernels that are missing. The message lists them all."""


class MissingExtra(Error):
    """An optional dependency isn't installed."""


class OpError(Error):
    """An op failed while running. The kernel's exception is `__cause__`."""

    def __init__(self, op: str, location: Location | None, reason: str) -> None:
        super().__init__(f"{op} failed{f' at {location}' if location else ''}: {reason}")
        self.op = op
        self.location = location
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return OpError, (self.op, self.location, self.reason)


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wraps the import of an optional dependency, so that its absence says how to add it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("asyncflow"):
            raise
        raise MissingExtra(
            f"{purpose} needs the package '{error.name}'. "
            f'In a clone of asyncflow, run: pip install ".[{extra}]"'
        ) from error


def without_secrets(text: object) -> str:
    """A URL, or a message that quotes one, as it may be logged or stored."""
    return _SECRET_PARAMETER.sub(r"\1***", _PASSWORD.sub(r"\1***", str(text)))
