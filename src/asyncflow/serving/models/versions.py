"""One loaded version of a model."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from asyncflow.frontend.interface import Interface
from asyncflow.runtime import KernelScope
from asyncflow.serving.facilities import Facilities
from asyncflow.serving.models.batching import Batcher
from asyncflow.serving.models.contract import Contract
from asyncflow.serving.models.files import Contents
from asyncflow.serving.models.statistics import Statistics
from asyncflow.serving.models.triton_config import Config
from asyncflow.serving.settings import Settings


@dataclass(eq=False)
class Version:
    contract: Contract
    # Its file or SavedModel folder, if it came from disk.
    path: Path | None
    signatures: dict[str, Batcher]
    # Its Python kernels, and their connections.
    scope: KernelScope
    settings: Settings
    facilities: Facilities
    statistics: Statistics
    config: Config
    # The functions that an ensemble was built from.
    members: tuple[Interface, ...]
    loaded_at: float = field(default_factory=time.time)
    contents: Contents = field(default_factory=Contents)
    requests_in_flight: int = 0

    def __post_init__(self) -> None:
        self.name, self.number = self.contract.model, self.contract.version

    @property
    def platform(self) -> str:
        if self.config.steps:
            return "ensemble"
        if self.path is not None and self.path.is_dir():
            return "tensorflow_savedmodel"
        return "onnx_onnxv1" if self.path and self.path.suffix.lower() == ".onnx" else "asyncflow"

    @property
    def busy(self) -> bool:
        return self.requests_in_flight > 0 or any(batcher.busy for batcher in self.signatures.values())

    def batcher(self, signature: str | None) -> Batcher:
        return self.signatures[self.contract.ports(signature).signature]
