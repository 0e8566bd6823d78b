"""RNN, GRU and LSTM. The inputs' share of every step is one product, made before the loop."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.importers.common import layers
from asyncflow.importers.common.arrays import along
from asyncflow.importers.common.operands import astype, is_constant
from asyncflow.importers.onnx.converters import activations as functions
from asyncflow.importers.onnx.converters.indexing import reverse_sequence
from asyncflow.importers.onnx.converters.withdrawn import affine, scaled_tanh
from asyncflow.importers.onnx.registry import chosen, converts
from asyncflow.importers.onnx.values import filled, moved, part
from asyncflow.ops.rules import require

Activation = Callable[[Any], Any]
State = tuple[Any, ...]

_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "relu": functions.relu,
    "tanh": lambda x: np.tanh(x),
    "sigmoid": layers.sigmoid,
    "affine": affine,
    "leakyrelu": functions.leaky_relu,
    "thresholdedrelu": functions.thresholded_relu,
    "scaledtanh": scaled_tanh,
    "hardsigmoid": functions.hard_sigmoid,
    "elu": functions.elu,
    "softsign": functions.softsign,
    "softplus": layers.softplus,
}
# So few steps are written out, and compiled with the ops around them. Starting a loop costs about one step.
MAX_UNROLLED_STEPS = 8
# Whether each direction runs backwards.
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclass(frozen=True)
class Direction:
    """What the steps of one direction share."""

    index: int
    size: Any
    # `[hidden, gates * hidden]`, and the bias that goes with it.
    recurrence: Any
    bias: Any
    activations: Sequence[Activation]
    clip: float | None

    def gate(self, gates: Any, at: int) -> Any:
        return part(gates, at * self.size, (at + 1) * self.size)

    def activate(self, which: int, x: Any) -> Any:
        return self.activations[which](x if self.clip is None else np.clip(x, -self.clip, self.clip))


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Activation]:
    """Each function takes the next alpha and beta, if it has such a parameter."""
    waiting = {"alpha": list(alphas), "beta": list(betas)}
    for name in names:
        function = chosen(_ACTIVATIONS, name.lower(), "activations")
        taken = [key for key in inspect.signature(function).parameters if waiting.get(key)]
        yield partial(function, **{key: waiting[key].pop(0) for key in taken})


def _layer(
    cell: Callable[[Direction, Any, State], State],
    defaults: tuple[str, ...],
    inputs: Sequence[Any],
    initial: Sequence[Any],
    *,
    activations: tuple[str, ...] = (),
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    output_sequence: int = 0,
) -> list[Any]:
    x, weights, recurrences, biases, lengths = inputs
    backwards = chosen(_DIRECTIONS, direction, "direction")
    named = list(_activations(activations or defaults * len(backwards), activation_alpha, activation_beta))
    require(len(named) >= len(defaults) * len(backwards), f"{len(named)} activations are too few")
    if layout:
        x, initial = moved(x, 0, 1), [state if state is None else moved(state, 0, 1) for state in initial]
    batch, size, width = x.shape[1], hidden_size or recurrences.shape[2], weights.shape[1]
    biases = filled(0, x.dtype, [len(backwards), 2 * width]) if biases is None else biases
    lengths = lengths if lengths is None else ops.ensure_shape(astype(lengths, np.int64), batch)

    runs = []
    for at, reverse in enumerate(backwards):
        weight, recurrence, bias = (ops.take(values, at, axis=0) for values in (weights, recurrences, biases))
        shared = Direction(
            at, size, recurrence.T, part(bias, width, 2 * width), named[at * len(defaults) :], clip
        )
        state = tuple(
            filled(0, x.dtype, [batch, size])
            if given is None
            else ops.ensure_shape(ops.take(given, at, axis=0), batch, size)
            for given in initial
        )
        projected = ops.matmul(_reversed(x, lengths) if reverse else x, weight.T) + part(bias, 0, width)
        outputs, state = _steps(partial(cell, shared), projected, state, lengths)
        runs.append([_reversed(outputs, lengths) if reverse else outputs, *state])
    outputs, *states = (
        np.stack(column, axis=-3) if column[1:] else ops.expand_dims(*column, axes=(-3,))
        for column in zip(*runs)
    )
    return [moved(outputs, 2, 0), *(moved(state, 1, 0) for state in states)] if layout else [outputs, *states]


def _reversed(x: Any, lengths: Any) -> Any:
    return layers.flipped(x, 0) if lengths is None else reverse_sequence(x, lengths)


def _steps(
    cell: Callable[[Any, State], State], projected: Any, state: State, lengths: Any
) -> tuple[Any, State]:
    count = projected.shape[0]
    ends = None if lengths is None else along(lengths, 0, 2)

    def step(at: Any, *old: Any) -> tuple[Any, Any, Any]:
        new = [ops.ensure_shape(value, *old[0].shape) for value in cell(ops.take(projected, at, axis=0), old)]
        output = new[0]
        if ends is not None:
            output = np.where(at < ends, output, 0)
            new = [np.where(at < ends, after, before) for after, before in zip(new, old)]
        return at + 1 < count, (at + 1, *new), output

    if is_constant(count) and 0 < count <= MAX_UNROLLED_STEPS:
        last, rows = list(state), []
        for at in range(count):
            _, (_, *last), row = step(at, *last)
            rows.append(row)
        outputs = np.stack(rows)
    else:
        (_, *last), outputs = control.loop(count > 0, step, (0, *state), 1, trips=count)
    last = [ops.ensure_shape(value, *state[0].shape) for value in last]
    # An empty sequence leaves zeros, not the initial state, as in ONNX Runtime.
    return outputs, tuple(last if ends is None else (np.where(ends > 0, value, 0) for value in last))


@converts("RNN", widens=True)
def rnn(x: Any, w: Any, r: Any, b: Any = None, lengths: Any = None, h: Any = None, **attributes: Any) -> Any:
    def cell(way: Direction, projected: Any, state: State) -> State:
        return (way.activate(0, projected + ops.matmul(state[0], way.recurrence) + way.bias),)

    return _layer(cell, ("tanh",), (x, w, r, b, lengths), [h], **attributes)


@converts("GRU", widens=True)
def gru(
    x: Any,
    w: Any,
    r: Any,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> Any:
    def cell(way: Direction, projected: Any, state: State) -> State:
        (hidden,), stop = state, (3 if linear_before_reset else 2) * way.size
        recurrent = ops.matmul(hidden, part(way.recurrence, 0, stop)) + part(way.bias, 0, stop)
        update, reset = (way.activate(0, way.gate(projected, at) + way.gate(recurrent, at)) for at in (0, 1))
        if linear_before_reset:
            kept = reset * way.gate(recurrent, 2)
        else:
            kept = ops.matmul(reset * hidden, way.gate(way.recurrence, 2)) + way.gate(way.bias, 2)
        return ((1 - update) * way.activate(1, way.gate(projected, 2) + kept) + update * hidden,)

    return _layer(cell, ("sigmoid", "tanh"), (x, w, r, b, lengths), [h], **attributes)


@converts("LSTM", widens=True)
def lstm(
    x: Any,
    w: Any,
    r: Any,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    c: Any = None,
    peepholes: Any = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> Any:
    def cell(way: Direction, projected: Any, state: State) -> State:
        hidden, memory = state
        gates = projected + ops.matmul(hidden, way.recurrence) + way.bias

        def opening(at: int, seen: Any) -> Any:
            gate = way.gate(gates, at)
            if peepholes is not None:
                gate = gate + way.gate(ops.take(peepholes, way.index, axis=0), at) * seen
            return way.activate(0, gate)

        # The gates' order is input, output, forget, cell.
        taken = opening(0, memory)
        kept = 1 - taken if input_forget else opening(2, memory)
        memory = kept * memory + taken * way.activate(1, way.gate(gates, 3))
        return opening(1, memory) * way.activations[2](memory), memory

    return _layer(cell, ("sigmoid", "tanh", "tanh"), (x, w, r, b, lengths), [h, c], **attributes)
