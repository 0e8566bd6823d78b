"""Programs and files for the format's tests."""

import io
from pathlib import Path

from asyncflow import bytecode
from asyncflow.bytecode import container
from asyncflow.bytecode.reader import SECTIONS
from asyncflow.ir import Container, Leaf, Parameter, Program, Signature, Trace
from asyncflow.ops.builder import Builder

HOME = Path(__file__).parents[2] / "bytecode"
EVERYTHING = (HOME / "v1" / "everything.aft").read_text(encoding="utf-8")


def everything():
    return bytecode.from_text(EVERYTHING)


def exported(graph):
    parameters = tuple(Parameter(f"x{index}") for index in range(len(graph.parameters)))
    results = Container("tuple", (Leaf(),) * len(graph.results))
    return Program({"main": Signature((Trace(graph, parameters, results),))})


def holding(attribute):
    """A program with nothing in it but this attribute."""
    return exported(Builder("main").finish([], {"held": attribute}))


def main_of(program):
    return program.signatures["main"].traces[0].graph


def held(program):
    return main_of(program).attributes["held"]


def through_bytes(program):
    return bytecode.decode(bytecode.encode(program))


def through_text(program):
    return bytecode.from_text(bytecode.to_text(program))


def as_lists(value):
    if type(value) is tuple:
        return [as_lists(item) for item in value]
    return {key: as_lists(item) for key, item in value.items()} if isinstance(value, dict) else value


def opened(file):
    """A file's sections, as lists that a test can change, and its tensor data."""
    sections, data = container.open_container(io.BytesIO(file), len(file), SECTIONS)
    return {name: as_lists(container.unpack(content)) for name, content in sections.items()}, bytearray(
        *data.parts([(0, data.length)])
    )


def sealed(sections, data, extra=()):
    """A file with correct checksums, whatever it holds. A section may be given already packed."""
    entries = [
        (name, True, content if isinstance(content, bytes) else container.pack(content))
        for name, content in sections.items()
    ]
    return b"".join(container.pieces([*entries, *extra], [bytes(data)]))
