"""Fourier transforms, and the factorisations that JAX leaves to LAPACK. They take stacks of matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.arrays import positions
from asyncflow.importers.common.layers import widened
from asyncflow.importers.common.operands import cast, integer
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.stablehlo.registry import converts
from asyncflow.importers.stablehlo.values import Value, broadcast, repeated
from asyncflow.ir import DType
from asyncflow.ir.dtypes import INT32
from asyncflow.ops.maths import linalg


def _lapack(real: str, complex: str = "") -> list[str]:
    """A routine's custom calls: for each of the four dtypes."""
    return [f"@lapack_{letter}{complex or real if letter in 'cz' else real}_ffi" for letter in "sdcz"]


@converts("fft")
def fft(x: Any, *, fft_type: str, fft_length: Sequence[int], dtype: DType) -> Any:
    transform: dict[str, Any] = {
        "FFT": np.fft.fftn,
        "IFFT": np.fft.ifftn,
        "RFFT": np.fft.rfftn,
        "IRFFT": np.fft.irfftn,
    }
    return cast(transform[fft_type](x, tuple(fft_length), tuple(range(-len(fft_length), 0))), dtype)


def _adjoint(a: Any) -> Any:
    return np.swapaxes(np.conjugate(a) if a.dtype.kind == "c" else a, -1, -2)


def _grid(a: Any) -> tuple[Any, Any]:
    """Each element's row and column."""
    return positions(a.shape[-2], 0, 2), ops.iota(a.shape[-1])


def _success(a: Any) -> Value:
    """LAPACK's status. Where it would report a failure, the results here are NaN already."""
    return Value(np.zeros((), INT32), tuple(a.shape[:-2]))


@converts("cholesky")
def cholesky(a: Any, *, lower: bool = False) -> Any:
    factor = linalg.cholesky_or_nan(widened(a if lower else _adjoint(a)))
    return cast(factor if lower else _adjoint(factor), a.dtype)


@converts(*_lapack("potrf"))
def lapack_cholesky(a: Any, *, uplo: int) -> list[Any]:
    factor = cholesky(a, lower=chr(uplo) == "L")
    return [factor, cast(np.isnan(factor).any(axis=(-2, -1)), INT32)]


@converts("triangular_solve")
def triangular_solve(
    a: Any, b: Any, *, left_side: bool, lower: bool, unit_diagonal: bool, transpose_a: str
) -> Any:
    (rows, columns), dtype, a, b = _grid(a), a.dtype, widened(a), widened(b)
    a = np.where(rows >= columns if lower else rows <= columns, a, 0)
    a = np.where(rows == columns, 1, a) if unit_diagonal else a
    a = (
        _adjoint(a)
        if transpose_a == "ADJOINT"
        else np.swapaxes(a, -1, -2)
        if transpose_a == "TRANSPOSE"
        else a
    )
    # XLA divides by a zero on the diagonal, where LAPACK would fail.
    is_singular = ((rows == columns) & (a == 0)).any(axis=(-2, -1), keepdims=True)
    a = np.where(is_singular, rows == columns, a)
    x = linalg.solve(a, b) if left_side else _adjoint(linalg.solve(_adjoint(a), _adjoint(b)))
    return cast(np.where(is_singular, np.nan, x), dtype)


