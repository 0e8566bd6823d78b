"""Pins what users type. To pin something new: `python -m tests.test_public_surface`, which only adds."""

import dataclasses
import inspect
from pathlib import Path

import click

import asyncflow as af
from asyncflow import batch, onnx_backend, serving
from asyncflow.cli import main

PINNED = Path(__file__).with_name("public_surface.txt")
# Users get these from other calls, and never construct them.
GIVEN = (af.Function, af.Module, af.DeviceArray, af.Error, batch.Summary)


def arguments(name, function):
    for at, each in enumerate(inspect.signature(function).parameters.values()):
        place = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f"{at}: "
        default = each.default
        shown = getattr(default, "__name__", None) or repr(default)
        yield f"{name}({place}{each.replace(annotation=each.empty, default=each.empty)}" + (
            ")" if default is each.empty else f"={shown})"
        )


def members(name, thing):
    yield name
    if inspect.ismodule(thing):
        for each in thing.__all__:
            yield from members(f"{name}.{each}", getattr(thing, each))
    elif inspect.isclass(thing):
        if "__init__" in vars(thing) and not issubclass(thing, GIVEN):
            yield from arguments(name, thing)
        fields = (
            [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        )
        for each in {*vars(thing), *fields}:
            if not each.startswith("_"):
                yield from members(f"{name}.{each}", getattr(thing, each, None))
    elif inspect.isfunction(thing) or inspect.ismethod(thing):
        yield from arguments(name, thing)


def flags():
    context = click.Context(main)
    for name in main.list_commands(context):
        for each in main.get_command(context, name).params:
            yield from (f"$ asyncflow {name} {flag}" for flag in [*each.opts, *each.secondary_opts])


def surface():
    modules = (af, batch, onnx_backend, serving)
    return {*flags(), *(line for module in modules for line in members(module.__name__, module))}


def pinned():
    return set(PINNED.read_text().splitlines())


def test_nothing_public_has_gone_or_changed():
    assert sorted(pinned() - surface()) == []


def test_everything_public_is_pinned():
    assert sorted(surface() - pinned()) == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | surface())))
