"""What recurrent layers share; and the plain RNN and SVDF."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.importers.common import layers
from asyncflow.importers.common.operands import is_constant
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.operands import sliced, with_rank
from asyncflow.importers.tflite.builtins.activations import activate
from asyncflow.importers.tflite.builtins.products import by_rows, integer_sums, real_sums, with_bias
from asyncflow.importers.tflite.fixed_point import SHORT
from asyncflow.importers.tflite.quantisation import dequantise, rescale, saturate
from asyncflow.importers.tflite.registry import Invocation, builtin

# (the inputs of one time step, *state) -> the next state, whose first part is the output.
Step = Callable[..., tuple[Any, ...]]


class Weights:
    """A layer's operands from some position on. Those past the end are absent."""

    def __init__(self, node: Invocation, operands: Sequence[Any], start: int) -> None:
        self.node = node
        self.values: list[Any] = [*operands[start:], *[None] * 24]
        self.tensors: Sequence[Any] = node.operator.inputs[start:]

    def __getitem__(self, at: int) -> Any:
        value = self.values[at]
        is_quantised = value is not None and self.tensors[at].quantisation
        return dequantise(value, self.tensors[at]) if is_quantised else value

    def applied(self, at: int, x: Any) -> Any:
        return real_sums(by_rows, x, self.values[at], self.tensors[at], (-1,), self.node.options.asymmetric)


def _takes_a_sequence(node: Invocation) -> bool:
    return "SEQUENCE" in node.operator.name


def layer_input(node: Invocation, x: Any) -> Any:
    return with_rank(x, 2 + _takes_a_sequence(node))


def _for_batch(node: Invocation, at: int, state: Any, batch: Any) -> Any:
    """The file gives the state a batch of one where the batch is dynamic."""
    if node.input(at).is_state and is_constant(state) and node.input(at) not in node.values:
        return ops.broadcast_to(np.atleast_2d(state)[:1], batch, state.shape[-1])
    return state


def recur(node: Invocation, step: Step, inputs: Any, state: dict[int, Any], backwards: bool = False) -> Any:
    """Runs `step` on a dict of inputs: once, or along time. `state` has the first values, by position."""
    if not _takes_a_sequence(node):
        batch = next(iter(inputs.values())).shape[0]
        last = step(inputs, *(_for_batch(node, at, value, batch) for at, value in state.items()))
        node.values.update(zip(map(node.input, state), last))
        return last[0]
    if not node.options.time_major:
        inputs = {key: ops.transpose(x, axes=(1, 0, 2)) for key, x in inputs.items()}
    count, batch, _ = next(iter(inputs.values())).shape
    first = [_for_batch(node, at, value, batch) for at, value in state.items()]

    def body(time: Any, *parts: Any) -> tuple[Any, Any, Any]:
        at = count - 1 - time if backwards else time
        parts = step({key: ops.take(x, at, axis=0) for key, x in inputs.items()}, *parts)
        kept = (ops.ensure_shape(part, *like.shape) for part, like in zip(parts, first))
        return time + 1 < count, (time + 1, *kept), parts[0]

    (_, *final), outputs = control.loop(count > 0, body, (0, *first), 1, trips=count)
    node.values.update(zip(map(node.input, state), final))
    outputs = layers.flipped(outputs, 0) if backwards else outputs
    return outputs if node.options.time_major else ops.transpose(outputs, axes=(1, 0, 2))


def clipped(x: Any, limit: float) -> Any:
    return np.clip(x, -limit, limit) if limit > 0 else x


def both_directions(node: Invocation, forwards: Any, backwards: Any) -> Any:
    return ops.concatenate(forwards, backwards, axis=2) if node.options.merge else [forwards, backwards]


def refuse_auxiliary(operands: Sequence[Any]) -> None:
    if any(operand is not None and 0 not in operand.shape for operand in operands):
        raise Unsupported("an auxiliary input")


def _rnn(node: Invocation, operands: Sequence[Any], start: int, backwards: bool = False) -> Any:
    """From `start`, the operands are the weights, the recurrent weights, the bias and the state."""
    weights = Weights(node, operands, start)

    def step(driven: dict[int, Any], hidden: Any) -> tuple[Any]:
        return (activate(driven[0] + weights.applied(1, hidden), node.options.activation),)

    driven = {0: weights.applied(0, layer_input(node, operands[0])) + weights[2]}
    return recur(node, step, driven, {start + 3: operands[start + 3]}, backwards)


@builtin("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", stored=True)
def rnn(node: Invocation, *operands: Any) -> Any:
    return _rnn(node, operands, 1)


@builtin("BIDIRECTIONAL_SEQUENCE_RNN", stored=True)
def bidirectional_rnn(node: Invocation, *operands: Any) -> Any:
    refuse_auxiliary(operands[9:])
    return both_directions(node, _rnn(node, operands, 1), _rnn(node, operands, 5, backwards=True))


@builtin("SVDF", stored=True)
def svdf(node: Invocation, x: Any, features: Any, times: Any, bias: Any, state: Any) -> Any:
    """Each filter projects the input to a number, and weighs its last few. A unit adds up `rank` filters."""
    x, (filters, memory), rank = layer_input(node, x), times.shape, node.options.rank
    batch, weights = x.shape[0], Weights(node, (x, features, times), 0)

    def weighed(newest: Any, taps: Any) -> Any:
        earlier = ops.reshape(_for_batch(node, 4, state, batch), batch, filters, memory)
        recent = ops.concatenate(sliced(earlier, 2, 1), ops.expand_dims(newest, axes=(2,)), axis=2)
        node.values[node.input(4)] = ops.reshape(recent, batch, filters * memory)
        terms = ops.reshape(recent.astype(taps.dtype) * taps, batch, filters // rank, rank * memory)
        return with_bias(ops.reduce_sum(terms, axes=(2,), keepdims=False), bias)

    if node.input(0).quantisation is None:
        return activate(weighed(weights.applied(1, x), weights[2]), node.options.activation)
    source, projection, timing, held = map(node.input, (0, 1, 2, 4))
    sums = integer_sums(by_rows, x, source, features, projection)
    newest = SHORT.saturated(rescale(sums, source.scale * projection.scale / held.scale)).astype(held.dtype)
    # The integer kernel leaves the activation to the range of its result.
    total = weighed(newest, times.astype(np.int64))
    return saturate(rescale(total, held.scale * timing.scale / node.output.scale), node.output)
