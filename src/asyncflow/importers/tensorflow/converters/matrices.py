"""Products, diagonals, factorisations and solvers, on matrices or stacks of them."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.limits import bounded
from asyncflow.importers.common.operands import cast, integer, product, same, zero
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.model import Node, Tensor
from asyncflow.importers.tensorflow.operands import (
    conjugate,
    constant_ints,
    last_two_merged,
    like,
    rank_of,
    with_rank,
    with_shape,
)
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.ir import DType
from asyncflow.ir.dtypes import FLOAT32
from asyncflow.ops.maths import linalg


def _transposed(x: Tensor) -> Tensor:
    rank = rank_of(x)
    return ops.transpose(x, axes=(*range(rank - 2), rank - 1, rank - 2))


def _adjoint(x: Tensor, wanted: bool = True) -> Tensor:
    return _transposed(conjugate(x)) if wanted else x


@converts("MatMul")
def matmul(a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    a, b = with_rank(a, 2), with_rank(b, 2)
    return ops.matmul(_transposed(a) if transpose_a else a, _transposed(b) if transpose_b else b)


@converts("SparseMatMul")
def mostly_zero_matmul(
    a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False
) -> Tensor:
    return matmul(cast(a, FLOAT32), cast(b, FLOAT32), transpose_a=transpose_a, transpose_b=transpose_b)


@converts("BatchMatMul", "BatchMatMulV2")
def batch_matmul(a: Tensor, b: Tensor, *, adj_x: bool = False, adj_y: bool = False) -> Tensor:
    return ops.matmul(_adjoint(a, adj_x), _adjoint(b, adj_y))


@converts("BatchMatMulV3")
def widening_matmul(a: Tensor, b: Tensor, *, Tout: DType, adj_x: bool = False, adj_y: bool = False) -> Tensor:
    return batch_matmul(cast(a, Tout), cast(b, Tout), adj_x=adj_x, adj_y=adj_y)


@converts("Einsum", "XlaEinsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    given, _, wanted = equation.replace(" ", "").partition("->")
    terms, labels = given.split(","), wanted.replace(".", "")
    if len(set(labels)) < len(labels):
        raise Unsupported(f"the result of '{equation}' repeats a label; use tf.linalg.diag")
    ranked = [
        with_rank(x, rank_of(x) if "..." in term else len(term))
        for x, term in zip(operands, terms, strict=True)
    ]
    return cast(np.einsum(equation, *ranked), operands[0].dtype)


@converts("Cross")
def cross(a: Tensor, b: Tensor) -> Tensor:
    sizes = [*[None] * (rank_of(a) - 1), 3]
    return np.cross(with_shape(a, sizes), with_shape(b, sizes))


def _offsets(rows: Any, columns: Any) -> Tensor:
    """Which diagonal each element is on: positive above the main one."""
    return ops.iota(columns) - ops.expand_dims(ops.iota(rows), axes=(1,))


@converts("MatrixBandPart")
def band_part(x: Tensor, below: Tensor, above: Tensor) -> Tensor:
    """A negative count keeps that whole triangle."""
    offsets, below, above = _offsets(ops.dim(x, axis=-2), ops.dim(x, axis=-1)), integer(below), integer(above)
    return ops.where(
        ((below < 0) | (-offsets <= below)) & ((above < 0) | (offsets <= above)), x, zero(x.dtype)
    )


class Band:
    """Some neighbouring diagonals of a matrix, stored as rows from the highest, each pushed left or right."""

    def __init__(self, k: Tensor, node: Node) -> None:
        bounds = constant_ints(k, "which diagonals it takes")
        self.low, self.high = bounds[0], bounds[-1]
        bounded(self.high - self.low, "the width of the band")
        self.is_single = self.low == self.high
        self.above, self.below = node.attributes.get(
            "align", "RIGHT_LEFT" if node.op.endswith("V3") else "LEFT_LEFT"
        ).split("_")

    def width(self, rows: Any, columns: Any) -> Any:
        return np.minimum(rows + min(self.high, 0), columns - max(self.low, 0))

    def starts(self, offsets: Tensor, rows: Any, columns: Any) -> tuple[Tensor, Tensor]:
        """Where each of these diagonals starts in its row of the storage, and how long it is."""
        lengths = np.minimum(rows + np.minimum(offsets, 0), columns - np.maximum(offsets, 0))
        is_right = (offsets >= 0) & (self.above == "RIGHT") | (offsets <= 0) & (self.below == "RIGHT")
        return np.where(is_right, self.width(rows, columns) - lengths, 0), lengths

    def placed(self, diagonals: Tensor, rows: Any, columns: Any, others: Tensor) -> Tensor:
        offsets = _offsets(rows, columns)
        inside = (offsets >= self.low) & (offsets <= self.high)
        along = ops.iota(columns) - np.maximum(offsets, 0) + self.starts(offsets, rows, columns)[0]
        positions = (self.high - offsets) * diagonals.shape[-1] + along
        flat = diagonals if self.is_single else last_two_merged(diagonals)
        return ops.where(inside, ops.take(flat, np.where(inside, positions, 0), axis=-1), others)


@converts("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def matrix_diagonal(
    diagonals: Tensor,
    k: Tensor = 0,
    rows: Tensor = -1,
    columns: Tensor = -1,
    padding: Tensor = None,
    *,
    node: Node,
) -> Tensor:
    rank_of(diagonals)
    band, rows, columns = Band(k, node), integer(rows), integer(columns)
    least = diagonals.shape[-1] - min(band.high, 0), diagonals.shape[-1] + max(band.low, 0)
    if same(rows, -1) and same(columns, -1):
        rows = columns = least[0] if band.high >= 0 >= band.low else np.maximum(*least)
    rows, columns = least[0] if same(rows, -1) else rows, least[1] if same(columns, -1) else columns
    return band.placed(diagonals, rows, columns, zero(diagonals.dtype) if padding is None else padding)


@converts("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def set_diagonal(x: Tensor, diagonals: Tensor, k: Tensor = 0, *, node: Node) -> Tensor:
    band = Band(k, node)
    diagonals = with_rank(diagonals, rank_of(x) - band.is_single)
    return band.placed(diagonals, x.shape[-2], x.shape[-1], x)


@converts("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def diagonal_part(x: Tensor, k: Tensor = 0, padding: Tensor = None, *, node: Node) -> Tensor:
    rank_of(x)
    band, (rows, columns) = Band(k, node), x.shape[-2:]
    offsets = np.array(band.low) if band.is_single else np.arange(band.high, band.low - 1, -1)[:, None]
    starts, lengths = band.starts(offsets, rows, columns)
    along = ops.iota(band.width(rows, columns)) - starts
    inside = (along >= 0) & (along < lengths)
    positions = (along - np.minimum(offsets, 0)) * columns + along + np.maximum(offsets, 0)
    picked = ops.take(last_two_merged(x), np.where(inside, positions, 0), axis=-1)
    return picked if band.is_single else ops.where(inside, picked, padding)


@converts("Diag")
def tensor_diagonal(x: Tensor, *, node: Node) -> Tensor:
    rank_of(x)
    return ops.reshape(matrix_diagonal(ops.reshape(x, -1), node=node), *x.shape, *x.shape)


@converts("DiagPart")
def tensor_diagonal_part(x: Tensor, *, node: Node) -> Tensor:
    sizes = x.shape[: rank_of(x) // 2]
    return ops.reshape(diagonal_part(ops.reshape(x, product(sizes), product(sizes)), node=node), *sizes)


def _matrices(x: Tensor) -> Tensor:
    return with_rank(x, rank_of(x))


converts("Cholesky")(lambda x: linalg.cholesky_or_nan(_matrices(x)))
converts("MatrixDeterminant")(lambda x: linalg.det(_matrices(x)))


@converts("LogMatrixDeterminant")
def log_determinant(x: Tensor) -> dict[str, Tensor]:
    sign, magnitude = linalg.slogdet(_matrices(x))
    return {"sign": sign, "log_abs_determinant": cast(magnitude, x.dtype)}


@converts("MatrixInverse")
def inverse(x: Tensor, *, adjoint: bool = False) -> Tensor:
    return linalg.inv(_adjoint(_matrices(x), adjoint))


@converts("MatrixSolve")
def solve(a: Tensor, b: Tensor, *, adjoint: bool = False) -> Tensor:
    return linalg.solve(_adjoint(_matrices(a), adjoint), _matrices(b))


@converts("MatrixTriangularSolve")
def triangular_solve(a: Tensor, b: Tensor, *, lower: bool = True, adjoint: bool = False) -> Tensor:
    return solve(band_part(a, *((-1, 0) if lower else (0, -1))), b, adjoint=adjoint)


@converts("MatrixSolveLs")
def least_squares(a: Tensor, b: Tensor, ridge: Tensor, *, fast: bool = True) -> Tensor:
    """The least-norm solution. Only the fast form is regularised."""
    u, values, vh = linalg.svd(_matrices(a))
    if fast:
        gains = values / (values * values + cast(ridge, values.dtype))
    else:
        floor = values[..., :1] * np.finfo(values.dtype).eps * cast(values.shape[-1], values.dtype)
        gains = np.where(values > floor, 1 / values, 0)
    return ops.matmul(_adjoint(vh), cast(gains[..., None], a.dtype) * ops.matmul(_adjoint(u), b))


@converts("Qr")
def qr(x: Tensor, *, full_matrices: bool = False) -> dict[str, Tensor]:
    return dict(zip("qr", (linalg.qr_full if full_matrices else linalg.qr)(_matrices(x))))


@converts("Svd")
def svd(x: Tensor, *, compute_uv: bool = True, full_matrices: bool = False) -> dict[str, Tensor]:
    u, values, vh = (linalg.svd_full if full_matrices else linalg.svd)(_matrices(x))
    if not compute_uv:
        return {"s": cast(linalg.svdvals(x), x.dtype), "u": like(0, x), "v": like(0, x)}
    return {"s": cast(values, x.dtype), "u": u, "v": _adjoint(vh)}


@converts("SelfAdjointEigV2")
def eigh(x: Tensor, *, compute_v: bool = True) -> dict[str, Tensor]:
    values, vectors = linalg.eigh(_matrices(x))
    return {"e": cast(values, x.dtype), "v": vectors if compute_v else like(0, x)}