@converts(*_lapack("trsm"))
def lapack_solve(a: Any, b: Any, scale: Any = None, *, side: int, uplo: int, trans_x: int, diag: int) -> Any:
    return triangular_solve(
        a,
        b if scale is None else b * scale,
        left_side=chr(side) == "L",
        lower=chr(uplo) == "L",
        unit_diagonal=chr(diag) == "U",
        transpose_a={"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}[chr(trans_x)],
    )


@converts(*_lapack("getrf"))
def lapack_lu(a: Any) -> list[Any]:
    """Gaussian elimination with LAPACK's pivots, which count from one."""
    count, (rows, columns) = integer(np.minimum(*a.shape[-2:])), _grid(a)

    def step(k: Any, a: Any, pivots: Any) -> tuple[Any, Any]:
        column = ops.take(a, k, axis=-1)[..., None]
        size = np.abs(column.real) + np.abs(column.imag) if a.dtype.kind == "c" else np.abs(column)
        best = ops.argmax(np.where(rows >= k, size, -1), axis=-2, keepdims=True)
        a = ops.take_along_axis(
            a, np.where(rows == k, best, np.where(rows == best, k, rows)), axis=a.ndim - 2
        )
        row, column = ops.take(a, k, axis=-2)[..., None, :], ops.take(a, k, axis=-1)[..., None]
        pivot = ops.take(row, k, axis=-1)[..., None]
        factors = column / np.where(pivot == 0, 1, pivot)
        below = np.where(columns == k, factors, np.where(columns > k, a - factors * row, a))
        return np.where(rows > k, below, a), np.where(
            ops.iota(count) == k, cast(best[..., 0] + 1, INT32), pivots
        )

    return [*repeated(count, step, a, broadcast(np.zeros((), INT32), [*a.shape[:-2], count])), _success(a)]


def _reflected(a: Any, vector: Any, scale: Any) -> Any:
    return a - scale * vector * (_adjoint(vector) @ a)


@converts(*_lapack("geqrf"))
def lapack_qr(a: Any) -> list[Any]:
    """Householder's method. R is on and above the diagonal, and the reflections' vectors are below it."""
    count, (rows, columns) = integer(np.minimum(*a.shape[-2:])), _grid(a)

    def step(k: Any, a: Any, scales: Any) -> tuple[Any, Any]:
        column = ops.take(a, k, axis=-1)[..., None]
        head, tail = ops.take(column, k, axis=-2)[..., None], np.where(rows > k, column, 0)
        rest = (np.abs(tail) ** 2).sum(axis=-2, keepdims=True)
        is_done = (rest == 0) & (head == head.real)
        top = np.where(is_done, head, -np.copysign(np.sqrt(np.abs(head) ** 2 + rest), head.real))
        scale = np.where(is_done, 0, (top - head) / top)
        vector = np.where(rows == k, 1, tail / np.where(is_done, 1, head - top))
        own = np.where(rows > k, vector, np.where(rows == k, top, column))
        a = np.where(columns == k, own, np.where(columns > k, _reflected(a, vector, np.conjugate(scale)), a))
        return a, np.where(ops.iota(count) == k, scale[..., 0], scales)

    return repeated(count, step, a, broadcast(np.zeros((), a.dtype), [*a.shape[:-2], count]))


@converts(*_lapack("orgqr", "ungqr"))
def lapack_reflections(a: Any, scales: Any) -> list[Any]:
    count, (rows, columns) = scales.shape[-1], _grid(a)

    def step(done: Any, q: Any) -> tuple[Any]:
        k = count - 1 - done
        vector = np.where(rows > k, ops.take(a, k, axis=-1)[..., None], rows == k)
        return (_reflected(q, vector, ops.take(scales, k, axis=-1)[..., None, None]),)

    return repeated(count, step, broadcast(cast(rows == columns, a.dtype), a.shape))


@converts(*_lapack("syevd", "heevd"))
def lapack_eigh(a: Any, *, uplo: int) -> list[Any]:
    values, vectors = linalg.eigh(a if chr(uplo) == "L" else _adjoint(a))
    return [vectors, values, _success(a)]


@converts(*_lapack("geev"))
def lapack_eig(a: Any, *, compute_left: int) -> list[Any]:
    if chr(compute_left) == "V":
        raise Unsupported("it asks for left eigenvectors; take the right ones of the adjoint")
    values, vectors = linalg.eig(a)
    parts = [values] if a.dtype.kind == "c" else [values.real, values.imag]
    return [*parts, Value(None), vectors, _success(a)]


@converts(*_lapack("gesdd"), *_lapack("gesvd"))
def lapack_svd(a: Any, *, mode: int) -> list[Any]:
    if chr(mode) == "N":
        # The vectors are there for nothing to read.
        return [a, linalg.svdvals(a), Value(None), Value(None), _success(a)]
    u, values, vh = (linalg.svd_full if chr(mode) == "A" else linalg.svd)(a)
    return [a, values, u, vh, _success(a)]
