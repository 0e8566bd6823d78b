"""A version's functions made ready for traffic: compiled, tried out, and judged for batching."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import trio

import asyncflow as af
from asyncflow.errors import Error
from asyncflow.frontend.calling.compiled_function import Function, signature_of
from asyncflow.frontend.interface import Interface, Port
from asyncflow.ir import STRING, Array
from asyncflow.runtime import KernelScope
from asyncflow.runtime.waiting.shares import Share
from asyncflow.serving import logs
from asyncflow.serving.models.sources import Functions
from asyncflow.serving.settings import Settings

# A made-up input may send a loop round for ever.
TRIAL_SECONDS = 10.0
# What to try for the free sizes after the first axis. An image model may refuse a small one.
TRIAL_SIZES = (8, 64)

# What a lone request calls, and what merged ones do, if they may be merged.
Forms = tuple[Interface, Interface | None]


def interfaces_of(functions: Functions, scope: KernelScope) -> dict[str, Interface]:
    """With their kernels to be found in `scope`, and one share of the cores."""
    if not functions:
        raise Error("the model has no signature to serve")
    share = Share()
    return {
        name: Interface(
            Function(
                each.__name__,
                signature_of(each),
                dataclasses.replace(each._options, scope=scope, share=share),
            )
        )
        for name, each in functions.items()
    }


def forms_of(model: str, signature: str, interface: Interface, settings: Settings) -> Forms:
    merged = _merged(model, signature, interface, settings)
    for each in {interface, merged or interface}:
        each.compile()
    return interface, merged


def try_out(model: str, forms: Mapping[str, Forms], seconds: float = TRIAL_SECONDS) -> None:
    for signature, (interface, merged) in forms.items():
        for each in {interface, merged or interface}:
            if not (each.has_effects or each.kernels):
                trio.run(_try_out, model, signature, each, seconds)


def precompile(open: Callable[[Path], Functions], path: Path, converts: bool) -> Any:
    """For a child process. Fills the compile cache, and if it `converts`, gives what rebuilds the module.

    None of the user's code runs here: kernels that do nothing stand in for theirs.
    """
    scope, recipe = KernelScope(), None
    with scope.active():
        functions = open(path)
        # The server can do any of this itself, and will report what is wrong.
        with suppress(Exception):
            if converts:
                recipe = functions.__reduce__()
                functions = _rebuilt(recipe)
            for function in functions.values():
                interface = Interface(function)
                for name in interface.kernels:
                    af.op(_stand_in, name=name, returns=af.Spec([], "bool"), per_row=True)
                if function._options.device == "cpu":
                    interface.compile()
                    if interface.why_not_per_row and (optimistic := interface.optimistic()):
                        optimistic.compile()
                    # A single row may need code of its own.
                    try_out("", {"": (interface, None)}, TRIAL_SECONDS / 10)
    return recipe


def reopened(open: Callable[[Path], Functions], path: Path, recipe: Any) -> Functions:
    return open(path) if recipe is None else _rebuilt(recipe)


def _rebuilt(recipe: Any) -> Functions:
    functions: Functions = recipe[0](*recipe[1])
    return functions


async def _stand_in(*_: Any) -> None:
    pass


def _merged(model: str, signature: str, interface: Interface, settings: Settings) -> Interface | None:
    obstacle, fields = interface.why_not_per_row, {"model": model, "signature": signature}
    if not settings.max_batch_size:
        return None
    if obstacle is None:
        logs.info("batching is on: rows are proved independent", **fields)
        return interface
    # A failed batch is run again, which an effect must never be.
    if model in settings.force_batching and not interface.has_effects:
        logs.warning("batching is forced on, unproved", None, **fields, reason=obstacle)
        return interface
    if (optimistic := interface.optimistic()) is not None:
        logs.info("batching is on: rows are proved independent while nothing fails", **fields)
        return optimistic
    logs.info("batching is off", **fields, reason=obstacle)
    return None


async def _try_out(model: str, signature: str, interface: Interface, seconds: float) -> None:
    """A call on zeros, so that the first request pays for nothing. A model may rightly refuse them."""
    reason = f"it took over {seconds:g} s"
    with trio.move_on_after(seconds):
        for size in TRIAL_SIZES:
            try:
                required = (port for port in interface.inputs.values() if not port.optional)
                await interface.acall({port.name: _zeros(port, size, interface) for port in required})
                return
            except (Error, MemoryError) as error:
                reason = str(error)
    logs.info("a trial call on zeros did not finish", model=model, signature=signature, reason=reason)


def _zeros(port: Port, free_size: int, interface: Interface) -> Array:
    leading = {each.spec.shape[0] for each in interface.inputs.values() if each.spec.shape} - {None}
    shape = [
        size if isinstance(size, int) else 1 if axis == 0 or size in leading else free_size
        for axis, size in enumerate((None,) if port.spec.shape is None else port.spec.shape)
    ]
    return np.full(shape, b"", STRING) if port.spec.dtype == STRING else np.zeros(shape, port.spec.dtype)
