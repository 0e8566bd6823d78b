"""`asyncflow compare`."""

import math
import statistics
from dataclasses import replace
from typing import Any, NamedTuple

import click
import numpy as np

import asyncflow as af
from asyncflow.bytecode.verifier import verified
from asyncflow.bytecode.writer import file_pieces
from asyncflow.cli.shared.arguments import bound, read_arguments
from asyncflow.cli.shared.exits import Failure
from asyncflow.cli.shared.model import Model, chosen_signature, model_argument, signature_option
from asyncflow.cli.shared.samples import completed, read_shapes, shape_option
from asyncflow.cli.shared.timing import repeated
from asyncflow.cli.shared.units import duration
from asyncflow.frontend import nests
from asyncflow.frontend.interface import leaf_names
from asyncflow.frontend.module import program_of
from asyncflow.ir import STRING, Array, TensorType
from asyncflow.ir.dtypes import as_array, is_float


class Outcome(NamedTuple):
    outputs: dict[str, Array]
    seconds: float
    stored_bytes: int


@click.command("compare")
@model_argument(metavar="A")
@click.argument("other", metavar="B")
@click.argument("arguments", nargs=-1, metavar="[NAME=FILE.npy|JSON]...")
@signature_option
@shape_option
@click.option("--tolerance", type=float, metavar="T", help="Exit with 1 if an output's error is past this.")
@click.option(
    "--seconds",
    type=click.FloatRange(0, 86400),
    default=0.5,
    show_default=True,
    help="How long to time each.",
)
def command(
    model: Model,
    other: str,
    arguments: tuple[str, ...],
    signature: str | None,
    shapes: tuple[str, ...],
    tolerance: float | None,
    seconds: float,
) -> None:
    """Run the models A and B on the same inputs, and print how far B's outputs are from A's.

    An output's error is its largest difference, over the largest magnitude in A's. --precision narrows B
    alone. Inputs that aren't given are made up, as by `bench`.
    """
    if tolerance is not None and not tolerance >= 0:
        raise af.Error(f"--tolerance must be 0 or more, not {tolerance}")
    wanted, made_up, outcomes = read_shapes(shapes), None, []
    for own in (replace(model, precision=None), replace(model, source=other)):
        functions = own.open()
        function = functions[chosen_signature(functions, signature)]
        given = read_arguments(function, arguments)
        if made_up is None:
            made_up = {name: x for name, x in completed(function, given, wanted).items() if name not in given}
        outcomes.append(_outcome(function, made_up | given, seconds))
        del functions, function  # So that both needn't fit in memory at once.
    if made_up:
        click.echo(f"Made up: {', '.join(made_up)}. Real inputs give a truer error.\n")

    errors, lines = {}, [["output", "error", "largest difference", "cosine"]]
    for name, expected, actual in _paired(*(outcome.outputs for outcome in outcomes)):
        errors[name], *figures = _differences(expected, actual)
        lines.append([name, f"{errors[name]:.3g}", *figures])
    _print(lines)
    click.echo()
    labels = model.source, other + (f" in {model.precision}" if model.precision else "")
    costs = [[label, duration(x.seconds), f"{x.stored_bytes:,} bytes"] for label, x in zip(labels, outcomes)]
    _print([["model", "time", "size"], *costs])
    if past := [name for name, error in errors.items() if tolerance is not None and not error <= tolerance]:
        raise Failure(f"the error is past the tolerance of {tolerance:g} in {', '.join(past)}")
    if unlike := [name for name, error in errors.items() if math.isinf(error)]:
        raise Failure(f"the models disagree outright in {', '.join(unlike)}")


def _outcome(function: af.Function, inputs: dict[str, Any], seconds: float) -> Outcome:
    """The outputs are the first call's, since a model may have state."""
    call = bound(function, inputs)
    leaves, tree = nests.split(call())
    outputs = dict(zip(leaf_names(tree), map(as_array, leaves)))
    size = sum(map(len, file_pieces(verified(program_of({"main": function})))))
    return Outcome(outputs, statistics.median(repeated(call, seconds)), size)


def _paired(
    first: dict[str, Array], second: dict[str, Array]
) -> list[tuple[str, Array | None, Array | None]]:
    """By name. A lone output is matched whatever it is called."""
    if len(first) == len(second) == 1:
        second = dict(zip(first, second.values()))
    return [(name, first.get(name), second.get(name)) for name in first | second]


def _differences(expected: Array | None, actual: Array | None) -> tuple[float, str, str]:
    """The error, and two more figures as text. The error is infinite where no number can say it."""
    if expected is None or actual is None:
        return math.inf, f"only in {'B' if expected is None else 'A'}", ""
    if expected.shape != actual.shape or (expected.dtype == STRING) != (actual.dtype == STRING):
        return math.inf, " against ".join(str(TensorType(x.shape, x.dtype)) for x in (expected, actual)), ""
    if not any(is_float(x.dtype) or x.dtype.kind == "c" for x in (expected, actual)):
        # Labels, tokens and flags are right or wrong, however near their numbers are.
        count = int(np.count_nonzero(expected != actual))
        return count / max(expected.size, 1), f"{count:,} of {expected.size:,} differ", ""
    wide = complex if "c" in (expected.dtype.kind, actual.dtype.kind) else float
    a, b = expected.astype(wide).ravel(), actual.astype(wide).ravel()
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return math.inf, "NaN or infinity in one", ""
    a, b = a[finite], b[finite]
    with np.errstate(all="ignore"):
        largest, unit = float(np.abs(a - b).max(initial=0)), float(np.abs(a).max(initial=0)) or 1.0
        a, b = a / unit, b / unit
        cosine = np.vdot(a, b).real / (np.linalg.norm(a) * np.linalg.norm(b))
    return largest / unit, f"{largest:.3g}", f"{cosine:.6f}" if np.isfinite(cosine) else ""


def _print(lines: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())
