"""Reverse-mode differentiation, from a traced graph to more ops in the trace in progress."""

from asyncflow.frontend.gradients.custom import custom_gradient, stop_gradient, with_gradient
from asyncflow.frontend.gradients.transform import grad, value_and_grad

__all__ = ["custom_gradient", "grad", "stop_gradient", "value_and_grad", "with_gradient"]
