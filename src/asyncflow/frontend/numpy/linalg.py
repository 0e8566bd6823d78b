"""`np.linalg`. Its products are in `products`."""

import operator
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.creation import eye
from asyncflow.frontend.numpy.dispatch import (
    as_inexact,
    astype,
    axes_in,
    check,
    conjugated,
    implements,
    larger,
    one_of,
    promoted,
    squared_magnitude,
)
from asyncflow.frontend.numpy.products import matmul
from asyncflow.frontend.numpy.shapes import expand_dims, moveaxis
from asyncflow.frontend.trace.tracer import Tracer, as_operand
from asyncflow.ops.maths import linalg

# NumPy's own named tuples, which it doesn't export.
_RECORDS: dict[str, Any] = {}


def _record(name: str, *fields: Any) -> Any:
    if name not in _RECORDS:
        _RECORDS[name] = type(getattr(np.linalg, name)(np.eye(1)))
    return _RECORDS[name](*fields)


def _adjoint(a: Any) -> Any:
    return conjugated(a.mT)


implements(np.linalg.inv)(lambda a: linalg.inv(as_inexact(a)))
implements(np.linalg.det)(lambda a: linalg.det(as_inexact(a)))
implements(np.linalg.slogdet)(lambda a: _record("slogdet", *linalg.slogdet(as_inexact(a))))
implements(np.linalg.svdvals)(lambda x: linalg.svdvals(as_inexact(x)))


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    a, b = promoted(as_inexact(a), as_inexact(b))
    return linalg.solve(a, b[:, None])[..., 0] if b.ndim == 1 else linalg.solve(a, b)


@implements(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: bool = False) -> Any:
    a = as_inexact(a)
    return _adjoint(linalg.cholesky(_adjoint(a))) if upper else linalg.cholesky(a)


def _lower(a: Any, triangle: str) -> Any:
    one_of("UPLO", triangle.upper(), "L", "U")
    return as_inexact(a) if triangle.upper() == "L" else _adjoint(as_inexact(a))


implements(np.linalg.eigvalsh)(lambda a, UPLO="L": linalg.eigvalsh(_lower(a, UPLO)))


@implements(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> Any:
    one_of("UPLO", UPLO, "L")  # LAPACK gives the other triangle's vectors other signs.
    return _record("eigh", *linalg.eigh(as_inexact(a)))


@implements(np.linalg.eig)
def eig(a: Any) -> Any:
    a = as_inexact(a)
    values, vectors = linalg.eig(a)
    if np.linalg.eigvals(np.eye(1, dtype=a.dtype)).dtype.kind == "c":
        return _record("eig", values, vectors)
    # NumPy picks the dtype by the values, which a graph can't.
    check(values.imag == 0, "the eigenvalues are complex; pass np.linalg.eig a complex matrix")
    return _record("eig", values.real, vectors.real)


implements(np.linalg.eigvals)(lambda a: eig(a)[0])


@implements(np.linalg.svd)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    a = as_inexact(a)
    if not compute_uv:
        return linalg.svdvals(a)
    square = (a.shape[-1] == a.shape[-2]) is True
    return _record("svd", *(linalg.svd_full if full_matrices and not square else linalg.svd)(a))


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    one_of("mode", mode, "reduced", "complete", "r")
    q, r = (linalg.qr_full if mode == "complete" else linalg.qr)(as_inexact(a))
    return r if mode == "r" else _record("qr", q, r)


def _rounding(a: Any) -> Any:
    """The relative size of a singular value that rounding alone could explain."""
    return larger(*a.shape[-2:]) * np.finfo(a.dtype).eps


def _significant(values: Any, tolerance: Any) -> Any:
    return values > expand_dims(tolerance, -1) * np.max(values, -1, keepdims=True, initial=0)


def _pseudo_inverse(a: Any, tolerance: Any) -> tuple[Any, Any, Any]:
    """Also gives the singular values, and which of them count."""
    u, values, vh = linalg.svd(a)
    kept = _significant(values, tolerance)
    inverses = np.where(kept, 1 / np.where(kept, values, 1), 0)
    return matmul(_adjoint(vh), inverses[..., None] * _adjoint(u)), values, kept


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, *, rtol: Any = 1e-15) -> Any:
    a = as_inexact(a)
    return _pseudo_inverse(a, rcond if rcond is not None else _rounding(a) if rtol is None else rtol)[0]


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, ...]:
    a, b = promoted(as_inexact(a), as_inexact(b))
    dtype, (rows, columns) = a.dtype, a.shape
    # NumPy solves in double precision, whatever it is given.
    a, b = (astype(x, np.promote_types(dtype, np.float64)) for x in (a, b))
    tolerance = _rounding(a) if rcond is None else np.where(rcond < 0, np.finfo(float).eps / 2, rcond)
    inverse, values, kept = _pseudo_inverse(a, tolerance)
    solution, rank = matmul(inverse, b), np.sum(kept, dtype=np.int32)
    squares = np.atleast_1d(np.sum(squared_magnitude(b - matmul(a, solution)), 0))
    residuals = ops.take(squares, ops.iota(squares.shape[0] * ((rank == columns) & (rows > columns))), axis=0)
    real = np.finfo(dtype).dtype
    return astype(solution, dtype), astype(residuals, real), rank, astype(values, real)


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Any, tol: Any = None, *, rtol: Any = None) -> Any:
    a = as_inexact(A)
    if a.ndim < 2:
        return astype(np.any(a != 0), np.int64)
    values = linalg.svdvals(a)
    if tol is not None:
        return np.sum(values > expand_dims(tol, -1), -1)
    return np.sum(_significant(values, _rounding(a) if rtol is None else rtol), -1)


