"""A loaded program."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from asyncflow import bytecode
from asyncflow.errors import Error, SignatureError, UnsupportedError
from asyncflow.frontend.calling.compiled_function import Function, signature_of
from asyncflow.ir import Program
from asyncflow.runtime import Executable, Options
from asyncflow.runtime.waiting.kernel_scope import require_current
from asyncflow.runtime.waiting.kernels import python_ops, require_distinct_names

# A signature's attribute: the name of each other one of its model that could not be imported, and why.
REFUSED = "refused_signatures"


class NoSuchSignature(SignatureError, KeyError):
    __str__ = Error.__str__  # KeyError would quote the message.


class RefusedSignature(UnsupportedError, KeyError):
    __str__ = Error.__str__


class Module(Mapping[str, Function]):
    """A read-only mapping from signature name to function.

    `refused` gives the reason for each signature of an imported model that was left out.
    """

    def __init__(self, program: Program, options: Options) -> None:
        for initialiser in program.initialisers:
            Executable(initialiser, Options(jit=False)).call(())
        self._options = options
        self._functions = {
            name: Function(name, signature, options) for name, signature in program.signatures.items()
        }
        self.refused = _refusals(program)

    def __getitem__(self, name: str) -> Function:
        if name in self.refused:
            raise RefusedSignature(f"the signature {name!r} can't run: {self.refused[name]}")
        if name not in self._functions:
            raise NoSuchSignature(f"there is no signature {name!r}; this module has {list(self._functions)}")
        return self._functions[name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        example = next(iter(self._functions), "main")
        raise SignatureError(f"{self!r} holds functions: choose one, as in module[{example!r}](...)")

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __len__(self) -> int:
        return len(self._functions)

    def __repr__(self) -> str:
        return f"<asyncflow module with signatures {list(self._functions)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (bytecode.encode(program_of(self)), self._options)

    @property
    def fingerprint(self) -> str:
        """A hex digest of the program and its weights, variables included, the same in every process."""
        return bytecode.fingerprint(program_of(self))


def _refusals(program: Program) -> dict[str, str]:
    refused = {}
    for signature in program.signatures.values():
        pairs = signature.attributes.get(REFUSED)
        # A file's attributes may hold anything.
        for pair in pairs if isinstance(pairs, tuple) else ():
            match pair:
                case str(name), str(reason) if name not in program.signatures:
                    refused[name] = reason
    return refused


def program_of(functions: Mapping[str, Function]) -> Program:
    """The initialisers have run, and what they did is in the resources, so they are left out."""
    signatures = {}
    for name, function in functions.items():
        if not isinstance(name, str) or not isinstance(function, Function):
            raise Error(f"expected a dict from name to @af.function, but {name!r} maps to {function!r:.80}")
        signatures[name] = signature_of(function)
        if not signatures[name].traces:
            raise SignatureError(f"'{name}' has no trace yet: call it, or use .trace(af.Spec(...), ...)")
    program = Program(signatures)
    require_distinct_names(python_ops(program.graphs()))
    return program


def program_to_save(functions: Mapping[str, Function]) -> Program:
    program = program_of(functions)
    require_current(python_ops(program.graphs()))
    return program


def _unpickle(data: bytes, options: Options) -> Module:
    return Module(options.adopt(bytecode.decode(data)), options)
