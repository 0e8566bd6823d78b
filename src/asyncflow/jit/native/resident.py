"""Takes a shared library's unchanged pages out of this process's resident memory, on Linux."""

import ctypes
import mmap
from contextlib import suppress
from pathlib import Path


def unmap_clean_pages(library: str) -> None:
    """A page that is needed again comes back from the file."""
    with suppress(OSError):
        lines = Path("/proc/self/smaps").read_text(errors="replace").splitlines()
        advise = ctypes.CDLL(None).madvise
        advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        candidate = None
        for line in lines:
            first, *fields = line.split(maxsplit=5)
            if not first.endswith(":"):
                is_wanted = "w" not in fields[0] and fields[-1].rpartition("/")[2].startswith(library)
                candidate = first if is_wanted else None
            # A read-only mapping may have been relocated before it was sealed. Its changes would be lost.
            elif candidate and first == "Anonymous:" and fields[0] != "0":
                candidate = None
            elif candidate and first == "Swap:" and fields[0] == "0":
                start, end = (int(address, 16) for address in candidate.split("-"))
                advise(start, end - start, mmap.MADV_DONTNEED)
