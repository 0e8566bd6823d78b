"""How a function is to be run."""

import operator
from dataclasses import dataclass, field

from asyncflow.backends.cpu.clusters import HOST_IS_SUPPORTED
from asyncflow.backends.cpu.weights import pack_weights
from asyncflow.backends.names import full_name
from asyncflow.errors import Error
from asyncflow.ir import Program
from asyncflow.passes.precision import require_precision
from asyncflow.runtime.waiting.kernel_scope import KernelScope, active_scope
from asyncflow.runtime.waiting.shares import Share


@dataclass(frozen=True)
class Options:
    device: str = "cpu"
    threads: int | None = None
    jit: bool = True
    keep_on_device: bool = False
    # For graphs that are still to be traced. Those of a loaded program have been narrowed.
    precision: str | None = None
    # Off only in tests, which check that folding and merging change nothing.
    optimise: bool = True
    # Whether the ops have been through placement, so that their devices are to be obeyed.
    placed: bool = False
    # Where the names of its Python kernels are looked up.
    scope: KernelScope = field(default_factory=active_scope, compare=False, repr=False)
    # The functions that have the same one count as one model when the cores are shared out.
    share: Share = field(default_factory=Share, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", full_name(self.device))
        require_precision(self.precision)
        if self.threads is not None and not (
            hasattr(self.threads, "__index__") and operator.index(self.threads) > 0
        ):
            raise Error(f"threads must be a positive integer or None, not {self.threads!r}")

    @property
    def is_native(self) -> bool:
        """Whether it runs on the CPU's generated kernels."""
        return self.jit and self.device == "cpu" and HOST_IS_SUPPORTED

    def adopt(self, program: Program) -> Program:
        """Changes a program that nothing else has yet, to hold its weights as the kernels need them."""
        if self.is_native:
            pack_weights(program)
        return program
