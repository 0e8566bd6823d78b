"""How a function is to be run."""

import operator
from dataclasses import dataclass

from asyncflow.backends.names import full_name
from asyncflow.errors import Error


@dataclass(frozen=True)
class Options:
    device: str = "cpu"
    threads: int | None = None
    jit: bool = True
    keep_on_device: bool = False
    # Off only in tests, which check that folding and merging change nothing.
    optimise: bool = True
    # Whether the ops have been through placement, so that their devices are to be obeyed.
    placed: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", full_name(self.device))
        if self.threads is not None and not (
            hasattr(self.threads, "__index__") and operator.index(self.threads) > 0
        ):
            raise Error(f"threads must be a positive integer or None, not {self.threads!r}")
