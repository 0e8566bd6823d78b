"""LSTMs with 8-bit inputs and weights and a 16-bit cell, rounded at each point as LiteRT's kernels are.

Gates are 16-bit words with 3 whole bits before their curve, and none after it.
"""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.folding import metered
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tflite.builtins.gates import CELL, FORGET, INPUT, OUTPUT, GateWeights
from asyncflow.importers.tflite.builtins.products import by_rows, integer_sums, with_bias
from asyncflow.importers.tflite.builtins.recurrent import clipped, layer_input, recur
from asyncflow.importers.tflite.fixed_point import SHORT, curve_table, inverse_root
from asyncflow.importers.tflite.quantisation import (
    fixed_point,
    multiply,
    rescale,
    round_away,
    saturate,
    shift_right,
)
from asyncflow.importers.tflite.registry import Invocation
from asyncflow.importers.tflite.tensors import Tensor
from asyncflow.ops.rules import require

_GATE_BITS = 3
_GATE_STEP = np.float32(2.0**-12)
# A layer norm works at this many times the resolution of its input.
_FINE = 1024


def _curve(name: str, x: Any, whole: int = _GATE_BITS) -> Any:
    return ops.take(metered(curve_table(name, whole)), x + 2**15, axis=0).astype(np.int64)


def _divided(x: Any, divisor: int) -> Any:
    """Towards zero, as in C."""
    return np.sign(x) * (np.abs(x) // divisor)


def _steps(limit: float, tensor: Tensor, most: int) -> int:
    return int(np.minimum(np.float32(limit) / tensor.scale, most))


def _total(x: Any) -> Any:
    return ops.reduce_sum(x, axes=(-1,), keepdims=True)


class _WideGates:
    """The usual kind. Five intermediate tensors give the scales of the gates and of the cell's output."""

    def __init__(self, node: Invocation, weights: GateWeights) -> None:
        self.node, self.weights, self.inner = node, weights, node.operator.intermediates
        self.hidden, self.cell = node.input(18), node.input(19)
        self.has_norms = weights.values[weights.NORMS + FORGET] is not None
        self.cell_bits = 15 + round(float(np.log2(self.cell.scale)))

    def driven(self, gate: int, x: Any) -> Any:
        bias = None if self.has_norms else self.weights.values[self.weights.BIASES + gate]
        return SHORT.saturated(self.product(gate, x, self.node.input(0), self._step(gate), bias))

    def gate(self, gate: int, driven: Any, hidden: Any, cell: Any) -> Any:
        weights = self.weights
        level = SHORT.saturated(
            driven + self.product(weights.RECURRENT + gate, hidden, self.hidden, self._step(gate))
        )
        if (at := weights.peephole(gate)) is not None:
            factor = 2.0 ** (self.cell_bits - 15) * float(weights.tensors[at].scale) / float(self._step(gate))
            # LiteRT gives peepholes to only as many cells as a projection has outputs.
            taps = np.where(np.arange(cell.shape[-1]) < hidden.shape[-1], weights.values[at], 0)
            level = SHORT.saturated(level + rescale(taps.astype(np.int64) * cell, np.float32(factor)))
        level = self._normalised(gate, level) if self.has_norms else level
        return _curve("tanh" if gate == CELL else "logistic", level)

    def output(self, gate: Any, cell: Any) -> Any:
        # LiteRT has curves for only these cells, and leaves out the tanh of any other. We don't.
        bits = min(max(self.cell_bits, 0), 6)
        squashed = _curve("tanh", SHORT.doubled(cell, self.cell_bits - bits), bits)
        weights, inner = self.weights, self.inner[4]
        steps = rescale(gate * squashed, np.float32(2.0**-30 / float(inner.scale)))
        if weights.values[weights.PROJECTION] is None:
            return saturate(steps, inner)
        # Before a projection, the kernels apply the zero point with the opposite sign.
        return self.projected(np.clip(steps - inner.zero_point, -128, 127) + inner.zero_point, inner.scale)

    def projected(self, steps: Any, scale: np.float32) -> Any:
        matrix, bias = self.weights.values[self.weights.PROJECTION :][:2]
        sums = by_rows(steps.astype(np.float64), matrix.astype(np.float64)).astype(np.int64)
        factor = self.weights.tensors[self.weights.PROJECTION].scale * scale / self.hidden.scale
        limit = _steps(self.node.options.projection_clip, self.node.output, 127)
        return clipped(saturate(rescale(with_bias(sums, bias), factor), self.hidden), limit)

    def product(self, at: int, x: Any, source: Tensor, step: np.float32, bias: Any = None) -> Any:
        tensor = self.weights.tensors[at]
        sums = integer_sums(by_rows, x, source, self.weights.values[at], tensor)
        return rescale(with_bias(sums, bias), tensor.scale * source.scale / step).astype(np.int64)

    def norm_of(self, gate: int) -> tuple[Any, np.float32, Any]:
        """The gains, their scale, and the bias."""
        weights, at = self.weights, self.weights.NORMS + gate
        return weights.values[at], weights.tensors[at].scale, weights.values[weights.BIASES + gate]

    def _step(self, gate: int) -> np.float32:
        return self.inner[gate].scale if self.has_norms else _GATE_STEP

    def _normalised(self, gate: int, x: Any) -> Any:
        gains, scale, bias = self.norm_of(gate)
        mean = _divided(_total(x) * _FINE, len(gains))
        variance = (_total(x * x) * (_FINE**2 // len(gains)) - mean * mean) >> 20
        variance = np.where(variance < 1, max(1, int(10000 * scale)), variance)
        fine = with_bias(multiply(_FINE * x - mean, *inverse_root(variance)) * gains.astype(np.int64), bias)
        multiplier, shift = fixed_point(scale)
        return SHORT.saturated(multiply(shift_right(fine, 10), multiplier, shift + 12))


class _NarrowGates(_WideGates):
    """Each gate has three intermediate tensors: its sum, and the two 8-bit products that make it.

    The norms and the curves are in floats, and there are no peepholes.
    """

    def __init__(self, node: Invocation, weights: GateWeights) -> None:
        super().__init__(node, weights)
        self.cell_bits = 0

    def driven(self, gate: int, x: Any) -> Any:
        return self._term(gate, gate, x, self.node.input(0), self.inner[3 * gate + 1])

    def gate(self, gate: int, driven: Any, hidden: Any, cell: Any) -> Any:
        recurrent = self._term(
            gate, self.weights.RECURRENT + gate, hidden, self.hidden, self.inner[3 * gate + 2]
        )
        x, (gains, scale, bias) = SHORT.saturated(driven + recurrent).astype(np.float32), self.norm_of(gate)
        mean = _total(x) / len(gains)
        variance = _total(x * x) / len(gains) - mean * mean
        normal = (x - mean) * (1 / np.sqrt(np.where(variance == 0, 1e-8, variance)))
        real = normal * gains.astype(np.float32) * scale + bias.astype(np.float32) * (scale / _FINE)
        level = SHORT.saturated(round_away(real / _GATE_STEP)) * _GATE_STEP
        return _truncated(np.tanh(level) if gate == CELL else 1 / (1 + np.exp(-level)))

    def output(self, gate: Any, cell: Any) -> Any:
        step = np.float32(2.0**-15)
        return self.projected(
            shift_right(gate * _truncated(np.tanh(cell.astype(np.float32) * step)), 15), step
        )

    def _term(self, gate: int, at: int, x: Any, source: Tensor, inner: Tensor) -> Any:
        steps = saturate(self.product(at, x, source, inner.scale), inner).astype(np.int64) - inner.zero_point
        return rescale(steps, inner.scale / self.inner[3 * gate].scale)


def _truncated(x: Any) -> Any:
    return SHORT.saturated((x * 2**15).astype(np.int64))


def layer(node: Invocation, weights: GateWeights, x: Any, state: dict[int, Any]) -> Any:
    if x.dtype != np.int8:
        raise Unsupported(f"inputs of {x.dtype}")
    count = len(node.operator.intermediates)
    require(count in (5, 12), f"it has {count} intermediate tensors, not 5 or 12")
    gates = (_WideGates if count == 5 else _NarrowGates)(node, weights)
    cell_limit = _steps(node.options.cell_clip, gates.cell, SHORT.largest)

    def step(driven: dict[int, Any], hidden: Any, cell: Any) -> tuple[Any, Any]:
        def gate(at: int) -> Any:
            return gates.gate(at, driven[at], hidden, cell)

        cell = cell.astype(np.int64)
        forget = gate(FORGET)
        admit = gate(INPUT) if INPUT in driven else SHORT.largest - forget
        admitted = shift_right(admit * gate(CELL), 15 + gates.cell_bits)
        cell = clipped(SHORT.saturated(shift_right(forget * cell, 15) + admitted), cell_limit)
        return gates.output(gate(OUTPUT), cell), cell.astype(np.int16)

    x = layer_input(node, x)
    return recur(node, step, {gate: gates.driven(gate, x) for gate in weights.gates}, state)


def basic_cell(node: Invocation, joined: Any, weights: Any, bias: Any, cell: Any) -> tuple[Any, Any, Any]:
    """The output, the cell and the gates' levels. Inputs and outputs span [-1, 1), and the cell [-16, 16)."""
    sums = with_bias(integer_sums(by_rows, joined, node.input(0), weights, node.input(2)), bias)
    levels = SHORT.saturated(rescale(sums, node.input(3).scale / _GATE_STEP)).astype(np.int64)
    admit, new, forget, output = np.split(levels, 4, axis=-1)
    admitted = shift_right(SHORT.times(_curve("logistic", admit), _curve("tanh", new)), 4)
    cell = SHORT.saturated(admitted + SHORT.times(_curve("logistic", forget), cell.astype(np.int64)))
    hidden = shift_right(SHORT.times(_curve("logistic", output), _curve("tanh", SHORT.doubled(cell, 1))), 8)
    return (np.clip(hidden, -128, 127) + 128).astype(np.uint8), cell.astype(np.int16), levels.astype(np.int16)
