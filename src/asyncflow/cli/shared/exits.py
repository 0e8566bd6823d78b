"""Turns errors into one message on stderr and an exit code."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import click

from asyncflow.errors import Error, OpError

INTERRUPTED = 130


class Mistake(click.ClickException):
    """The user can put this right."""

    exit_code = 2


class Failure(click.ClickException):
    """The run began, and failed."""

    exit_code = 1


def users_files() -> set[str]:
    """The Python files that this command has imported for the user."""
    context = click.get_current_context(silent=True)
    files: set[str] = set() if context is None else context.meta.setdefault(__name__, set())
    return files


def in_users_code(error: BaseException) -> str | None:
    """The error as one line, if it came from or through one of the user's files."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in users_files()]
    return f"{frames[-1].filename}:{frames[-1].lineno}: {type(error).__name__}: {error}" if frames else None


@contextmanager
def reported() -> Iterator[None]:
    """Only a fault in asyncflow itself still gives a traceback."""
    try:
        yield
    except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
        raise
    except KeyboardInterrupt:
        click.echo("Interrupted.", err=True)
        raise click.exceptions.Exit(INTERRUPTED) from None
    except OpError as error:
        raise Failure(str(error)) from None
    except MemoryError as error:
        raise Failure(f"out of memory. {error}".strip()) from None
    except Error as error:
        raise Mistake(str(error)) from None
    except Exception as error:
        message = in_users_code(error)
        if message is None and isinstance(error, OSError):
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        if message is None:
            raise
        raise Mistake(message) from None
