"""`asyncflow compile`."""

import os

import click

from asyncflow import bytecode
from asyncflow.cli.shared.model import Model, model_argument


@click.command("compile")
@model_argument(runs=False)
@click.option(
    "-o", "out", required=True, metavar="OUT.afb", help="The file to write: .afb, or .aft for text."
)
def command(model: Model, out: str) -> None:
    """Save MODEL as one file that runs without its framework."""
    program = model.program()
    bytecode.write(out, program)
    click.echo(f"Wrote {out}: {os.path.getsize(out):,} bytes, with {', '.join(program.signatures)}")
