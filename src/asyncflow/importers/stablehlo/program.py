"""From a module that is a file of its own to a program."""

import re
from collections.abc import Sequence

from asyncflow.frontend.trace.recording import Tracing
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.common.signatures import imported_program
from asyncflow.importers.stablehlo.conversion import Conversion
from asyncflow.importers.stablehlo.module import Function, Module, Port
from asyncflow.importers.stablehlo.registry import dtype_of
from asyncflow.importers.stablehlo.values import Value, leaves_of
from asyncflow.ir import Container, Leaf, Parameter, Program, Signature, Trace, tensor

# JAX writes a path into a nest as Python would: params['dense'][0].bias
_PATH_PART = re.compile(r"[^\[\]'\".]+")
# Through this function, a module with symbolic sizes hands on its arguments, with their names.
_WRAPPED_MAIN = "_wrapped_jax_export_main"


def program_of(module: Module) -> Program:
    """@main is the one signature. Failing that, a lone public function is, and several keep their names."""
    public = [name for name, function in module.functions.items() if function.is_public]
    names = ["main"] if "main" in public else public
    if not names:
        raise ValueError("there is no public function")
    signatures = {name if len(names) > 1 else "main": Signature((_traced(module, name),)) for name in names}
    return imported_program(signatures, {}, module.file)


def is_token(port: Port) -> bool:
    return port.type.element.endswith(".token") or bool(port.attributes.get("jax.token"))


def _traced(module: Module, name: str) -> Trace:
    function, tracing = module.functions[name], Tracing(name)
    with tracing.active():
        arguments = [_argument(tracing, port) for port in function.inputs]
        returned = Conversion(module).call(name, arguments)
        results = [leaf.array for leaf in leaves_of(returned)]
        graph = tracing.finish(results)
    labels = [_output_label(port) for port in function.outputs if not is_token(port)]
    outputs = _names(labels if len(labels) == len(results) else [""] * len(results), "output")
    parameters = tuple(map(Parameter, _names(_input_labels(module, function), "input")))
    return Trace(graph, parameters, Container("dict", (Leaf(),) * len(outputs), outputs))


def _is_given(port: Port) -> bool:
    return not is_token(port) and "jax.global_constant" not in port.attributes


def _argument(tracing: Tracing, port: Port) -> Value:
    if is_token(port):
        return Value(None)
    if port.attributes.get("jax.global_constant") == "_platform_index":
        # The text doesn't say which platform is which, and each one's branch computes the same.
        return Value(dtype_of(port.type).type(0))
    if not _is_given(port):
        raise Unsupported("its symbolic sizes are arguments; save the text of `exported.mlir_module()`")
    if port.type.shape is None and not port.type.element.startswith("tuple"):
        raise Unsupported("an input's rank is unknown; export the model with a shape for each input")
    return Value(tracing.parameter(tensor(port.type.shape, dtype_of(port.type))))


def _input_labels(module: Module, function: Function) -> list[str]:
    ports = list(filter(_is_given, function.inputs))
    inner = list(filter(_is_given, module.functions.get(_WRAPPED_MAIN, function).inputs))
    named = inner if len(inner) == len(ports) else ports
    return [".".join(_PATH_PART.findall(port.attributes.get("jax.arg_info") or port.label)) for port in named]


def _output_label(port: Port) -> str:
    """The keys or fields that lead to it. A place in a tuple is no name."""
    parts = _PATH_PART.findall(port.attributes.get("jax.result_info", "").removeprefix("result"))
    return "" if all(part.isdigit() for part in parts) else ".".join(parts)


def _names(labels: Sequence[str], side: str) -> tuple[str, ...]:
    names = tuple(label or f"{side}_{at}" for at, label in enumerate(labels))
    return names if len(set(names)) == len(names) else _names([""] * len(labels), side)
