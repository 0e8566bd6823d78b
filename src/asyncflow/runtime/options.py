"""How a function is to be run."""

import operator
from dataclasses import dataclass

from asyncflow.errors import Error


@dataclass(frozen=True)
class Options:
    device: str = "cpu"
    threads: int | None = None
    jit: bool = True
    # Off only in tests, which check that folding and merging change nothing.
    optimise: bool = True

    def __post_init__(self) -> None:
        if self.device != "cpu":
            raise Error(f"there is no device {self.device!r}; this machine has 'cpu'")
        if self.threads is not None and not (
            hasattr(self.threads, "__index__") and operator.index(self.threads) > 0
        ):
            raise Error(f"threads must be a positive integer or None, not {self.threads!r}")
