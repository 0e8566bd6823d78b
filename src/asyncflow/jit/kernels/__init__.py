"""The generators of native kernels."""
