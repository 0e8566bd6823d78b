"""Hash buckets, fingerprints and feature crosses."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.operands import cast, integer, product
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.converters.ragged import lengths_of, splits_of
from asyncflow.importers.tensorflow.converters.segments import counted
from asyncflow.importers.tensorflow.converters.sparse import from_rows
from asyncflow.importers.tensorflow.converters.strings import as_string
from asyncflow.importers.tensorflow.model import Tensor
from asyncflow.importers.tensorflow.operands import (
    constant,
    constant_int,
    constant_ints,
    filled,
    nonnegative,
    rank_of,
    sliced,
    with_rank,
    with_shape,
)
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.ir import INT64, STRING, DType
from asyncflow.ir.dtypes import UINT8, UINT64, as_array
from asyncflow.ops.arrays.ragged import ragged_indices
from asyncflow.ops.arrays.shapes import view_as
from asyncflow.ops.strings.encodings import text_from_bytes
from asyncflow.ops.strings.hashing import MURMUR_MULTIPLIER, text_hash

_MURMUR_SEED = 0xDECAFCAFFE
_CROSS_SEPARATOR = as_array(b"_X_")


def _word(number: int) -> Tensor:
    return np.array(number % 2**64, UINT64)


def _fingerprint(x: Tensor) -> Tensor:
    return text_hash(x, method="farmhash", key=())


def _bucket(hashes: Tensor, count: int) -> Tensor:
    return cast(hashes % _word(count if count > 0 else 2**63 - 1), INT64)


@converts("StringToHashBucketFast")
def fast_bucket(x: Tensor, *, num_buckets: int) -> Tensor:
    return _bucket(_fingerprint(x), num_buckets)


@converts("StringToHashBucketStrong")
def strong_bucket(x: Tensor, *, num_buckets: int, key: Sequence[int]) -> Tensor:
    return _bucket(text_hash(x, method="siphash", key=tuple(key)), num_buckets)


@converts("StringToHashBucket")
def bucket(x: Tensor, *, num_buckets: int) -> Tensor:
    return _bucket(text_hash(x, method="murmur", key=(_MURMUR_SEED,)), num_buckets)


def _bytes_of(x: Tensor) -> Tensor:
    return view_as(cast(x, UINT8) if x.dtype == bool else x, dtype=UINT8)


@converts("Fingerprint")
def fingerprint(x: Tensor, method: Tensor) -> Tensor:
    """Of each row's bytes. A row of several strings is taken as the bytes of their fingerprints."""
    if constant(method, "the method").item() != b"farmhash64":
        raise Unsupported("its only method is farmhash64")
    rank_of(x)
    rows = ops.reshape(x, x.shape[0], product(x.shape[1:]))
    words = _fingerprint(rows) if x.dtype == STRING else rows
    hashes = ops.expand_dims(_fingerprint(text_from_bytes(_bytes_of(words))), axes=(1,))
    if x.dtype == STRING:
        first = ops.pad(words, _word(0), 0, 0, 0, 1, mode="constant")[:, :1]
        hashes = ops.where(rows.shape[1] == 1, first, hashes)
    return _bytes_of(hashes)


def _combined(first: Tensor, second: Tensor) -> Tensor:
    """TensorFlow's FingerprintCat64."""
    multiplier = _word(MURMUR_MULTIPLIER)

    def mixed(word: Tensor) -> Tensor:
        return word ^ word >> _word(47)

    return mixed(
        mixed((first ^ multiplier ^ mixed(second * multiplier) * multiplier) * multiplier) * multiplier
    )


class Column(NamedTuple):
    """A feature's values, row after row, and how many each row has."""

    values: Tensor
    lengths: Tensor
    is_dense: bool = False


def _dense_column(x: Tensor) -> Column:
    count, width = with_rank(x, 2).shape
    return Column(ops.reshape(x, count * width), filled(width, [count]), is_dense=True)


def _sparse_column(indices: Tensor, values: Tensor, shape: Tensor) -> Column:
    rows = nonnegative(with_shape(indices, [None, 2])[:, 0])
    return Column(with_rank(values, 1), counted(rows, integer(ops.take(shape, 0, axis=0))))


