"""Runs of synchronous ops: how a function is cut into them, and how one runs."""