@implements(np.linalg.matrix_power, memory="view")
def matrix_power(a: Any, n: int) -> Any:
    a, n = as_operand(a), operator.index(n)
    check(a.ndim > 1 and a.shape[-1] == a.shape[-2], "the matrix must be square")
    if n < 0:
        return matrix_power(linalg.inv(as_inexact(a)), -n)
    if n < 2:
        return a if n else np.copy(ops.broadcast_to(eye(a.shape[-1], dtype=a.dtype), *a.shape))
    even = matrix_power(matmul(a, a), n // 2)
    return np.matmul(even, a) if n % 2 else np.copy(even)


@implements(np.linalg.vector_norm, memory="ordered")
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x, where = as_inexact(x), {"axis": axis, "keepdims": keepdims}
    if isinstance(ord, Tracer):
        check(np.isfinite(ord) & (ord != 0), "make `ord` static to use 0 or infinity")
    elif ord is None or ord == 2:
        return np.sqrt(np.sum(squared_magnitude(x), **where))
    elif ord in (np.inf, -np.inf):
        return np.max(abs(x), initial=0, **where) if ord > 0 else np.min(abs(x), **where)
    elif ord in (0, 1):
        return np.sum(abs(x) if ord else astype(x != 0, abs(x).dtype), **where)
    power = astype(ord, abs(x).dtype)
    return np.sum(abs(x) ** power, **where) ** (1 / power)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    one_of("ord", ord, None, "fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)
    x = as_inexact(x)
    if ord in (None, "fro"):
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    parts = linalg.svdvals(x) if ord in ("nuc", 2, -2) else np.sum(abs(x), -2 if ord in (1, -1) else -1)
    result = (
        np.sum(parts, -1) if ord == "nuc" else np.max(parts, -1, initial=0) if ord > 0 else np.min(parts, -1)
    )
    return expand_dims(result, (-2, -1)) if keepdims else result


@implements(np.linalg.norm, memory="ordered")
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = as_operand(x)
    axes = axes_in(x, axis)
    if len(axes) == 1 or (ord is None and (axis is None or len(axes) == 2)):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError("a norm is over one axis or two")
    result = matrix_norm(moveaxis(x, axes, (-2, -1)), ord=ord)
    return expand_dims(result, axes) if keepdims else result


@implements(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Any:
    one_of("p", p, None, 2, -2)
    values = linalg.svdvals(as_inexact(x))
    ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    return np.where(np.isnan(ratio), np.inf, ratio)
