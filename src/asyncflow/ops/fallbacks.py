"""Declares an op in one line, from a NumPy function and the shapes that it takes and gives."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from asyncflow.ir import DType, Op, Size, TensorType, Value, dims
from asyncflow.ir.dtypes import as_dtype
from asyncflow.ops.registry import OpDef, define
from asyncflow.ops.rules import broadcast_shapes, require, same_dtype, same_size


def fallback(name: str, kernel: Callable[..., Any], signature: str, **rules: Any) -> OpDef:
    """An op with a signature such as `(m,m),(m,n)->(m,n)`, in which `k` is the smaller of `m` and `n`.

    Axes before those named are a stack, and broadcast. The operands share a dtype, and the kernel is
    tried on ones to find those of the results.
    """
    inputs, outputs = (
        [re.findall(r"\w", core) for core in side.split("),(")] for side in signature.split("->")
    )
    multiple = len(outputs) > 1

    @cache
    def result_dtypes(dtype: DType) -> list[DType]:
        results = kernel(*(np.ones((1,) * len(core), dtype) for core in inputs))
        return [as_dtype(result.dtype) for result in (results if multiple else [results])]

    def infer(*operands: Value) -> Any:
        require(len(operands) == len(inputs), f"{name} takes {len(inputs)} operands")
        dtypes = result_dtypes(same_dtype(*operands))
        sizes: dict[str, Size] = {}
        for operand, core in zip(operands, inputs):
            require(operand.ndim >= len(core), f"expected at least {len(core)} axes, not {operand.type}")
            for letter, size in zip(core, operand.shape[operand.ndim - len(core) :]):
                sizes[letter] = same_size(sizes.get(letter, size), size)
        if "m" in sizes and "n" in sizes:
            sizes["k"] = dims.minimum(sizes["m"], sizes["n"])
        stack = broadcast_shapes(*(x.shape[: x.ndim - len(core)] for x, core in zip(operands, inputs))) or ()
        types = [TensorType((*stack, *(sizes[c] for c in core)), t) for core, t in zip(outputs, dtypes)]
        return tuple(types) if multiple else types[0]

    def rows(op: Op, index: int, axis: int) -> int | None:
        stacked = op.operands[index].ndim - len(inputs[index])
        return axis + op.results[0].ndim - len(outputs[0]) - stacked if axis < stacked else None

    run = (lambda *operands: tuple(kernel(*operands))) if multiple else kernel
    return define(name, infer, run, multiple=multiple, rows=rows, **rules)
