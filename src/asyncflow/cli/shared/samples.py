"""Made-up inputs, for the arguments that a command isn't given."""

import re
from collections.abc import Iterable
from typing import Any

import click
import numpy as np

import asyncflow as af
from asyncflow.cli.shared.arguments import pairs, parameter_types
from asyncflow.frontend import nests
from asyncflow.frontend.calling.compiled_function import signature_of
from asyncflow.ir import STRING, Array, Dim, DType, SequenceType, TensorType, Trace, Type
from asyncflow.ir.dtypes import is_float
from asyncflow.ir.types import conflicts, loosened

Shape = tuple[int, ...]

shape_option = click.option(
    "--shape", "shapes", multiple=True, metavar="NAME=1x128", help="An input's shape. May be repeated."
)


def read_shapes(options: Iterable[str]) -> dict[str, Shape]:
    return {name: _shape(text) for name, text in pairs(options, "--shape NAME=1x128").items()}


def _shape(text: str) -> Shape:
    if not re.fullmatch(r"([0-9]{1,10}([x×,][0-9]{1,10})*)?", text.lower()):
        raise af.Error(f"a shape is written like 1x128, not {text!r}")
    return tuple(map(int, re.findall("[0-9]+", text)))


def completed(function: af.Function, given: dict[str, Any], shapes: dict[str, Shape]) -> dict[str, Any]:
    for name in given.keys() & shapes.keys():
        raise af.Error(f"{name!r} has both a value and a --shape")
    traces = signature_of(function).traces
    if not traces:
        return given | {name: _sample(shape, np.dtype(np.float32)) for name, shape in shapes.items()}
    known = shapes | {name: value.shape for name, value in given.items() if isinstance(value, np.ndarray)}
    trace = next((trace for trace in traces if _fits(trace, known)), traces[0])
    types = parameter_types(trace)
    for name in shapes:
        if len(types.get(name, ())) != 1:
            single = ", ".join(name for name in types if len(types[name]) == 1)
            raise af.Error(f"--shape names {name!r}, but the function's array inputs are: {single}")
    known |= {name: np.array(value, object).shape for name, value in given.items() if isinstance(value, list)}
    sizes = {
        size: actual
        for name, shape in known.items()
        for type in types.get(name, ())[:1]
        for size, actual in zip(getattr(type, "shape", None) or (), shape)
        if isinstance(size, Dim)
    }
    made = {
        each.name: nests.unflatten(
            each.tree, (_made_up(each.name, type, shapes.get(each.name), sizes) for type in types[each.name])
        )
        for each in trace.parameters
        if each.name not in given and (each.default is None or each.name in shapes)
        if types[each.name] or each.kind in ("positional", "keyword")
    }
    return made | given


def _fits(trace: Trace, shapes: dict[str, Shape]) -> bool:
    return not any(
        isinstance(type, TensorType) and conflicts(loosened(type), TensorType(shapes[name], type.dtype))
        for name, types in parameter_types(trace).items()
        if name in shapes
        for type in types
    )


def _made_up(name: str, type: Type, shape: Shape | None, sizes: dict[Dim, int]) -> Any:
    if isinstance(type, SequenceType):
        item = _made_up(name, type.item, shape, sizes)
        return item if type.optional else [item]
    if not isinstance(type, TensorType):
        return None
    if shape is None:
        if type.shape is None:
            raise af.Error(f"{name!r} may have any rank, so give its shape: --shape {name}=1x128")
        shape = tuple(sizes.get(size, 1) if isinstance(size, Dim) else size for size in type.shape)
    return _sample(shape, type.dtype)


def _sample(shape: Shape, dtype: DType) -> Array:
    try:
        if is_float(dtype) or dtype.kind == "c":
            return np.random.default_rng(0).random(shape, np.float32).astype(dtype)
        # One is in range as a token and as a mask, and is no zero to divide by.
        return np.full(shape, b"text" if dtype == STRING else 1, dtype)
    except (MemoryError, ValueError) as error:
        raise af.Error(f"can't make an input of shape {shape}: {error}") from None
