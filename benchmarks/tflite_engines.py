"""A TFLite model's call in each engine, on one thread. The model has one input, `x`, and one output."""

from collections.abc import Callable
from typing import Any

import numpy as np

Call = Callable[[], Any]


def asyncflow(model: str, inputs: str) -> Call:
    import asyncflow as af

    (function,), x = af.load(model, threads=1).values(), np.load(inputs)["x"]
    return lambda: function(x=x)


def _interpreter(model: str, x: np.ndarray, kernels: str = "AUTO") -> Any:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(model, num_threads=1, experimental_op_resolver_type=OpResolverType[kernels])
    interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], x.shape)
    interpreter.allocate_tensors()
    return interpreter


def signature(model: str, inputs: str, kernels: str = "AUTO") -> Call:
    """The usual way, by names."""
    x = np.load(inputs)["x"]
    runner = _interpreter(model, x, kernels).get_signature_runner()
    return lambda: runner(x=x)


def reference(model: str, inputs: str) -> Call:
    return signature(model, inputs, "BUILTIN_REF")


def tensors(model: str, inputs: str) -> Call:
    """A leaner way, by the tensors' numbers."""
    x = np.load(inputs)["x"]
    interpreter = _interpreter(model, x)
    source, target = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]

    def call() -> Any:
        interpreter.set_tensor(source, x)
        interpreter.invoke()
        return interpreter.get_tensor(target)

    return call
