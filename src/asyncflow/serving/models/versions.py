"""One loaded version of a model, and how it is made ready for traffic."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import trio

from asyncflow.errors import Error
from asyncflow.frontend.interface import DEFAULT_SIGNATURE, Interface, Port, default_signature
from asyncflow.ir import STRING, Array
from asyncflow.serving import logs
from asyncflow.serving.metrics import Metrics
from asyncflow.serving.models.batching import Batcher, Tensors
from asyncflow.serving.models.sources import Functions, Stamp, model_file
from asyncflow.serving.refusals import Code, Refusal
from asyncflow.serving.settings import Settings
from asyncflow.serving.transport.budget import Budget
from asyncflow.serving.transport.guest import Guest

# A made-up input may send a loop round for ever.
TRIAL_SECONDS = 10.0
# What to try for the free sizes after the first axis. An image model may refuse a small one.
TRIAL_SIZES = (8, 64)

# What a lone request calls, and what merged ones do, if they may be merged.
Forms = tuple[Interface, Interface | None]


@dataclass(eq=False)
class Version:
    name: str
    number: int
    # Its file or SavedModel folder, if it came from disk.
    path: Path | None
    stamp: Stamp
    signatures: dict[str, Batcher]
    settings: Settings
    requests_in_flight: int = 0

    @property
    def platform(self) -> str:
        if self.path is not None and self.path.is_dir():
            return "tensorflow_savedmodel"
        return "onnx_onnxv1" if self.path and self.path.suffix.lower() == ".onnx" else "asyncflow"

    @property
    def busy(self) -> bool:
        return self.requests_in_flight > 0 or any(batcher.busy for batcher in self.signatures.values())

    def signature_name(self, name: str | None) -> str:
        """The signature that a request means. TF Serving's clients often spell the default out."""
        if name in self.signatures:
            return name
        chosen = default_signature(self.signatures) if not name or name == DEFAULT_SIGNATURE else None
        if chosen is None:
            problem = f"has no signature {name!r:.80}" if name else "has no default signature"
            choices = ", ".join(self.signatures)
            message = f"model '{self.name}' {problem}. Set signature_name to one of: {choices}"
            raise Refusal(message, Code.FAILED_PRECONDITION)
        return chosen

    def batcher(self, signature: str | None) -> Batcher:
        return self.signatures[self.signature_name(signature)]


@dataclass
class Loader:
    open: Callable[[Path], Functions]
    settings: Settings
    metrics: Metrics
    # Without one, asyncflow runs async kernels on a trio loop of its own, in another thread.
    guest: Guest | None = None

    def __post_init__(self) -> None:
        self.budget = Budget(self.settings.max_request_bytes)

    async def load(self, name: str, number: int, origin: Path | Functions, stamp: Stamp) -> Version:
        path, interfaces = await asyncio.to_thread(self._compile, name, origin)
        batchers = {
            signature: Batcher(name, each, merged, self._caller, self.settings, self.metrics, self.budget)
            for signature, (each, merged) in interfaces.items()
        }
        return Version(name, number, path, stamp, batchers, self.settings)

    def _compile(self, name: str, origin: Path | Functions) -> tuple[Path | None, dict[str, Forms]]:
        path = None
        if isinstance(origin, Path):
            path = model_file(origin)
            origin = self.open(path)
        interfaces = {signature: Interface(function) for signature, function in origin.items()}
        if not interfaces:
            raise Error("the model has no signature to serve")
        return path, {signature: self._forms(name, signature, each) for signature, each in interfaces.items()}

    def _forms(self, name: str, signature: str, interface: Interface) -> Forms:
        self._warm(name, signature, interface)
        merged = self._merged(name, signature, interface)
        if merged is not None and merged is not interface:
            self._warm(name, signature, merged)
        return interface, merged

    def _warm(self, name: str, signature: str, interface: Interface) -> None:
        interface.compile()
        if self.settings.warmup_rounds and not (interface.has_effects or interface.kernels):
            trio.run(_try_out, name, signature, interface)

    def _caller(self, interface: Interface) -> Callable[[Tensors], Awaitable[Tensors]]:
        """A function without Python kernels needs no scheduler: it runs at once, or on a thread."""
        if self.guest is not None and interface.kernels:
            return partial(self.guest.run, interface.acall)
        return interface.acall

    def _merged(self, name: str, signature: str, interface: Interface) -> Interface | None:
        obstacle, fields = interface.why_not_per_row, {"model": name, "signature": signature}
        if not self.settings.max_batch_size:
            return None
        if obstacle is None:
            logs.info("batching is on: rows are proved independent", **fields)
            return interface
        # A failed batch is run again, which an effect must never be.
        if name in self.settings.force_batching and not interface.has_effects:
            logs.warning("batching is forced on, unproved", **fields, reason=obstacle)
            return interface
        if (optimistic := interface.optimistic()) is not None:
            logs.info("batching is on: rows are proved independent while nothing fails", **fields)
            return optimistic
        logs.info("batching is off", **fields, reason=obstacle)
        return None


async def _try_out(name: str, signature: str, interface: Interface) -> None:
    """A call on zeros, so that the first request pays for nothing. A model may rightly refuse them."""
    reason = f"it took over {TRIAL_SECONDS:g} s"
    with trio.move_on_after(TRIAL_SECONDS):
        for size in TRIAL_SIZES:
            try:
                required = (port for port in interface.inputs.values() if not port.optional)
                await interface.acall({port.name: _zeros(port, size, interface) for port in required})
                return
            except (Error, MemoryError) as error:
                reason = str(error)
    logs.info("a trial call on zeros did not finish", model=name, signature=signature, reason=reason)


def _zeros(port: Port, free_size: int, interface: Interface) -> Array:
    leading = {each.spec.shape[0] for each in interface.inputs.values() if each.spec.shape} - {None}
    shape = [
        size if isinstance(size, int) else 1 if axis == 0 or size in leading else free_size
        for axis, size in enumerate((None,) if port.spec.shape is None else port.spec.shape)
    ]
    return np.full(shape, b"", STRING) if port.spec.dtype == STRING else np.zeros(shape, port.spec.dtype)
