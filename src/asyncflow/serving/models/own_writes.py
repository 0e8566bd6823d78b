"""The files that a version's own code writes in its folder, such as a log. They are not worth a reload."""

import os
import sys
import traceback
from functools import cache
from pathlib import Path
from typing import Any

# By the real path of a version's folder, the real paths of those files.
_WRITTEN: dict[str, set[str]] = {}


def own_writes(folder: Path) -> set[str]:
    """From the first call on. The set goes on growing."""
    _listen()
    return _WRITTEN.setdefault(os.path.join(os.path.realpath(folder), ""), set())


@cache
def _listen() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and not isinstance(args[0], int):
        file = os.path.realpath(os.fsdecode(args[0]))
        for folder in filter(file.startswith, list(_WRITTEN)):
            callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
            if any(caller.startswith(folder) for caller in callers):
                _WRITTEN[folder].add(file)
