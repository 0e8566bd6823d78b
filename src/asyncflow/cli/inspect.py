"""`asyncflow inspect`."""

import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np

import asyncflow as af
from asyncflow import bytecode
from asyncflow.bytecode.files import replace_file
from asyncflow.cli.drawing import Panel, draw
from asyncflow.cli.shared.model import Model, chosen_signature, model_argument
from asyncflow.cli.shared.units import counted, size, type_name
from asyncflow.frontend.calling.compiled_function import signature_of
from asyncflow.frontend.interface import input_names, leaf_names
from asyncflow.frontend.module import program_of
from asyncflow.ir import Fixed, Program, Resource, Trace
from asyncflow.ir.encoded import Encoded
from asyncflow.ir.graph import flat_attributes
from asyncflow.ir.stored import TensorPool, functions_of, tensor_bytes
from asyncflow.passes.rows import optimistic_form, prove_rows
from asyncflow.runtime import Executable
from asyncflow.runtime.waiting.kernel_scope import active_scope
from asyncflow.runtime.waiting.kernels import python_ops


@click.command("inspect")
@model_argument()
@click.option("--signature", metavar="NAME", help="Show this function alone.")
@click.option("--text", is_flag=True, help="Print the whole program in the .aft text form.")
@click.option("--graph", metavar="OUT.svg", help="Draw the dataflow, with its chains.")
@click.option(
    "--plan", is_flag=True, help="Print the segments, the fused kernels, and the ops left to NumPy."
)
def command(model: Model, signature: str | None, text: bool, graph: str | None, plan: bool) -> None:
    """Show what MODEL takes, gives and holds."""
    if text + plan + (graph is not None) > 1:
        raise af.Error("choose one of --text, --graph and --plan")
    if graph is not None and Path(graph).suffix.lower() != ".svg":
        raise af.Error(f"can't save {graph}: the name must end in .svg")
    if text:
        program = model.program()
        if signature is not None:
            chosen = program.signatures[chosen_signature(program.signatures, signature)]
            program = Program({signature: chosen}, program.initialisers)
        # As bytes, so that a redirected file is UTF-8 whatever the console's encoding is.
        sys.stdout.buffer.write(bytecode.to_text(program).encode())
        return
    functions = model.open()
    if signature is not None:
        functions = {signature: functions[chosen_signature(functions, signature)]}
    program = program_of(functions)
    if graph is not None:
        # A function's traces mostly differ in their types alone, so one of each is drawn.
        panels = [_panel(*next(_entries(name, function))) for name, function in functions.items()]
        replace_file(graph, [draw(panels).encode()])
        click.echo(f"Wrote {graph}")
    elif plan:
        for name, function in functions.items():
            for title, _, executable in _entries(name, function):
                click.echo(f"{title}\n{textwrap.indent(executable.describe(), '  ')}")
    else:
        for name, reason in getattr(functions, "refused", {}).items():
            click.echo(f"signature {name} can't run: {reason}\n")
        click.echo("\n".join(_summary(program)))


def _titled(name: str, traces: tuple[Trace, ...]) -> list[str]:
    return [
        name if len(traces) == 1 else f"{name}, trace {at + 1} of {len(traces)}" for at in range(len(traces))
    ]


def _entries(name: str, function: af.Function) -> Iterator[tuple[str, Trace, Executable]]:
    for title, compiled in zip(_titled(name, signature_of(function).traces), function._compiled):
        yield title, compiled.trace, compiled.executable


def _panel(title: str, trace: Trace, executable: Executable) -> Panel:
    return Panel(title, executable.lowered, input_names(trace), leaf_names(trace.results))


def _summary(program: Program) -> Iterator[str]:
    for name, signature in program.signatures.items():
        for title, trace in zip(_titled(name, signature.traces), signature.traces):
            yield f"signature {title}"
            yield from _ends(trace)
            if trace is signature.traces[0]:
                yield f"  rows    {_verdict(trace)}"
            yield ""
    for label, text in _contents(program):
        yield textwrap.fill(text, 110, initial_indent=f"{label:<13}", subsequent_indent=" " * 13)


def _verdict(trace: Trace) -> str:
    obstacle = prove_rows(trace).obstacle
    if obstacle is None:
        return "independent, so calls may be batched"
    if optimistic_form(trace) is not None:
        return f"independent while nothing fails, so the daemon may batch calls: {obstacle}"
    return f"not proved independent: {obstacle}"


def _ends(trace: Trace) -> Iterator[str]:
    rows, values = [], iter(trace.graph.parameters)
    for parameter in trace.parameters:
        note = "" if parameter.default is None else " (optional)"
        if isinstance(parameter.tree, Fixed):
            rows.append(("static", parameter.name, f"{parameter.tree.spelling}{note}"))
        for name in leaf_names(parameter.tree, parameter.name):
            rows.append(("input", name, f"{next(values).type}{note}"))
    rows += [
        ("output", name, type_name(value.type))
        for name, value in zip(leaf_names(trace.results), trace.graph.results)
    ]
    width = max((len(name) for _, name, _ in rows), default=0)
    return (f"  {role:<8}{name:<{width}}  {type}" for role, name, type in rows)


def _contents(program: Program) -> Iterator[tuple[str, str]]:
    graphs = functions_of(program)
    ops = [op for graph in graphs for op in graph.ops]
    counts = ", ".join(f"{name}×{count}" for name, count in Counter(op.name for op in ops).most_common())
    yield "ops", f"{len(ops):,} in {counted(len(graphs), 'function')}" + (f": {counts}" if ops else "")

    attributes = list(flat_attributes(value for op in ops for value in op.attributes.values()))
    resources = dict.fromkeys(item for item in attributes if isinstance(item, Resource))
    tensors = TensorPool()
    for item in (*attributes, *(array for resource in resources for array in resource.state)):
        if isinstance(item, np.ndarray | Encoded):
            tensors.index(np.asarray(item))
    total = sum(len(tensor_bytes(array)) for array in tensors.arrays)
    yield "weights", f"{size(total)} in {counted(len(tensors.arrays), 'tensor')}"
    if resources:
        kinds = Counter(resource.kind for resource in resources)
        yield "state", ", ".join(counted(count, kind) for kind, count in kinds.items())
    kernels = {
        name: active_scope().candidates(name)
        for name in (op.attributes["kernel"] for op in python_ops(graphs))
    }
    if kernels:
        yield "kernels", ", ".join(name + ("" if kernels[name] else " (needs --ops)") for name in kernels)
    yield "fingerprint", bytecode.fingerprint(program)
