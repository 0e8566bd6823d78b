"""Gives memory that has been freed back to the system."""

import ctypes
import sys


def trim_heap() -> None:
    """glibc keeps what is freed in the middle of its heap, until it is asked."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(ctypes.c_size_t(0))