def _columns(operands: Sequence[Tensor], sparse: int) -> list[Column]:
    parts = (operands[start * sparse :][:sparse] for start in range(3))
    return [*map(_sparse_column, *parts), *map(_dense_column, operands[3 * sparse :])]


def _crossed(columns: Sequence[Column], features: Callable[[Column], Tensor]) -> tuple[list[Tensor], Tensor]:
    """Each column's part in each combination, the last changing fastest; and how many each row has."""
    lengths = [with_shape(column.lengths, columns[0].lengths.shape) for column in columns]
    counts = reduce(np.multiply, lengths)
    indices = ragged_indices(counts)
    rows, rest, parts = indices[:, 0], indices[:, 1], []
    for column in reversed(columns):
        length = ops.take(column.lengths, rows, axis=0)
        parts.append(
            ops.take(
                features(column), ops.take(splits_of(column.lengths), rows, axis=0) + rest % length, axis=0
            )
        )
        rest = rest // length
    return parts[::-1], counts


def _as_word(column: Column) -> Tensor:
    return _fingerprint(column.values) if column.values.dtype == STRING else cast(column.values, UINT64)


def _hashed_cross(columns: Sequence[Column], key: int, buckets: int) -> tuple[Tensor, Tensor]:
    parts, counts = _crossed(columns, _as_word)
    return _bucket(reduce(_combined, parts, _word(key)), buckets), counts


def _joined_cross(columns: Sequence[Column], separator: Tensor) -> tuple[Tensor, Tensor]:
    parts, counts = _crossed(columns, lambda column: as_string(column.values))
    return reduce(lambda left, right: left + separator + right, parts), counts


def _sparse_outputs(values: Tensor, counts: Tensor) -> dict[str, Tensor]:
    return dict(zip(("output_indices", "output_values", "output_shape"), from_rows(values, counts)))


@converts("SparseCross")
def sparse_cross(
    *operands: Tensor, N: int, hashed_output: bool, num_buckets: int, hash_key: int
) -> dict[str, Tensor]:
    columns = _columns(operands, N)
    if hashed_output:
        return _sparse_outputs(*_hashed_cross(columns, hash_key, num_buckets))
    return _sparse_outputs(*_joined_cross(columns, _CROSS_SEPARATOR))


@converts("SparseCrossV2")
def sparse_cross_joined(*operands: Tensor, N: int) -> dict[str, Tensor]:
    return _sparse_outputs(*_joined_cross(_columns(operands[:-1], N), operands[-1]))


@converts("SparseCrossHashed")
def sparse_cross_hashed(*operands: Tensor, N: int) -> dict[str, Tensor]:
    buckets, is_strong = (constant_int(operand, "how it hashes") for operand in operands[-3:-1])
    salt = constant_ints(operands[-1], "the salt")

    def words(column: Column) -> Tensor:
        """TensorFlow hashes only the low four bytes of a sparse integer, and a dense one not at all."""
        values = column.values
        if values.dtype != STRING:
            if column.is_dense and is_strong:
                raise Unsupported("TensorFlow has no strong hash of dense integers")
            if column.is_dense:
                return _as_word(column)
            values = text_from_bytes(sliced(_bytes_of(ops.expand_dims(values, axes=(1,))), 1, 0, 4))
        return text_hash(values, method="siphash", key=salt) if is_strong else _fingerprint(values)

    parts, counts = _crossed(_columns(operands[:-3], N), words)
    return _sparse_outputs(_bucket(reduce(_combined, parts), buckets), counts)


@converts("RaggedCross")
def ragged_cross(
    *operands: Tensor,
    input_order: str,
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
    out_row_splits_type: DType,
) -> dict[str, Tensor]:
    ragged, sparse = input_order.count("R"), input_order.count("S")
    others = _columns(operands[2 * ragged :], sparse)
    of_kind = {
        "R": (
            Column(values, lengths_of(splits)) for values, splits in zip(operands[:ragged], operands[ragged:])
        ),
        "S": iter(others[:sparse]),
        "D": iter(others[sparse:]),
    }
    columns = [next(of_kind[kind]) for kind in input_order]
    values, counts = (
        _hashed_cross(columns, hash_key, num_buckets)
        if hashed_output
        else _joined_cross(columns, _CROSS_SEPARATOR)
    )
    return {"output_values": values, "output_row_splits": splits_of(counts, out_row_splits_type)}
