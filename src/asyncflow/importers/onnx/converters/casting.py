from typing import Any

from asyncflow.frontend.numpy.dispatch import astype
from asyncflow.importers.onnx.registry import converts
from asyncflow.importers.onnx.tensors import dtype_of


@converts("Cast")
def cast(x: Any, *, to: int) -> Any:
    return astype(x, dtype_of(to))
