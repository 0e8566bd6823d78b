"""Lowers ops to views and nodes. Each module here registers the rules for one family of ops."""

from asyncflow.backends.cpu.products import rules as products
from asyncflow.backends.cpu.routines import rules as routines
from asyncflow.backends.cpu.routines import tree_tasks as trees
from asyncflow.backends.cpu.windows import rules as windows
from asyncflow.loops.lowering import RULES, Lowering, is_supported
from asyncflow.loops.rules import control, elementwise, indexing, movement, reductions

__all__ = [
    "RULES", "Lowering", "control", "elementwise", "indexing", "is_supported", "movement", "products",
    "reductions", "routines", "trees", "windows",
]  # fmt: skip
