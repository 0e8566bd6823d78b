"""Gives memory that has been freed back to the system."""

import ctypes
import mmap
import sys
from typing import Any

_C_LIBRARY: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
# Trimming is worth its time once this much has been freed.
TRIM_BYTES = 2**23


def trim_heap() -> None:
    """glibc keeps what is freed in the middle of its heap, until it is asked."""
    if hasattr(_C_LIBRARY, "malloc_trim"):
        _C_LIBRARY.malloc_trim(ctypes.c_size_t(0))


def discard(start: int, length: int) -> None:
    """Frees the whole pages among these bytes, which nothing may read again."""
    first, last = (
        -(-start // mmap.PAGESIZE) * mmap.PAGESIZE,
        (start + length) // mmap.PAGESIZE * mmap.PAGESIZE,
    )
    if _C_LIBRARY is not None and first < last:
        _C_LIBRARY.madvise(ctypes.c_void_p(first), ctypes.c_size_t(last - first), mmap.MADV_DONTNEED)
