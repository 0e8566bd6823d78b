"""StableHLO's ops as traced NumPy, a family to a module."""
