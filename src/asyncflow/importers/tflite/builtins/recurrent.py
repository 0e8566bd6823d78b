"""Fused recurrent layers over whole sequences. Their state starts at zero in every call."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.importers.common import layers
from asyncflow.importers.common.operands import is_constant
from asyncflow.importers.tensorflow.operands import with_rank
from asyncflow.importers.tensorflow.registry import Unsupported
from asyncflow.importers.tflite.builtins.activations import activate
from asyncflow.importers.tflite.builtins.products import by_rows, integer_sums, real_sums, with_bias
from asyncflow.importers.tflite.quantisation import dequantise, rescale, saturate, shift_right
from asyncflow.importers.tflite.registry import Node, builtin

# (the inputs of one time step, *state) -> the next state, whose first part is the output.
Step = Callable[..., tuple[Any, ...]]

INPUT, FORGET, CELL, OUTPUT = range(4)
_NORM_EPSILON = 1e-8
# In an integer LSTM, gates have 12 fractional bits before their activation, and 15 after it.
_GATE_STEP, _ACTIVATION_STEP = 2.0**-12, 2.0**-15


class _Operands:
    """A layer's operands from some position on. Those past the end are absent."""

    def __init__(self, node: Node, operands: Sequence[Any], start: int) -> None:
        self.node = node
        self.values = [*operands[start:], *[None] * 24]
        self.tensors: Sequence[Any] = node.operator.inputs[start:]

    def __getitem__(self, at: int) -> Any:
        value = self.values[at]
        is_quantised = value is not None and self.tensors[at].quantisation
        return dequantise(value, self.tensors[at]) if is_quantised else value

    def applied(self, at: int, x: Any) -> Any:
        return real_sums(by_rows, x, self.values[at], self.tensors[at], (-1,), self.node.options.asymmetric)


class _Lstm(_Operands):
    """Where each group of an LSTM's weights starts. Within a group, they are in the order of the gates."""

    RECURRENT, PEEPHOLES, BIASES, PROJECTION, NORMS = 4, 8, 11, 15, 19

    @property
    def gates(self) -> list[int]:
        """Without an input gate, one minus the forget gate stands for it."""
        return [gate for gate in range(4) if self.values[gate] is not None]

    def peephole(self, gate: int) -> Any:
        return None if gate == CELL else self[self.PEEPHOLES + min(gate, 2)]


def _scan(node: Node, step: Step, inputs: Any, state: dict[int, Any], backwards: bool) -> Any:
    """Runs `step` over a dict of sequences. `state` has the first values, by operand position."""
    if not node.options.time_major:
        inputs = {key: ops.transpose(x, axes=(1, 0, 2)) for key, x in inputs.items()}
    count, batch, _ = next(iter(inputs.values())).shape
    # The file gives the state a batch of one where the batch is dynamic.
    first = [
        ops.broadcast_to(np.atleast_2d(value)[:1], batch, value.shape[-1])
        if node.input(at).is_state and is_constant(value) and node.input(at) not in node.values
        else value
        for at, value in state.items()
    ]

    def body(time: Any, *parts: Any) -> tuple[Any, Any, Any]:
        at = count - 1 - time if backwards else time
        parts = step({key: ops.take(x, at, axis=0) for key, x in inputs.items()}, *parts)
        kept = (ops.ensure_shape(part, *like.shape) for part, like in zip(parts, first))
        return time + 1 < count, (time + 1, *kept), parts[0]

    (_, *last), outputs = control.loop(count > 0, body, (0, *first), 1, trips=count)
    node.values.update(zip(map(node.input, state), last))
    outputs = layers.flipped(outputs, 0) if backwards else outputs
    return outputs if node.options.time_major else ops.transpose(outputs, axes=(1, 0, 2))


def _rnn(node: Node, operands: Sequence[Any], start: int, backwards: bool = False) -> Any:
    """From `start`, the operands are the weights, the recurrent weights, the bias and the state."""
    weights = _Operands(node, operands, start)

    def step(driven: dict[int, Any], hidden: Any) -> tuple[Any]:
        return (activate(driven[0] + weights.applied(1, hidden), node.options.activation),)

    driven = {0: weights.applied(0, with_rank(operands[0], 3)) + weights[2]}
    return _scan(node, step, driven, {start + 3: operands[start + 3]}, backwards)


def _lstm(node: Node, weights: _Lstm, x: Any, state: dict[int, Any], backwards: bool = False) -> Any:
    options, has_norms = node.options, node.operator.name == "UNIDIRECTIONAL_SEQUENCE_LSTM"

    def step(driven: dict[int, Any], hidden: Any, cell: Any) -> tuple[Any, Any]:
        def level(gate: int, cell: Any) -> Any:
            if weights[weights.RECURRENT + gate].ndim == 1:
                total = driven[gate] + hidden * weights[weights.RECURRENT + gate]
            else:
                total = driven[gate] + weights.applied(weights.RECURRENT + gate, hidden)
            total = total if weights.peephole(gate) is None else total + weights.peephole(gate) * cell
            if has_norms and weights[weights.NORMS + gate] is not None:
                total = layers.layer_norm(total, (-1,), _NORM_EPSILON, weights[weights.NORMS + gate])
            return total + weights[weights.BIASES + gate]

        forget = layers.sigmoid(level(FORGET, cell))
        admit = layers.sigmoid(level(INPUT, cell)) if INPUT in driven else 1 - forget
        cell = _clipped(
            forget * cell + admit * activate(level(CELL, cell), options.activation), options.cell_clip
        )
        output = layers.sigmoid(level(OUTPUT, cell)) * activate(cell, options.activation)
        if weights.values[weights.PROJECTION] is not None:
            output = with_bias(weights.applied(weights.PROJECTION, output), weights[weights.PROJECTION + 1])
            output = _clipped(output, options.projection_clip)
        return output, cell

    x = with_rank(x, 3)
    return _scan(node, step, {gate: weights.applied(gate, x) for gate in weights.gates}, state, backwards)


