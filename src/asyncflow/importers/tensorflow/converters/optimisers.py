"""The fused steps of optimisers, for signatures that train.

A step is a function of the optimiser's slots and settings. It gives what to take from the variable, and then
each slot's new value.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow.importers.tensorflow.conversion import Conversion
from asyncflow.importers.tensorflow.model import Node, Tensor
from asyncflow.importers.tensorflow.operands import like
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.importers.tensorflow.resources import Variable, dereferenced

Step = Callable[..., tuple[Tensor, ...]]


def _optimiser(*names: str, slots: int) -> Callable[[Step], Step]:
    def register(step: Step) -> Step:
        def convert(variable: Variable, *operands: Any, node: Node, conversion: Conversion) -> Tensor:
            flags = {
                name: node.attributes[name] for name in step.__kwdefaults__ or () if name in node.attributes
            }
            state = [slot.read() for slot in operands[:slots]]
            change, *updated = step(*state, *map(dereferenced, operands[slots:]), **flags)
            for slot, value in zip(operands, updated):
                slot.write(conversion.guarded(value))
            new = variable.write(conversion.guarded(change), "subtract")
            return new if variable.is_reference else None

        converts(*names, access="write")(convert)
        return step

    return register


def _both_kinds(name: str, slots: int) -> Callable[[Step], Step]:
    return _optimiser(f"ResourceApply{name}", f"Apply{name}", slots=slots)


def _decayed(average: Tensor, sample: Tensor, rate: Tensor) -> Tensor:
    return average + (sample - average) * (like(1, rate) - rate)


@_both_kinds("GradientDescent", slots=0)
def descent(rate: Tensor, g: Tensor) -> tuple[Tensor, ...]:
    return (g * rate,)


@_both_kinds("Momentum", slots=1)
def momentum(
    total: Tensor, rate: Tensor, g: Tensor, inertia: Tensor, *, use_nesterov: bool = False
) -> tuple[Tensor, ...]:
    total = total * inertia + g
    return (g + total * inertia if use_nesterov else total) * rate, total


@_optimiser("ResourceApplyKerasMomentum", slots=1)
def keras_momentum(
    velocity: Tensor, rate: Tensor, g: Tensor, inertia: Tensor, *, use_nesterov: bool = False
) -> tuple[Tensor, ...]:
    velocity = velocity * inertia - g * rate
    return g * rate - velocity * inertia if use_nesterov else -velocity, velocity


@_both_kinds("AdagradV2", slots=1)
def adagrad(
    squares: Tensor, rate: Tensor, epsilon: Tensor, g: Tensor, *, update_slots: bool = True
) -> tuple[Tensor, ...]:
    squares = squares + g * g if update_slots else squares
    return g * rate / (np.sqrt(squares) + epsilon), squares


@_both_kinds("Adagrad", slots=1)
def first_adagrad(
    squares: Tensor, rate: Tensor, g: Tensor, *, update_slots: bool = True
) -> tuple[Tensor, ...]:
    return adagrad(squares, rate, like(0, rate), g, update_slots=update_slots)


@_both_kinds("Adadelta", slots=2)
def adadelta(
    squares: Tensor, moves: Tensor, rate: Tensor, decay: Tensor, epsilon: Tensor, g: Tensor
) -> tuple[Tensor, ...]:
    squares = _decayed(squares, g * g, decay)
    move = np.sqrt(moves + epsilon) / np.sqrt(squares + epsilon) * g
    return move * rate, squares, _decayed(moves, move * move, decay)


@_both_kinds("RMSProp", slots=2)
def rms_prop(
    squares: Tensor, move: Tensor, rate: Tensor, decay: Tensor, inertia: Tensor, epsilon: Tensor, g: Tensor
) -> tuple[Tensor, ...]:
    squares = _decayed(squares, g * g, decay)
    move = move * inertia + g * rate / np.sqrt(squares + epsilon)
    return move, squares, move


@_both_kinds("Adam", slots=2)
def adam(mean: Tensor, squares: Tensor, *settings: Tensor, use_nesterov: bool = False) -> tuple[Tensor, ...]:
    mean_power, squares_power, rate, mean_decay, squares_decay, epsilon, g = settings
    mean, squares, one = _decayed(mean, g, mean_decay), _decayed(squares, g * g, squares_decay), like(1, rate)
    direction = _decayed(mean, g, mean_decay) if use_nesterov else mean
    rate = rate * np.sqrt(one - squares_power) / (one - mean_power)
    return direction * rate / (np.sqrt(squares) + epsilon), mean, squares
