"""The tracer, the NumPy API on traced values, and the functions and modules that users hold."""

from asyncflow.frontend import numpy

__all__ = ["numpy"]
