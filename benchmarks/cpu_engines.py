"""How each engine runs each job of `benchmarks.cpu`. An engine is imported only in its own process."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

Call = Callable[[], Any]
LOOP_STEPS = 100_000


def _feeds(path: str) -> dict[str, np.ndarray]:
    with np.load(path) as arrays:
        return dict(arrays)


def asyncflow_model(model: str, inputs: str, threads: int, precision: str | None = None) -> Call:
    import asyncflow as af

    function, feeds = af.load(model, threads=threads, precision=precision)["main"], _feeds(inputs)
    return lambda: function(**feeds)


def onnxruntime_model(model: str, inputs: str, threads: int) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session, feeds = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]), _feeds(inputs)
    return lambda: session.run(None, feeds)


def openvino_model(model: str, inputs: str, threads: int, at_defaults: bool = False) -> Call:
    """With the shapes fixed, which is faster for OpenVINO. The other engines keep them free."""
    sys.modules["openvino_telemetry"] = None  # Otherwise the import may report usage over the network.
    import openvino

    core, feeds = openvino.Core(), _feeds(inputs)
    network = core.read_model(model)
    network.reshape({name: list(array.shape) for name, array in feeds.items()})
    options: dict[str, Any] = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    if not at_defaults:
        # By default it computes in bfloat16 where it can, and rounds to bytes what narrow weights multiply.
        options |= {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    request = core.compile_model(network, "CPU", options).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True).to_tuple()


def _activations(xp: Any, x: Any) -> Any:
    x = (x - x.mean(axis=-1, keepdims=True)) / xp.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)
    x = 0.5 * x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x**3)))
    powers = xp.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def _rows() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((4096, 500), np.float32)


def asyncflow_activations(threads: int) -> Call:
    import asyncflow as af

    function, x = af.function(lambda x: _activations(np, x), threads=threads), _rows()
    return lambda: function(x)


def jax_activations(threads: int) -> Call:
    import jax

    function, x = jax.jit(lambda x: _activations(jax.numpy, x)), jax.numpy.asarray(_rows())
    return lambda: function(x).block_until_ready()


def _step(count: Any, x: Any) -> tuple[Any, Any]:
    return count + 1, x * 0.999 + 0.5


def asyncflow_loop(threads: int) -> Call:
    import asyncflow as af

    @af.function(threads=threads)
    def function(steps: Any, x: Any) -> Any:
        return af.while_loop(lambda count, x: count < steps, _step, (0, x))[1]

    steps, x = np.array(LOOP_STEPS), np.array(1, np.float32)
    return lambda: function(steps, x)


def jax_loop(threads: int) -> Call:
    import jax

    @jax.jit
    def function(steps: Any, x: Any) -> Any:
        return jax.lax.while_loop(lambda state: state[0] < steps, lambda state: _step(*state), (0, x))[1]

    steps, x = jax.numpy.asarray(LOOP_STEPS), jax.numpy.float32(1)
    return lambda: function(steps, x).block_until_ready()
