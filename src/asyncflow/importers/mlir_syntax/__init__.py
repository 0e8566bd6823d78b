"""MLIR's text, whatever the dialect: from characters to operations."""
