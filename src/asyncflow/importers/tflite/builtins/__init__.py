"""The converters, by family. Importing this package registers them."""

from asyncflow.importers.tflite.builtins import (
    activations,
    arithmetic,
    arrays,
    control,
    convolution,
    detection,
    elements,
    images,
    indexing,
    products,
    recurrent,
    reductions,
    state,
)

__all__ = [
    "activations", "arithmetic", "arrays", "control", "convolution", "detection", "elements", "images",
    "indexing", "products", "recurrent", "reductions", "state",
]  # fmt: skip
