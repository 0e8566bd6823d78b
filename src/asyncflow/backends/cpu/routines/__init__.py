"""Kernels with loops of their own: running totals, scatters, top-k and decision trees."""
