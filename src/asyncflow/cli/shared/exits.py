"""Turns errors into one message on stderr and an exit code."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import click

from asyncflow.errors import Error, OpError
from asyncflow.runtime.waiting.fresh_imports import FreshLoader

INTERRUPTED = 130


class Mistake(click.ClickException):
    """The user can put this right."""

    exit_code = 2


class Failure(click.ClickException):
    """The run began, and failed."""

    exit_code = 1


def _in_users_code(error: BaseException) -> str | None:
    """The error as one line, if it came from or through a file that the command imported for the user."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if isinstance(frame.f_globals.get("__loader__"), FreshLoader):
            return f"{frame.f_code.co_filename}:{line}: {type(error).__name__}: {error}"
    return None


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
        message = _in_users_code(error)
        if message is None and isinstance(error, OSError):
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        if message is None:
            raise
        raise Mistake(message) from None
