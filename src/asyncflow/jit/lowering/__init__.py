"""Lowers ops to views and nodes. Each module here registers the rules for one family of ops."""

from asyncflow.jit.lowering import (
    control,
    elementwise,
    indexing,
    movement,
    products,
    reductions,
    routines,
    trees,
    windows,
)
from asyncflow.jit.lowering.context import RULES, Lowering, is_supported

__all__ = [
    "RULES", "Lowering", "control", "elementwise", "indexing", "is_supported", "movement", "products",
    "reductions", "routines", "trees", "windows",
]  # fmt: skip
