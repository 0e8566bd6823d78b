"""Gives back the resident memory that LLVM has finished with, on Linux."""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_C_LIBRARY = ctypes.CDLL(None)


def unmap_clean_pages(library: str) -> None:
    """A page that is needed again comes back from the file. The library must never be unloaded."""
    for start, end in _clean_ranges(library):
        _C_LIBRARY.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def trim_heap() -> None:
    if hasattr(_C_LIBRARY, "malloc_trim"):  # Only glibc has it.
        _C_LIBRARY.malloc_trim(ctypes.c_size_t(0))


@cache
def _clean_ranges(library: str) -> tuple[tuple[int, int], ...]:
    with suppress(OSError):
        return tuple(_read_only_mappings(Path("/proc/self/smaps").read_text(errors="replace"), library))
    return ()


def _read_only_mappings(smaps: str, library: str) -> Iterator[tuple[int, int]]:
    candidate = None
    for line in smaps.splitlines():
        first, *fields = line.split(maxsplit=5)
        if not first.endswith(":"):
            is_wanted = "w" not in fields[0] and fields[-1].rpartition("/")[2].startswith(library)
            candidate = first if is_wanted else None
        # A read-only mapping may have been relocated before it was sealed. Its changes would be lost.
        elif candidate and first == "Anonymous:" and fields[0] != "0":
            candidate = None
        elif candidate and first == "Swap:" and fields[0] == "0":
            start, end = candidate.split("-")
            yield int(start, 16), int(end, 16)
