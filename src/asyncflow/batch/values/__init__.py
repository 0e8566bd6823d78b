"""Cells and Arrow columns to arrays, and back."""