def _clipped(x: Any, limit: float) -> Any:
    return np.clip(x, -limit, limit) if limit > 0 else x


def _integer_lstm(node: Node, weights: _Lstm, x: Any, state: dict[int, Any]) -> Any:
    """8-bit inputs, weights and outputs, with 16-bit gates and cell."""
    extras = [*range(weights.PEEPHOLES, weights.BIASES), weights.PROJECTION, weights.NORMS + FORGET]
    if len(node.operator.intermediates) != 5 or any(weights.values[at] is not None for at in extras):
        raise Unsupported("an integer LSTM with peepholes, a projection, layer norms or 8-bit gates")
    hidden_tensor, cell_tensor = map(node.input, state)
    cell_step = 2.0 ** round(np.log2(cell_tensor.scale))
    cell_limit = min(int(node.options.cell_clip / cell_tensor.scale), 2**15 - 1)
    product_tensor = node.operator.intermediates[4]

    def contribution(at: int, values: Any, source: Any, bias: Any = None) -> Any:
        sums = integer_sums(by_rows, values, source, weights.values[at], weights.tensors[at])
        return rescale(with_bias(sums, bias), weights.tensors[at].scale * source.scale / _GATE_STEP)

    def step(driven: dict[int, Any], hidden: Any, cell: Any) -> tuple[Any, Any]:
        def gate(at: int, curve: Callable[[Any], Any]) -> Any:
            level = _as_int16(driven[at] + contribution(weights.RECURRENT + at, hidden, hidden_tensor))
            return _through(curve, level, _GATE_STEP)

        forget = gate(FORGET, layers.sigmoid)
        admit = gate(INPUT, layers.sigmoid) if INPUT in driven else 2**15 - 1 - forget
        admitted = shift_right(admit * gate(CELL, np.tanh), 30 + round(np.log2(cell_step)))
        cell = _clipped(_as_int16(shift_right(forget * cell.astype(np.int64), 15) + admitted), cell_limit)
        product = gate(OUTPUT, layers.sigmoid) * _through(np.tanh, cell, cell_step)
        steps = rescale(product, np.float32(_ACTIVATION_STEP**2) / product_tensor.scale)
        return saturate(steps, product_tensor), cell.astype(np.int16)

    x, biases = with_rank(x, 3), weights.values[weights.BIASES :]
    driven = {gate: _as_int16(contribution(gate, x, node.input(0), biases[gate])) for gate in weights.gates}
    return _scan(node, step, driven, state, backwards=False)


def _as_int16(x: Any) -> Any:
    return np.clip(x, -(2**15), 2**15 - 1)


def _through(curve: Callable[[Any], Any], steps: Any, step: float) -> Any:
    return _as_int16(np.rint(curve(steps.astype(np.float32) * step) / _ACTIVATION_STEP).astype(np.int64))


def _both(node: Node, forwards: Any, backwards: Any) -> Any:
    return ops.concatenate(forwards, backwards, axis=2) if node.options.merge else [forwards, backwards]


def _refuse_auxiliary(operands: Sequence[Any]) -> None:
    if any(operand is not None and 0 not in operand.shape for operand in operands):
        raise Unsupported("an auxiliary input")


@builtin("UNIDIRECTIONAL_SEQUENCE_RNN", stored=True)
def rnn(node: Node, *operands: Any) -> Any:
    return _rnn(node, operands, 1)


@builtin("BIDIRECTIONAL_SEQUENCE_RNN", stored=True)
def bidirectional_rnn(node: Node, *operands: Any) -> Any:
    _refuse_auxiliary(operands[9:])
    return _both(node, _rnn(node, operands, 1), _rnn(node, operands, 5, backwards=True))


@builtin("UNIDIRECTIONAL_SEQUENCE_LSTM", stored=True)
def lstm(node: Node, *operands: Any) -> Any:
    layer = _integer_lstm if node.input(0).quantisation else _lstm
    return layer(node, _Lstm(node, operands, 1), operands[0], {at: operands[at] for at in (18, 19)})


@builtin("BIDIRECTIONAL_SEQUENCE_LSTM", stored=True)
def bidirectional_lstm(node: Node, *operands: Any) -> Any:
    _refuse_auxiliary(operands[39:])
    outputs = (
        _lstm(node, _Lstm(node, operands, start), operands[0], {at: operands[at] for at in state}, backwards)
        for start, state, backwards in ((1, (35, 36), False), (18, (37, 38), True))
    )
    return _both(node, *outputs)
