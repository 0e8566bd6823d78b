"""NVIDIA's libraries, through ctypes."""

import ctypes
from functools import cache
from typing import Any

from asyncflow.errors import Error, needs_extra


@cache
def library(name: str) -> Any:
    """Found as CuPy finds it: among NVIDIA's Python packages, or in a CUDA toolkit."""
    with needs_extra("cuda", "A CUDA device"):
        from cuda import pathfinder
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except (pathfinder.DynamicLibNotFoundError, OSError) as error:
        raise Error(
            f'CUDA\'s {name} is missing. In a clone of asyncflow, run: pip install ".[cuda]"'
        ) from error
