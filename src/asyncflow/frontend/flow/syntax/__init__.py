"""Finds a function's source and rewrites it, so that its control flow calls the rest of `flow`."""
