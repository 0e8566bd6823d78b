"""`asyncflow run`."""

import io
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np

import asyncflow as af
from asyncflow.bytecode.files import replace_file
from asyncflow.cli.shared.arguments import bound, read_arguments
from asyncflow.cli.shared.model import Model, chosen_signature, model_argument, signature_option
from asyncflow.frontend import nests
from asyncflow.frontend.interface import leaf_names
from asyncflow.ir import STRING, Array, TensorType
from asyncflow.ir.dtypes import as_array, portable


@click.command("run")
@model_argument()
@click.argument("arguments", nargs=-1, metavar="[NAME=FILE.npy|JSON]...")
@signature_option
@click.option("-o", "out", metavar="OUT.npz", help="Save the results here, instead of printing them.")
@click.option("--profile", metavar="TRACE.json", help="Save a Perfetto trace here, and print its summary.")
def command(
    model: Model, arguments: tuple[str, ...], signature: str | None, out: str | None, profile: str | None
) -> None:
    """Call a function of MODEL once."""
    if out is not None and Path(out).suffix.lower() != ".npz":
        raise af.Error(f"can't save {out}: the name must end in .npz")
    # Before the call, whose effects and time can't be taken back.
    for path in (out, profile):
        if path is not None and not Path(path).parent.is_dir():
            raise af.Error(f"can't save {path}: there is no folder {Path(path).parent}")
    functions = model.open()
    function = functions[chosen_signature(functions, signature)]
    call = bound(function, read_arguments(function, arguments))
    leaves, tree = nests.split(call() if profile is None else _profiled(call, profile))
    results = list(zip(leaf_names(tree), map(as_array, leaves)))
    if out is not None:
        replace_file(out, [_archive(results)])
    for name, array in results:
        click.echo(f"{name}: {TensorType(array.shape, array.dtype)}")
        if out is None:
            click.echo(np.array2string(array, separator=", ", max_line_width=110))


def _profiled(call: Callable[[], Any], path: str) -> Any:
    try:
        with af.profile() as profile:
            return call()
    finally:
        profile.save(path)
        click.echo(profile.summary(), err=True)


def _archive(results: list[tuple[str, Array]]) -> memoryview:
    # `np.savez` takes names as keywords, so it would trip over an output called "file".
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in results:
            if f"{name}.npy" in archive.NameToInfo:
                raise af.Error(f"two results would both be saved as {name!r}")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, _portable(name, array), allow_pickle=False)
    return content.getbuffer()


def _portable(name: str, array: Array) -> Array:
    """The same values, in a dtype that `np.load` reads with no pickle and no other package."""
    if array.dtype == STRING:
        if any(item.endswith(b"\0") for item in array.flat):
            raise af.Error(
                f"the result {name!r} has a string that ends in a zero byte, which .npz would drop"
            )
        return array.astype(np.bytes_)
    return array.astype(portable(array.dtype), copy=False)
