"""Functions that a Triton config describes: an ensemble of models, or one with its tensors reshaped.

Each is traced into one function, so its parts are fused and overlapped as those of any other are.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from asyncflow.errors import Error, Location
from asyncflow.frontend.calling.compiled_function import Function
from asyncflow.frontend.interface import Interface
from asyncflow.frontend.spec import Spec, type_of_spec
from asyncflow.frontend.trace.locations import located
from asyncflow.frontend.trace.recording import Tracing
from asyncflow.ir import Container, Leaf, Parameter, Signature, Trace
from asyncflow.ir.dtypes import dtype_name
from asyncflow.runtime import Options
from asyncflow.serving.models.triton_config import CONFIG_FILE, Config, Tensor

Traced = dict[str, Any]


def ensemble(name: str, config: Config, members: Sequence[Interface]) -> Function:
    """`members` has the function of each step."""

    def run_steps(tensors: Traced) -> Traced:
        left = list(zip(config.steps, members))
        while left:
            ready = [at for at, (step, _) in enumerate(left) if set(step.inputs.values()) <= tensors.keys()]
            if not ready:
                missing = sorted(set(left[0][0].inputs.values()) - tensors.keys())
                raise Error(
                    f"step '{left[0][0].model}' waits for {missing[0]!r}, which no earlier step makes"
                )
            step, member = left.pop(ready[0])
            try:
                outputs = member.call({own: tensors[shared] for own, shared in step.inputs.items()})
            except Error as error:
                raise Error(f"step '{step.model}': {error}") from None
            for own, shared in step.outputs.items():
                if own not in outputs:
                    raise Error(f"'{step.model}' has no output {own!r}. It has: {', '.join(outputs)}")
                if shared in tensors:
                    raise Error(f"{shared!r} is made twice")
                tensors[shared] = outputs[own]
        for output in config.outputs.keys() - tensors.keys():
            raise Error(f"no step makes the output {output!r}")
        return {output: tensors[output] for output in config.outputs}

    if not config.inputs or not config.outputs:
        raise Error(f"{CONFIG_FILE}: an ensemble must list its inputs and outputs")
    specs = {each: _spec(each, tensor, config) for each, tensor in config.inputs.items()}
    return _traced(name, config, specs, run_steps, members[0].options)


def reshaped(function: Function, config: Config) -> Function:
    if all(tensor.reshape is None for tensor in (*config.inputs.values(), *config.outputs.values())):
        return function
    interface = Interface(function)
    specs = {name: port.spec for name, port in interface.inputs.items() if not port.optional}
    specs |= {name: _spec(name, tensor, config) for name, tensor in config.inputs.items()}
    return _traced(interface.name, config, specs, interface.call, interface.options)


def _spec(name: str, tensor: Tensor, config: Config) -> Spec:
    if tensor.dtype is None:
        raise Error(f"{CONFIG_FILE}: input {name!r} needs a data_type")
    sizes = [None if size < 0 else size for size in tensor.dims]
    return Spec(["batch", *sizes] if config.max_batch_size else sizes, tensor.dtype)


def _traced(
    name: str, config: Config, specs: Mapping[str, Spec], body: Callable[[Traced], Traced], options: Options
) -> Function:
    tracing, rows = Tracing("main"), int(bool(config.max_batch_size))
    try:
        with tracing.active(), located(Location(CONFIG_FILE)):
            inputs = {each: tracing.parameter(type_of_spec(spec)) for each, spec in specs.items()}
            for each, tensor in config.inputs.items():
                if tensor.reshape is not None:
                    inputs[each] = _reshape(inputs[each], rows, tensor.dims, tensor.reshape)
            outputs = body(inputs)
            for each, tensor in config.outputs.items():
                if each not in outputs or (tensor.dtype is not None and tensor.dtype != outputs[each].dtype):
                    found = ", ".join(f"{own} ({dtype_name(x.dtype)})" for own, x in outputs.items())
                    raise Error(f"there is no output {each!r} of that data_type. There is: {found}")
                if tensor.reshape is not None:
                    outputs[each] = _reshape(outputs[each], rows, tensor.reshape, tensor.dims)
            graph = tracing.finish(list(outputs.values()))
    except (Error, ValueError, TypeError, IndexError) as error:
        raise Error(f"{CONFIG_FILE}: {error}") from None
    parameters = tuple(Parameter(each, kind="keyword") for each in specs)
    results = Container("dict", (Leaf(),) * len(outputs), tuple(outputs))
    return Function(name, Signature((Trace(graph, parameters, results),)), options)


def _reshape(x: Any, rows: int, before: Sequence[int], after: Sequence[int]) -> Any:
    """The free sizes keep their order."""
    free = [x.shape[rows + axis] for axis, size in enumerate(before) if size < 0]
    if len(free) != sum(size < 0 for size in after):
        raise Error(f"dims and reshape must have as many free sizes, unlike {list(before)} and {list(after)}")
    return x.reshape((*x.shape[:rows], *(free.pop(0) if size < 0 else size for size in after)))
