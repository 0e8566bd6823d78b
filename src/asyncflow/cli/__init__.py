"""The `asyncflow` command. Each module here is a subcommand, named after it, and defines `command`."""

import importlib
import pkgutil
from typing import Any

import click

import asyncflow
from asyncflow.cli.shared.exits import reported


class _Subcommands(click.Group):
    """Imports a subcommand only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        with reported():
            return super().invoke(ctx)


@click.group(cls=_Subcommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(asyncflow.__version__, prog_name="asyncflow")
def main() -> None:
    """Compile, inspect, run and serve tensor programs.

    MODEL is an .afb, .aft, .onnx, .tflite, .mlir, .mlirbc, .pb or .pbtxt file, a SavedModel folder, or
    file.py:function.
    """
