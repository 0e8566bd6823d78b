"""What a request to a version must look like. It pickles, so a child process can read a request by it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from asyncflow.frontend.interface import DEFAULT_SIGNATURE, Interface, Port, default_signature
from asyncflow.serving.refusals import Code, Refusal


@dataclass(frozen=True)
class Ports:
    signature: str
    # With those that have a default.
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    emitted: Mapping[str, Port]

    @classmethod
    def of(cls, signature: str, interface: Interface) -> "Ports":
        inputs = interface.inputs | interface.overrides
        inputs = {name: replace(port, default=None) for name, port in inputs.items()}
        return cls(signature, inputs, interface.outputs, interface.emitted)

    @property
    def required(self) -> list[Port]:
        return [port for port in self.inputs.values() if not port.optional]


@dataclass(frozen=True)
class Contract:
    model: str
    version: int
    signatures: Mapping[str, Ports]
    # Why each of the model's other signatures could not be imported.
    refused: Mapping[str, str]
    max_request_bytes: int

    def ports(self, signature: str | None) -> Ports:
        """Those of the signature that a request means. TF Serving's clients often spell the default out."""
        if signature and signature in self.signatures:
            return self.signatures[signature]
        if (name := signature or DEFAULT_SIGNATURE) in self.refused:
            message = f"signature '{name}' of model '{self.model}' can't run: {self.refused[name]}"
            raise Refusal(message, Code.UNIMPLEMENTED)
        chosen = default_signature(self.signatures) if name == DEFAULT_SIGNATURE else None
        if chosen is None:
            problem = f"has no signature {signature!r:.80}" if signature else "has no default signature"
            message = f"model '{self.model}' {problem}. Set signature_name to one of: "
            raise Refusal(message + ", ".join(self.signatures), Code.FAILED_PRECONDITION)
        return self.signatures[chosen]
