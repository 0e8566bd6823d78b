"""The tracer, the NumPy API on traced values, and the functions and modules that users hold."""

# Importing these registers what a tracer's methods and operators call.
from asyncflow.frontend import numpy  # noqa: F401
from asyncflow.frontend.varying import reading  # noqa: F401
