"""Kernels that sweep rows: elementwise ops, gathers, reductions and copies. The others end in these."""
