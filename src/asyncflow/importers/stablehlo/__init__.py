"""Imports StableHLO, as JAX exports it: inside a SavedModel's `XlaCallModule`, or in a `.mlir` file."""
