"""TensorFlow 1's fused recurrent cells."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.importers.common import layers
from asyncflow.importers.common.operands import integer
from asyncflow.importers.tensorflow.converters.boxes import filled_up
from asyncflow.importers.tensorflow.model import Tensor
from asyncflow.importers.tensorflow.operands import sliced, with_rank, with_shape
from asyncflow.importers.tensorflow.registry import converts

_LSTM_OUTPUTS = ("i", "cs", "f", "o", "ci", "co", "h")


def _gates(x: Tensor, hidden: Tensor, weights: Tensor, bias: Tensor, count: int) -> list[Tensor]:
    hidden = with_rank(hidden, 2)
    levels, units = ops.matmul(ops.concatenate(x, hidden, axis=1), weights) + bias, hidden.shape[1]
    return [with_shape(sliced(levels, 1, at * units, (at + 1) * units), hidden.shape) for at in range(count)]


def _lstm_step(
    operands: Sequence[Tensor], order: str, forget_bias: float, cell_clip: float, use_peephole: bool
) -> dict[str, Tensor]:
    """`order` has the initials of the gates, as the weights hold them."""
    x, cell, hidden, weights, *peepholes, bias = operands
    levels = dict(zip(order, _gates(x, hidden, weights, bias, 4)))

    def gate(name: str, seen: Tensor, offset: float = 0) -> Tensor:
        level = levels[name] + offset
        return layers.sigmoid(level + seen * peepholes["ifo".index(name)] if use_peephole else level)

    admit, forget, candidate = gate("i", cell), gate("f", cell, forget_bias), np.tanh(levels["c"])
    cell = candidate * admit + cell * forget
    cell = np.clip(cell, -cell_clip, cell_clip) if cell_clip > 0 else cell
    emit, squashed = gate("o", cell), np.tanh(cell)
    return dict(zip(_LSTM_OUTPUTS, (admit, cell, forget, emit, candidate, squashed, squashed * emit)))


def _lstm_sequence(length: Tensor, operands: Sequence[Tensor], *settings: Any) -> dict[str, Tensor]:
    """Steps past `length` give zeros."""
    x, cell, hidden, *parameters = operands
    x, length = with_rank(x, 3), integer(length)

    def step(time: Tensor, cell: Tensor, hidden: Tensor) -> tuple[Any, Any, Any]:
        outputs = _lstm_step((ops.take(x, time, axis=0), cell, hidden, *parameters), *settings)
        return time + 1 < length, (time + 1, outputs["cs"], outputs["h"]), outputs

    _, outputs = control.loop(length > 0, step, (0, with_rank(cell, 2), with_rank(hidden, 2)), 1)
    return {name: filled_up(outputs[name], x.shape[0]) for name in _LSTM_OUTPUTS}


@converts("LSTMBlockCell")
def lstm_cell(
    *operands: Tensor, forget_bias: float = 1.0, cell_clip: float = 3.0, use_peephole: bool = False
) -> dict[str, Tensor]:
    return _lstm_step(operands, "icfo", forget_bias, cell_clip, use_peephole)


@converts("BlockLSTM")
def block_lstm(
    length: Tensor,
    *operands: Tensor,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> dict[str, Tensor]:
    return _lstm_sequence(length, operands, "icfo", forget_bias, cell_clip, use_peephole)


@converts("BlockLSTMV2")
def block_lstm_v2(
    length: Tensor, *operands: Tensor, cell_clip: float = 0.0, use_peephole: bool = False
) -> dict[str, Tensor]:
    return _lstm_sequence(length, operands, "ifco", 0.0, cell_clip, use_peephole)


@converts("GRUBlockCell")
def gru_cell(
    x: Tensor, hidden: Tensor, gate_weights: Tensor, weights: Tensor, gate_bias: Tensor, bias: Tensor
) -> dict[str, Tensor]:
    reset, update = map(layers.sigmoid, _gates(x, hidden, gate_weights, gate_bias, 2))
    candidate = np.tanh(_gates(x, hidden * reset, weights, bias, 1)[0])
    return {"r": reset, "u": update, "c": candidate, "h": update * (hidden - candidate) + candidate}
