"""LSTM layers, and their arithmetic in floats."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.tflite.builtins import integer_lstm
from asyncflow.importers.tflite.builtins.activations import activate
from asyncflow.importers.tflite.builtins.gates import CELL, FORGET, INPUT, OUTPUT, GateWeights
from asyncflow.importers.tflite.builtins.products import by_rows, with_bias
from asyncflow.importers.tflite.builtins.recurrent import (
    both_directions,
    clipped,
    layer_input,
    recur,
    refuse_auxiliary,
)
from asyncflow.importers.tflite.registry import Invocation, builtin

_NORM_EPSILON = 1e-8


def _float_layer(
    node: Invocation, weights: GateWeights, x: Any, state: dict[int, Any], backwards: bool = False
) -> Any:
    options, has_norms = node.options, node.operator.name != "BIDIRECTIONAL_SEQUENCE_LSTM"

    def step(driven: dict[int, Any], hidden: Any, cell: Any) -> tuple[Any, Any]:
        def level(gate: int, cell: Any) -> Any:
            if weights[weights.RECURRENT + gate].ndim == 1:
                total = driven[gate] + hidden * weights[weights.RECURRENT + gate]
            else:
                total = driven[gate] + weights.applied(weights.RECURRENT + gate, hidden)
            if (peephole := weights.peephole(gate)) is not None:
                total = total + weights[peephole] * cell
            if has_norms and weights[weights.NORMS + gate] is not None:
                total = layers.layer_norm(total, (-1,), _NORM_EPSILON, weights[weights.NORMS + gate])
            return total + weights[weights.BIASES + gate]

        forget = layers.sigmoid(level(FORGET, cell))
        admit = layers.sigmoid(level(INPUT, cell)) if INPUT in driven else 1 - forget
        cell = clipped(
            forget * cell + admit * activate(level(CELL, cell), options.activation), options.cell_clip
        )
        output = layers.sigmoid(level(OUTPUT, cell)) * activate(cell, options.activation)
        if weights.values[weights.PROJECTION] is not None:
            output = with_bias(weights.applied(weights.PROJECTION, output), weights[weights.PROJECTION + 1])
            output = clipped(output, options.projection_clip)
        return output, cell

    x = layer_input(node, x)
    return recur(node, step, {gate: weights.applied(gate, x) for gate in weights.gates}, state, backwards)


def _basic_cell(node: Invocation, x: Any, hidden: Any, weights: Any, bias: Any, cell: Any) -> list[Any]:
    """One product gives all the gates. The last two results are the kernel's working space."""
    joined = ops.concatenate(x, hidden, axis=-1)
    if node.input(0).quantisation:
        hidden, cell, levels = integer_lstm.basic_cell(node, joined, weights, bias, cell)
    else:
        levels = by_rows(joined, weights) + bias
        admit, new, forget, output = np.split(levels, 4, axis=-1)
        cell = layers.sigmoid(admit) * np.tanh(new) + layers.sigmoid(forget) * cell
        hidden = layers.sigmoid(output) * np.tanh(cell)
    return [hidden, cell, joined, levels]


@builtin("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", stored=True)
def lstm(node: Invocation, *operands: Any) -> Any:
    if getattr(node.options, "is_basic", False):
        return _basic_cell(node, *operands)
    layer = integer_lstm.layer if node.input(0).quantisation else _float_layer
    return layer(node, GateWeights(node, operands, 1), operands[0], {at: operands[at] for at in (18, 19)})


@builtin("BIDIRECTIONAL_SEQUENCE_LSTM", stored=True)
def bidirectional_lstm(node: Invocation, *operands: Any) -> Any:
    refuse_auxiliary(operands[39:])

    def direction(start: int, state: int, backwards: bool) -> Any:
        first = {at: operands[at] for at in (state, state + 1)}
        return _float_layer(node, GateWeights(node, operands, start), operands[0], first, backwards)

    return both_directions(node, direction(1, 35, False), direction(18, 37, True))
