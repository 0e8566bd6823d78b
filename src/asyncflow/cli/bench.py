"""`asyncflow bench`."""

import time

import click
import numpy as np

from asyncflow.cli.shared.arguments import bound, read_arguments
from asyncflow.cli.shared.model import Model, chosen_signature, model_argument, signature_option
from asyncflow.cli.shared.samples import completed, read_shapes, shape_option
from asyncflow.cli.shared.timing import repeated, timed
from asyncflow.cli.shared.units import duration
from asyncflow.frontend import nests
from asyncflow.ir import TensorType


@click.command("bench")
@model_argument()
@click.argument("arguments", nargs=-1, metavar="[NAME=FILE.npy|JSON]...")
@signature_option
@shape_option
@click.option(
    "--seconds", type=click.FloatRange(0, 86400), default=2.0, show_default=True, help="How long to measure."
)
def command(
    model: Model, arguments: tuple[str, ...], signature: str | None, shapes: tuple[str, ...], seconds: float
) -> None:
    """Time a function of MODEL.

    Inputs that aren't given are made up: random floats, and ones for integers. Sizes that share a name
    are equal, and any other open size is 1.
    """
    wanted = read_shapes(shapes)
    start = time.perf_counter()
    functions = model.open()
    load = time.perf_counter() - start
    function = functions[chosen_signature(functions, signature)]
    inputs = completed(function, read_arguments(function, arguments), wanted)
    call = bound(function, inputs)
    first = timed(call)
    times = np.array(list(repeated(call, seconds)))
    for name, value in inputs.items():
        shown = (
            TensorType(value.shape, value.dtype) if isinstance(value, np.ndarray) else nests.describe(value)
        )
        click.echo(f"input       {name}: {shown}")
    click.echo(f"load        {duration(load)}\nfirst call  {duration(first)}")
    for label, percentile in (("fastest", 0), ("median", 50), ("p99", 99)):
        click.echo(f"{label:<12}{duration(float(np.percentile(times, percentile)))}")
    click.echo(f"calls       {len(times):,}, at {len(times) / times.sum():,.1f} a second")
