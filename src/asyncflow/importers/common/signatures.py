"""How a model's entry points are called, and what becomes of those that can't be imported."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from asyncflow.errors import Error
from asyncflow.frontend.module import REFUSED
from asyncflow.importers.common.folding import stored
from asyncflow.importers.common.tied_weights import tie_weights
from asyncflow.ir import Array, Parameter, Program, Signature


def distinct_names(names: Iterable[str], stem: str) -> list[str]:
    """For inputs or outputs whose names repeat, or were stripped from a file."""
    distinct: dict[str, None] = {}
    for at, name in enumerate(names):
        name = name or f"{stem}_{at}"
        while name in distinct:
            name += f"_{at}"
        distinct[name] = None
    return list(distinct)


def parameters_of(defaults: Mapping[str, Array | None], is_ordered: bool) -> tuple[Parameter, ...]:
    """A parameter for each input, which has a default or None.

    Where the format gives them no order, any that we chose could silently swap a caller's arguments. Then an
    input may come by position only if there is no doubt which it is.
    """
    parameters = [
        Parameter(name, default=None if value is None else (stored(value),))
        for name, value in defaults.items()
    ]
    if is_ordered or len(parameters) < 2:
        return tuple(parameters)
    required = [parameter for parameter in parameters if parameter.default is None]
    lone = required if len(required) == 1 else []
    return (*lone, *(replace(other, kind="keyword") for other in parameters if other not in lone))


def imported_program(signatures: Mapping[str, Signature], refused: Mapping[str, Error], file: str) -> Program:
    """Each signature has a record of those that were left out, which doesn't hold the file's path."""
    reasons = tuple((name, str(error).replace(f"{file}: ", "")) for name, error in sorted(refused.items()))
    record = {REFUSED: reasons} if reasons else {}
    program = Program(
        {name: replace(each, attributes={**each.attributes, **record}) for name, each in signatures.items()}
    )
    tie_weights(program)
    return program
