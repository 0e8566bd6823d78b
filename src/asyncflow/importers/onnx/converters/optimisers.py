"""One step of the optimisers in the training preview domain."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asyncflow.importers.common.operands import astype
from asyncflow.importers.onnx.registry import TRAINING, chosen, converts
from asyncflow.ops.rules import require


def _for_each_weight(update: Callable[..., tuple[Any, ...]], inputs: Sequence[Any], kinds: int) -> list[Any]:
    """The inputs list all the weights, then all the gradients, and so on; and the outputs likewise."""
    count = len(inputs) // kinds
    require(count and len(inputs) == count * kinds, f"it takes {kinds} inputs for each weight")
    updated = [update(*inputs[at::count]) for at in range(count)]
    return [astype(value, inputs[0].dtype) for column in zip(*updated) for value in column]


@converts("Adagrad", domain=TRAINING)
def adagrad(
    rate: Any,
    step: Any,
    *inputs: Any,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> Any:
    def update(weight: Any, gradient: Any, squares: Any) -> tuple[Any, ...]:
        gradient = gradient + norm_coefficient * weight
        squares = squares + gradient * gradient
        return weight - rate / (1 + step * decay_factor) * gradient / (np.sqrt(squares) + epsilon), squares

    return _for_each_weight(update, inputs, 3)


@converts("Momentum", domain=TRAINING)
def momentum(
    rate: Any, step: Any, *inputs: Any, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> Any:
    looks_ahead = chosen({"standard": False, "nesterov": True}, mode, "mode")

    def update(weight: Any, gradient: Any, velocity: Any) -> tuple[Any, ...]:
        gradient = gradient + norm_coefficient * weight
        velocity = alpha * velocity + np.where(step > 0, beta, 1.0) * gradient
        return weight - rate * (gradient + alpha * velocity if looks_ahead else velocity), velocity

    return _for_each_weight(update, inputs, 3)


@converts("Adam", domain=TRAINING)
def adam(
    rate: Any,
    step: Any,
    *inputs: Any,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> Any:
    corrected = np.where(step > 0, rate * np.sqrt(1 - beta**step) / (1 - alpha**step), rate)

    def update(weight: Any, gradient: Any, mean: Any, squares: Any) -> tuple[Any, ...]:
        gradient = gradient + norm_coefficient * weight
        mean, squares = (
            alpha * mean + (1 - alpha) * gradient,
            beta * squares + (1 - beta) * gradient * gradient,
        )
        weight = weight - corrected * mean / (np.sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * weight, mean, squares

    return _for_each_weight(update, inputs, 4)
