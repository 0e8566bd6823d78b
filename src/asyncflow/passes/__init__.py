"""Transforms from graph to graph."""
