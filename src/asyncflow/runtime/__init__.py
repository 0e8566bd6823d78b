"""Plans and runs functions: async values, segments, the trio executor and profiling."""

from asyncflow.runtime.executable import Executable
from asyncflow.runtime.options import Options
from asyncflow.runtime.recoveries import observing_recoveries
from asyncflow.runtime.waiting.kernel_scope import KernelScope
from asyncflow.runtime.waiting.kernels import observing_kernels

__all__ = ["Executable", "KernelScope", "Options", "observing_kernels", "observing_recoveries"]
