"""Plans and runs functions: async values, segments, the trio executor and profiling."""

from asyncflow.runtime.executable import Executable
from asyncflow.runtime.options import Options

__all__ = ["Executable", "Options"]
