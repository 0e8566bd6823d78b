"""NumPy's functions on traced values. Importing this package registers them."""

from asyncflow.frontend.numpy import indexing, reductions, shapes, ufuncs

__all__ = ["indexing", "reductions", "shapes", "ufuncs"]
