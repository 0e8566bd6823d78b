"""Preprocessing: scaling, imputing, encoding and joining features."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.operands import astype
from asyncflow.importers.onnx.converters.casting import converted
from asyncflow.importers.onnx.converters.ml.scores import as_rows, strings_or_ints
from asyncflow.importers.onnx.converters.shapes import flatten
from asyncflow.importers.onnx.registry import ML, chosen, converts
from asyncflow.importers.onnx.values import Entries, filled, looked_up, part
from asyncflow.ir import INT64, STRING, Array
from asyncflow.ir.dtypes import FLOAT32, as_array, is_float
from asyncflow.ops.rules import require

_NORMS = {
    "MAX": lambda x: ops.reduce_max(x, axes=(-1,), keepdims=True),
    "L1": lambda x: ops.reduce_sum(np.abs(x), axes=(-1,), keepdims=True),
    "L2": lambda x: np.sqrt(ops.reduce_sum(x * x, axes=(-1,), keepdims=True)),
}
# By the ending of LabelEncoder's attributes: the dtype, and the value of a key that isn't listed.
_LABEL_KINDS: dict[str, tuple[Any, Any]] = {
    "string": (STRING, "_Unused"),
    "int64": (INT64, -1),
    "float": (np.float32, -0.0),
}


@converts("ArrayFeatureExtractor", domain=ML)
def extract_features(x: Any, indices: Any) -> Any:
    picked = ops.take(x, ops.reshape(indices, -1), axis=-1)
    return ops.expand_dims(picked, axes=(0,)) if x.ndim == 1 else picked


@converts("Binarizer", domain=ML)
def binarise(x: Any, *, threshold: float = 0.0) -> Any:
    return astype(x > threshold, x.dtype)


@converts("Scaler", domain=ML)
def scale(x: Any, *, offset: Any = (0.0,), scale: Any = (1.0,)) -> Any:
    x = x if x.dtype == np.float64 else astype(x, np.float32)
    return astype((x - np.array(offset, x.dtype)) * np.array(scale, x.dtype), np.float32)


@converts("Normalizer", domain=ML)
def normalise(x: Any, *, norm: str = "MAX") -> Any:
    x = astype(x, np.float32)
    length = chosen(_NORMS, norm, "norm")(x)
    return x / np.where(length == 0, 1, length)


@converts("Imputer", domain=ML)
def impute(
    x: Any,
    *,
    imputed_value_floats: Any = (),
    imputed_value_int64s: Any = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Any:
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    imputed = np.array(imputed_value_floats or imputed_value_int64s).astype(x.dtype)
    return ops.where(x != x if np.isnan(replaced) else x == replaced, imputed, x)


@converts("FeatureVectorizer", domain=ML)
def join_features(*inputs: Any, inputdimensions: tuple[int, ...]) -> Any:
    require(len(inputs) == len(inputdimensions), "inputdimensions needs an entry for each input")
    parts = []
    for x, width in zip(inputs, inputdimensions):
        rows = part(astype(as_rows(x) if x.ndim < 3 else flatten(x), np.float32), 0, width)
        rows = ops.pad(rows, np.float32(0), 0, 0, 0, width - rows.shape[1], mode="constant")
        parts.append(ops.ensure_shape(rows, -1, width))
    return ops.concatenate(*parts, axis=1)


@converts("OneHotEncoder", domain=ML)
def encode_one_hot(x: Any, *, cats_int64s: Any = (), cats_strings: Any = (), zeros: int = 1) -> Any:
    categories = strings_or_ints(cats_strings, cats_int64s, "categories")
    numbers = np.arange(len(categories))
    found = looked_up(x if x.dtype == STRING else astype(x, INT64), categories, numbers, -1)
    if not zeros:
        found = ops.after(found, ops.check(found >= 0, message="a value is none of the known categories"))
    return astype(ops.expand_dims(found, axes=(-1,)) == numbers, np.float32)


@converts("CategoryMapper", domain=ML)
def map_categories(
    x: Any, *, cats_int64s: Any, cats_strings: Any, default_int64: int = -1, default_string: str = "_Unused"
) -> Any:
    numbers, names = np.array(cats_int64s, INT64), as_array(np.array(cats_strings, STRING))
    if x.dtype == STRING:
        return looked_up(x, names, numbers, default_int64)
    return looked_up(x, numbers, names, default_string)


@converts("LabelEncoder", domain=ML)
def number_labels(x: Any, *, classes_strings: Any, **defaults: Any) -> Any:
    return map_categories(
        x, cats_int64s=range(len(classes_strings)), cats_strings=classes_strings, **defaults
    )


@converts("LabelEncoder", domain=ML, since=2)
def encode_labels(x: Any, **attributes: Any) -> Any:
    keys, values = _listed(attributes, "keys"), _listed(attributes, "values")
    kind = "string" if values.dtype == STRING else "float" if is_float(values.dtype) else "int64"
    default = attributes.get("default_tensor", attributes.get(f"default_{kind}", _LABEL_KINDS[kind][1]))
    return looked_up(x, keys, values, as_array(default).reshape(()))


def _listed(attributes: dict[str, Any], role: str) -> Array:
    if f"{role}_tensor" in attributes:
        return np.ravel(attributes[f"{role}_tensor"])
    for kind, (dtype, _) in _LABEL_KINDS.items():
        if f"{role}_{kind}s" in attributes:
            return as_array(np.array(attributes[f"{role}_{kind}s"], dtype))
    raise ValueError(f"it has no {role}")


@converts("ZipMap", domain=ML)
def zip_map(probabilities: Any, *, classlabels_int64s: Any = (), classlabels_strings: Any = ()) -> Any:
    """The matrix itself, with a column per label, and not a dict per row."""
    return as_rows(probabilities)


def _spread(places: Any, values: Any, width: int, fill: Any) -> Any:
    """One row, with the values at their places. A place of `width` drops its value."""
    row = ops.scatter(filled(fill, values.dtype, [width + 1]), values, places, combine="set")
    return ops.reshape(part(row, 0, width), 1, width)


@converts("DictVectorizer", domain=ML)
def vectorise_map(entries: Entries, *, int64_vocabulary: Any = (), string_vocabulary: Any = ()) -> Any:
    vocabulary = strings_or_ints(string_vocabulary, int64_vocabulary, "vocabulary")
    places = looked_up(entries.keys, vocabulary, np.arange(len(vocabulary)), len(vocabulary))
    return _spread(places, entries.values, len(vocabulary), b"" if entries.values.dtype == STRING else 0)


@converts("CastMap", domain=ML)
def cast_map(
    entries: Entries, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Any:
    dtypes = {"TO_FLOAT": FLOAT32, "TO_STRING": STRING, "TO_INT64": INT64}
    keys, values = entries.keys, converted(entries.values, chosen(dtypes, cast_to, "cast_to"))
    if chosen({"DENSE": True, "SPARSE": False}, map_form, "map_form"):
        return ops.expand_dims(ops.take(values, ops.argsort(keys, axis=0), axis=0), axes=(0,))
    places = np.where((keys >= 0) & (keys < max_map), keys, max_map)
    return _spread(places, values, max_map, b"0.f" if values.dtype == STRING else 0)
