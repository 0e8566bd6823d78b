"""Solving and factorising matrices, or stacks of them. The kernels are NumPy's LAPACK."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from asyncflow.ir import Array, DType, Op, Size, TensorType, Value, dims
from asyncflow.ir.dtypes import as_dtype
from asyncflow.ops.arrays.shapes import iota
from asyncflow.ops.registry import OpDef, define
from asyncflow.ops.rules import broadcast_shapes, require, same_dtype, same_size


def _cubic_cost(op: Op) -> Size:
    shape = op.operands[0].shape
    return dims.product(shape) * shape[-1]


def _matrix_op(name: str, kernel: Callable[..., Any], signature: str, gradient: Any = None) -> OpDef:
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
    return define(name, infer, run, multiple=multiple, rows=rows, cost=_cubic_cost, gradient=gradient)


def _for_real(rule: Callable[..., Any]) -> Callable[..., Any]:
    return lambda g, result, a: NotImplemented if a.dtype.kind == "c" else rule(g, result, a)


def _identity(a: Any) -> Any:
    steps = iota(a.shape[-1])
    return steps[:, None] == steps


def _folded(cotangent: Any) -> Any:
    """The cotangent of a symmetric matrix of which only the lower triangle is read."""
    return np.tril(cotangent) + np.tril(cotangent.mT, -1)


def _inverse_gaps(values: Any) -> Any:
    """`1 / (values[j] - values[i])`, and zero where they are equal."""
    gaps = values[..., None, :] - values[..., None]
    return np.where(gaps == 0, 0, 1 / np.where(gaps == 0, 1, gaps))


def _solve_gradient(g: Any, x: Any, a: Any, b: Any) -> tuple[Any, Any]:
    of_b = solve(a.mT, g)
    return lambda: -(of_b @ x.mT), of_b


def _det_gradient(g: Any, result: Any, a: Any) -> Any:
    if a.dtype.kind == "c":
        return (g * result)[..., None, None] * inv(a).mT
    # The adjugate from the singular values, which a singular matrix has too.
    u, s, vh = svd(a)
    others = np.prod(np.where(_identity(a), 1, s[..., None, :]), axis=-1)
    return (g * np.sign(det(u) * det(vh)))[..., None, None] * ((u * others[..., None, :]) @ vh)


def _cholesky_gradient(g: Any, lower: Any, a: Any) -> Any:
    inner, inverse = np.tril(lower.mT @ g), inv(lower)
    return _folded(inverse.mT @ np.where(_identity(a), inner / 2, inner) @ inverse)


def _eigh_gradient(g: Any, result: Any, a: Any) -> Any:
    values, vectors = result
    inner = np.where(_identity(a), g[0][..., None, :], _inverse_gaps(values) * (vectors.mT @ g[1]))
    return _folded(vectors @ inner @ vectors.mT)


def _eigvalsh_gradient(g: Any, result: Any, a: Any) -> Any:
    vectors = eigh(a)[1]
    return _folded((vectors * g[..., None, :]) @ vectors.mT)


def _svdvals_gradient(g: Any, result: Any, a: Any) -> Any:
    u, _, vh = svd(a)
    return (u * g[..., None, :]) @ vh


def _svd_gradient(g: Any, result: Any, a: Any) -> Any:
    (u, s, vh), (of_u, of_s, of_vh) = result, g
    left, right, gaps = u.mT @ of_u, vh @ of_vh.mT, _inverse_gaps(s * s)
    turning = gaps * (left - left.mT) * s[..., None, :] + s[..., None] * gaps * (right - right.mT)
    inner = np.where(_identity(s), of_s[..., None, :], turning)
    inverse = np.where(s == 0, 0, 1 / np.where(s == 0, 1, s))
    outside = ((of_u - u @ left) * inverse[..., None, :]) @ vh
    return u @ inner @ vh + outside + u @ (inverse[..., None] * (of_vh - right.mT @ vh))


def _qr_gradient(g: Any, result: Any, a: Any) -> Any:
    """The columns past the square part depend on `q` alone."""
    (q, r), rank = result, result[0].shape[-1]
    of_q = g[0] + a[..., rank:] @ g[1][..., rank:].mT
    inner = r[..., :rank] @ g[1][..., :rank].mT - of_q.mT @ q
    square = solve(r[..., :rank], (of_q + q @ (np.tril(inner) + np.tril(inner, -1).mT)).mT).mT
    return np.concatenate([square, q @ g[1][..., rank:]], axis=-1)


def _eig(a: Array) -> tuple[Array, Array]:
    values, vectors = np.linalg.eig(a)
    dtype = np.result_type(values.dtype, np.complex64)
    return values.astype(dtype), vectors.astype(dtype)


def _cholesky_or_nan(a: Array) -> Array:
    try:
        return np.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        return (
            np.stack([_cholesky_or_nan(one) for one in a]) if a.ndim > 2 else np.tril(np.full_like(a, np.nan))
        )


inv = _matrix_op("inv", np.linalg.inv, "(m,m)->(m,m)", lambda g, result, a: -(result.mT @ g @ result.mT))
solve = _matrix_op("solve", np.linalg.solve, "(m,m),(m,n)->(m,n)", _solve_gradient)
det = _matrix_op("det", np.linalg.det, "(m,m)->()", _det_gradient)
slogdet = _matrix_op(
    "slogdet", np.linalg.slogdet, "(m,m)->(),()", _for_real(lambda g, _, a: g[1][..., None, None] * inv(a).mT)
)
# These three read only the lower triangle.
cholesky = _matrix_op("cholesky", np.linalg.cholesky, "(m,m)->(m,m)", _for_real(_cholesky_gradient))
eigh = _matrix_op("eigh", np.linalg.eigh, "(m,m)->(m),(m,m)", _for_real(_eigh_gradient))
eigvalsh = _matrix_op("eigvalsh", np.linalg.eigvalsh, "(m,m)->(m)", _for_real(_eigvalsh_gradient))
# A matrix that isn't positive definite gives NaN, not an error.
cholesky_or_nan = _matrix_op("cholesky_or_nan", _cholesky_or_nan, "(m,m)->(m,m)", cholesky.gradient)
# Always complex.
eig = _matrix_op("eig", _eig, "(m,m)->(m),(m,m)")
svd = _matrix_op(
    "svd", partial(np.linalg.svd, full_matrices=False), "(m,n)->(m,k),(k),(k,n)", _for_real(_svd_gradient)
)
svd_full = _matrix_op("svd_full", np.linalg.svd, "(m,n)->(m,m),(k),(n,n)")
svdvals = _matrix_op("svdvals", np.linalg.svdvals, "(m,n)->(k)", _for_real(_svdvals_gradient))
qr = _matrix_op("qr", np.linalg.qr, "(m,n)->(m,k),(k,n)", _for_real(_qr_gradient))
qr_full = _matrix_op("qr_full", partial(np.linalg.qr, mode="complete"), "(m,n)->(m,m),(m,n)")
