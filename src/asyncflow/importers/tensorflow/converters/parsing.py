"""Ops that parse records: Examples, CSV and raw bytes."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.operands import cast, integer, product, zero
from asyncflow.importers.tensorflow.converters.ragged import splits_of, to_dense, to_sparse
from asyncflow.importers.tensorflow.converters.sparse import from_rows
from asyncflow.importers.tensorflow.converters.strings import as_bytes
from asyncflow.importers.tensorflow.model import Node, StaticShape, Tensor
from asyncflow.importers.tensorflow.operands import checked, constant, is_ranked, rank_of, sliced, with_rank
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.ir import STRING, DType
from asyncflow.ops.arrays.shapes import view_as
from asyncflow.ops.models.example_records import parse_example_sequences, parse_examples
from asyncflow.ops.strings.encodings import split_csv, text_to_bytes
from asyncflow.ops.strings.number_text import parse_number

Outputs = dict[str, list[Tensor]]


class Features(NamedTuple):
    """The features to take from Examples, or from the context or the lists of SequenceExamples."""

    sparse_keys: Sequence[bytes]
    sparse_types: Sequence[DType]
    dense_keys: Sequence[bytes]
    dense_shapes: Sequence[StaticShape]
    ragged_keys: Sequence[bytes] = ()
    ragged_types: Sequence[DType] = ()
    split_types: Sequence[DType] = ()


def _keys(*keys: Tensor) -> list[bytes]:
    return [key for part in keys for key in constant(part, "the features' names").ravel().tolist()]


def _as_batch(records: Tensor) -> tuple[Tensor, bool]:
    """The records as a vector, and whether there was just one, whose results have no batch axis."""
    is_single = is_ranked(records) and records.ndim == 0
    return ops.reshape(records, 1) if is_single else with_rank(records, 1), is_single


def _sparse_outputs(tensors: Sequence[Sequence[Tensor]], is_single: bool) -> Outputs:
    return {
        "sparse_indices": [sliced(indices, 1, 1) if is_single else indices for indices, _, _ in tensors],
        "sparse_values": [values for _, values, _ in tensors],
        "sparse_shapes": [sliced(shape, 0, 1) if is_single else shape for _, _, shape in tensors],
    }


def _parsed(records: Tensor, features: Features, defaults: Sequence[Tensor]) -> Outputs:
    records, is_single = _as_batch(records)
    listed = [*features.sparse_keys, *features.ragged_keys]
    shapes = [tuple(-1 if size is None else size for size in shape or ()) for shape in features.dense_shapes]
    results = parse_examples(
        records,
        *defaults,
        keys=(*features.dense_keys, *listed),
        dtypes=(*(default.dtype for default in defaults), *features.sparse_types, *features.ragged_types),
        shapes=(*shapes, *[None] * len(listed)),
    )
    dense, lists = results[: len(shapes)], list(zip(results[len(shapes) :: 2], results[len(shapes) + 1 :: 2]))
    sparse, ragged = lists[: len(features.sparse_keys)], lists[len(features.sparse_keys) :]
    return {
        **_sparse_outputs([from_rows(*pair) for pair in sparse], is_single),
        "dense_values": [ops.squeeze(x, axes=(0,)) if is_single else x for x in dense],
        "ragged_values": [values for values, _ in ragged],
        "ragged_row_splits": [
            splits_of(lengths, dtype) for (_, lengths), dtype in zip(ragged, features.split_types)
        ],
    }


def _without_ragged(outputs: Outputs) -> Outputs:
    return {name: tensors for name, tensors in outputs.items() if "ragged" not in name}


@converts("ParseExampleV2")
def parse_example(
    records: Tensor,
    names: Tensor,
    sparse: Tensor,
    dense: Tensor,
    ragged: Tensor,
    *defaults: Tensor,
    sparse_types: Sequence[DType],
    ragged_value_types: Sequence[DType],
    ragged_split_types: Sequence[DType],
    dense_shapes: Sequence[StaticShape],
) -> Outputs:
    ragged_parts = _keys(ragged), ragged_value_types, ragged_split_types
    return _parsed(
        records, Features(_keys(sparse), sparse_types, _keys(dense), dense_shapes, *ragged_parts), defaults
    )


@converts("ParseExample")
def parse_example_v1(
    records: Tensor,
    names: Tensor,
    *operands: Tensor,
    sparse_types: Sequence[DType],
    dense_shapes: Sequence[StaticShape],
) -> Outputs:
    rest = iter(operands)
    sparse, dense = _keys(*islice(rest, len(sparse_types))), _keys(*islice(rest, len(dense_shapes)))
    return _without_ragged(_parsed(records, Features(sparse, sparse_types, dense, dense_shapes), list(rest)))


@converts("ParseSingleExample")
def parse_single_example(
    record: Tensor,
    *defaults: Tensor,
    sparse_keys: Sequence[str],
    dense_keys: Sequence[str],
    sparse_types: Sequence[DType],
    dense_shapes: Sequence[StaticShape],
) -> Outputs:
    sparse, dense = ([as_bytes(key) for key in keys] for keys in (sparse_keys, dense_keys))
    return _without_ragged(
        _parsed(with_rank(record, 0), Features(sparse, sparse_types, dense, dense_shapes), defaults)
    )


def _parsed_lists(
    records: Tensor, features: Features, dense_types: Sequence[DType], optional: Sequence[bool]
) -> Outputs:
    records, is_single = _as_batch(records)
    keys = (*features.dense_keys, *features.sparse_keys, *features.ragged_keys)
    results = parse_example_sequences(
        records, keys=keys, dtypes=(*dense_types, *features.sparse_types, *features.ragged_types)
    )
    triples = zip(results[::3], results[1::3], results[2::3])
    dense, lengths = [], []
    for key, shape, may_lack, (values, counts, steps) in zip(keys, features.dense_shapes, optional, triples):
        name = key.decode("utf-8", "replace")
        steps = np.maximum(checked(steps, may_lack | (steps >= 0), f"a record lacks the list '{name}'"), 0)
        values = checked(
            values, counts == product(shape or ()), f"a step of '{name}' doesn't have shape {shape}"
        )
        rows = ops.reshape(values, counts.shape[0], *(shape or ()))
        padded = to_dense(
            np.array(-1), rows, zero(rows.dtype), splits_of(steps), row_partition_types=["ROW_SPLITS"]
        )
        dense.append(ops.squeeze(padded, axes=(0,)) if is_single else padded)
        lengths.append(ops.squeeze(steps, axes=(0,)) if is_single else steps)
    ragged = [
        (splits_of(np.maximum(steps, 0)), splits_of(counts), values) for values, counts, steps in triples
    ]
    sparse, ragged = ragged[: len(features.sparse_keys)], ragged[len(features.sparse_keys) :]
    typed = list(zip(ragged, features.split_types))
    return {
        **_sparse_outputs([list(to_sparse(*parts).values()) for parts in sparse], is_single),
        "dense_values": dense,
        "dense_lengths": lengths,
        "ragged_values": [values for _, _, values in ragged],
        "ragged_outer_splits": [cast(outer, dtype) for (outer, _, _), dtype in typed],
        "ragged_inner_splits": [cast(inner, dtype) for (_, inner, _), dtype in typed],
    }


@converts("ParseSequenceExampleV2")
def parse_sequence_example(records: Tensor, names: Tensor, *operands: Tensor, node: Node) -> Outputs:
    def features(prefix: str, sparse: Tensor, dense: Tensor, ragged: Tensor) -> Features:
        names = ("sparse_types", "dense_shapes", "ragged_value_types", "ragged_split_types")
        sparse_types, shapes, *ragged_types = (node.attributes.get(f"{prefix}_{name}", ()) for name in names)
        return Features(_keys(sparse), sparse_types, _keys(dense), shapes, _keys(ragged), *ragged_types)

    optional = constant(operands[6], "which lists may be missing").ravel().tolist()
    dense_types = node.attributes.get("feature_list_dense_types", ())
    parts = {
        "context": _parsed(records, features("context", *operands[:3]), operands[7:]),
        "feature_list": _parsed_lists(
            records, features("feature_list", *operands[3:6]), dense_types, optional
        ),
    }
    return {
        f"{prefix}_{name}": tensors for prefix, outputs in parts.items() for name, tensors in outputs.items()
    }


@converts("DecodeCSV")
def decode_csv(
    records: Tensor,
    *defaults: Tensor,
    field_delim: str = ",",
    use_quote_delim: bool = True,
    na_value: str = "",
    select_cols: Sequence[int] = (),
) -> list[Tensor]:
    columns = tuple(select_cols or range(len(defaults)))
    fields = split_csv(
        records,
        delimiter=as_bytes(field_delim),
        quotes=use_quote_delim,
        columns=columns,
        exact=not select_cols,
    )
    return [
        _csv_column(ops.take(fields, at, axis=-1), default, na_value, at)
        for at, default in enumerate(defaults)
    ]


def _csv_column(texts: Tensor, default: Tensor, missing: str, position: int) -> Tensor:
    """An empty default makes the column required."""
    equal = ops.UFUNCS[np.equal]
    is_absent, default = equal(texts, b"") | equal(texts, missing), ops.reshape(default, -1)
    values = texts
    if default.dtype != STRING:
        values = parse_number(ops.where(is_absent, b"0", texts), dtype=default.dtype)
    fill = ops.take(ops.pad(default, zero(default.dtype), 0, 1, mode="constant"), 0, axis=0)
    message = f"field {position} is required, and a record lacks it"
    return checked(ops.where(is_absent, fill, values), ~is_absent | (default.shape[0] > 0), message)


@converts("DecodePaddedRaw")
def decode_padded(x: Tensor, length: Tensor, *, out_type: DType, little_endian: bool = True) -> Tensor:
    rank_of(x)
    data = text_to_bytes(x, integer(length))
    if not little_endian:
        width = out_type.itemsize // (2 if out_type.kind == "c" else 1)
        words = ops.reshape(data, *x.shape, data.shape[-1] // width, width)
        data = ops.reshape(layers.flipped(words, -1), *data.shape)
    return data != 0 if out_type.kind == "b" else view_as(data, dtype=out_type)


@converts("DecodeRaw")
def decode_raw(x: Tensor, *, out_type: DType, little_endian: bool = True) -> Tensor:
    return decode_padded(x, np.array(-1), out_type=out_type, little_endian=little_endian)
