"""Reads ONNX models.

`model` makes the signature, `graphs` walks the nodes, and `converters` says what each op means.
"""

from asyncflow.importers.onnx.model import convert, parse, read

__all__ = ["convert", "parse", "read"]
