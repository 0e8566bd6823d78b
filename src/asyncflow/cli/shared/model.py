"""MODEL, and the options that say how to open it."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import click

import asyncflow as af
from asyncflow import bytecode
from asyncflow.cli.shared.imports import import_ops, import_source, ops_option
from asyncflow.frontend.calling.compiled_function import signature_of
from asyncflow.frontend.calling.python_function import TracedFunction
from asyncflow.frontend.interface import default_signature
from asyncflow.frontend.module import program_to_save
from asyncflow.ir import Program
from asyncflow.passes.precision import BITS, narrowed_program
from asyncflow.runtime import Options

signature_option = click.option(
    "--signature", metavar="NAME", help="The function to use. By default serving_default, or the only one."
)

precision_option = click.option(
    "--precision", type=click.Choice(list(BITS)), help="Narrow its products and convolutions to this."
)

_READING = (
    ops_option,
    click.option(
        "--input", "feeds", multiple=True, metavar="NAME", help="A GraphDef's feed. May be repeated."
    ),
    click.option(
        "--output", "fetches", multiple=True, metavar="NAME", help="A GraphDef's fetch. May be repeated."
    ),
    click.option("--tag", "tags", multiple=True, metavar="TAG", help="A SavedModel's tag. May be repeated."),
    precision_option,
)
_RUNNING = (
    click.option("--device", metavar="NAME", help="cpu (the default), cuda:N or stream:N."),
    click.option("--threads", type=click.IntRange(min=1), metavar="N", help="By default, one for each core."),
    click.option("--no-jit", is_flag=True, help="Run the NumPy kernels alone."),
)


@dataclass(frozen=True)
class Model:
    """What the command line says of a model. It pickles, so that a worker can open the model too."""

    source: str
    ops: tuple[str, ...] = ()
    feeds: tuple[str, ...] = ()
    fetches: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    device: str | None = None
    threads: int | None = None
    no_jit: bool = False
    precision: str | None = None

    @property
    def python(self) -> tuple[str, str] | None:
        """The file and the function's name, if MODEL is `file.py:function`."""
        if self.source.endswith(".py"):
            raise af.Error(f"name the function too, as in {self.source}:predict")
        file, _, name = self.source.rpartition(":")
        return (file, name) if file.endswith(".py") else None

    def open(self) -> Mapping[str, af.Function]:
        """Its functions by name. One from `file.py:function` has that name, and may have no trace yet."""
        import_ops(self.ops)
        if self.python is None:
            return af.load(
                self.source,
                device=self.device or "cpu",
                threads=self.threads,
                jit=not self.no_jit,
                precision=self.precision,
                inputs=_names(self.feeds),
                outputs=_names(self.fetches),
                tags=_names(self.tags),
            )
        if self.feeds or self.fetches or self.tags:
            raise af.Error("--input, --output and --tag don't apply to a Python function")
        return {name: self._configured(name, each) for name, each in _functions_in(*self.python).items()}

    def program(self) -> Program:
        """What a file of it would hold. Bytecode and text are read as they stand, with nothing run."""
        plain = not (self.feeds or self.fetches or self.tags)
        if plain and Path(self.source).suffix.lower() in (".afb", ".aft"):
            import_ops(self.ops)
            return narrowed_program(bytecode.read(self.source), self.precision)
        # Without the JIT, loading leaves the weights as they are stored.
        return program_to_save(replace(self, no_jit=True).open())

    def _configured(self, name: str, function: af.Function) -> af.Function:
        """With these options over its own. Once it has traces, it accepts just what its file would."""
        own = function._options
        options = Options(self.device or own.device, self.threads or own.threads, own.jit and not self.no_jit)
        options = replace(options, precision=self.precision or own.precision)
        if isinstance(function, TracedFunction) and not signature_of(function).traces:
            return TracedFunction(function._python, function._static, options)
        if own.precision not in (None, options.precision):
            raise af.Error(f"'{name}' has been traced with precision={own.precision!r}: change that instead")
        program = narrowed_program(
            Program({name: signature_of(function)}), None if own.precision else self.precision
        )
        return af.Function(name, program.signatures[name], options)


def _names(options: tuple[str, ...]) -> list[str] | None:
    """TensorFlow's own tools take such names with commas between them."""
    return [name.strip() for option in options for name in option.split(",")] or None


def _functions_in(file: str, name: str) -> Mapping[str, af.Function]:
    module = import_source(file)
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if isinstance(found, Mapping) and all(isinstance(each, af.Function) for each in found.values()):
        return found
    if not callable(found):
        known = [name for name, value in vars(module).items() if isinstance(value, af.Function)]
        raise af.Error(f"{file} has no function {name!r}" + (f"; it has {', '.join(known)}" if known else ""))
    return {name: found if isinstance(found, af.Function) else af.function(found)}


def model_argument(
    *, runs: bool = True, metavar: str = "MODEL"
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Adds MODEL and its options to a command, which gets them as one `model`.

    Without `runs`, it leaves out --device, --threads and --no-jit.
    """

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def with_model(**given: Any) -> Any:
            own = {field.name: given.pop(field.name) for field in fields(Model) if field.name in given}
            return command(model=Model(**own), **given)

        decorated: Callable[..., Any] = with_model
        for option in reversed((click.argument("source", metavar=metavar), *_READING, *_RUNNING * runs)):
            decorated = option(decorated)
        return decorated

    return decorate


def chosen_signature(names: Mapping[str, Any], name: str | None) -> str:
    """The signature that `--signature` means."""
    listed = ", ".join(names) or "none"
    name = default_signature(names) if name is None else name
    if name is None:
        raise af.Error(f"choose a function with --signature. The model has: {listed}")
    # A module explains a signature that it had to leave out, when it is asked for it.
    if name not in [*names, *getattr(names, "refused", ())]:
        raise af.Error(f"there is no signature {name!r}. The model has: {listed}")
    return name
