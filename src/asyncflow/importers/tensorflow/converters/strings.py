"""Strings: case, parts, splitting, joining, regular expressions, numbers and Unicode."""

import codecs
from collections.abc import Sequence
from functools import reduce
from typing import Any, get_args

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.operands import cast, integer, is_constant, product
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.converters.indexing import merged_rows
from asyncflow.importers.tensorflow.converters.ragged import splits_of
from asyncflow.importers.tensorflow.converters.sparse import from_rows
from asyncflow.importers.tensorflow.model import Node, Tensor
from asyncflow.importers.tensorflow.operands import constant_ints, rank_of, with_rank
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.ir import INT64, DType
from asyncflow.ir.dtypes import FLOAT32, INT32, as_array
from asyncflow.ops.rules import axes_of
from asyncflow.ops.strings import encodings, regex, text
from asyncflow.ops.strings.number_text import format_array, format_number, parse_number

_UNITS = {"BYTE": "byte", "UTF8_CHAR": "character"}
_REPLACEMENT_CHARACTER = 0xFFFD


def as_bytes(attribute: str) -> bytes:
    return attribute.encode("utf-8", "surrogateescape")


@converts("StringLower", "StringUpper")
def change_case(x: Tensor, *, node: Node, encoding: str = "") -> Tensor:
    return text.text_case(x, upper=node.op == "StringUpper", unit="character" if encoding else "byte")


converts("StringStrip")(lambda x: text.text_trim(x))


@converts("StringLength")
def length(x: Tensor, *, unit: str = "BYTE") -> Tensor:
    return cast(text.text_length(x, unit=_UNITS[unit]), INT32)


@converts("Substr")
def substring(x: Tensor, start: Tensor, count: Tensor, *, unit: str = "BYTE") -> Tensor:
    """A negative count takes the remaining bytes, but no characters."""
    return text.text_part(x, start, count if unit == "BYTE" else np.maximum(count, 0), unit=_UNITS[unit])


def _sparse_outputs(values: Tensor, lengths: Tensor) -> dict[str, Tensor]:
    return dict(zip(("indices", "values", "shape"), from_rows(values, lengths)))


@converts("StringSplitV2")
def split(x: Tensor, separator: Tensor, *, maxsplit: int = -1) -> dict[str, Tensor]:
    return _sparse_outputs(*text.text_split(with_rank(x, 1), separator, limit=maxsplit))


@converts("StringSplit")
def split_at_any(x: Tensor, separators: Tensor, *, skip_empty: bool = True) -> dict[str, Tensor]:
    return _sparse_outputs(*text.text_split_any(with_rank(x, 1), separators, keep_empty=not skip_empty))


@converts("StringJoin")
def join(*parts: Tensor, separator: str = "") -> Tensor:
    add = ops.UFUNCS[np.add]
    return reduce(lambda left, right: add(add(left, separator) if separator else left, right), parts)


@converts("ReduceJoin")
def join_along(x: Tensor, axes: Tensor, *, keep_dims: bool = False, separator: str = "") -> Tensor:
    """The first of the axes changes fastest."""
    gone = axes_of(constant_ints(axes, "the axes"), rank_of(x))
    kept = [axis for axis in range(x.ndim) if axis not in gone]
    sizes = [x.shape[axis] for axis in kept]
    rows = ops.reshape(
        ops.transpose(x, axes=(*kept, *gone[::-1])), *sizes, product(x.shape[axis] for axis in gone)
    )
    joined = text.text_join(rows, separator=as_bytes(separator))
    return ops.expand_dims(joined, axes=gone) if keep_dims else joined


@converts("UnsortedSegmentJoin")
def join_segments(x: Tensor, ids: Tensor, count: Tensor, *, separator: str = "") -> Tensor:
    rank_of(ids)
    return text.text_join_groups(
        merged_rows(x, ids), ops.reshape(ids, -1), integer(count), separator=as_bytes(separator)
    )


@converts("StringNGrams")
def ngrams(
    words: Tensor,
    splits: Tensor,
    *,
    separator: str,
    ngram_widths: Sequence[int],
    left_pad: str,
    right_pad: str,
    pad_width: int,
    preserve_short_sequences: bool,
) -> dict[str, Tensor]:
    values, lengths = text.text_ngrams(
        words,
        splits,
        widths=tuple(ngram_widths),
        separator=as_bytes(separator),
        pads=(as_bytes(left_pad), as_bytes(right_pad)),
        padding=pad_width,
        keep_short=preserve_short_sequences,
    )
    return {"ngrams": values, "ngrams_splits": splits_of(lengths, splits.dtype)}


def _pattern(pattern: Tensor) -> Tensor:
    """A constant one is checked now, not at the first call."""
    if is_constant(pattern):
        try:
            regex.compiled(as_array(pattern).item())
        except ValueError as error:
            raise Unsupported(str(error)) from None
    return pattern


@converts("RegexFullMatch")
def full_match(x: Tensor, pattern: Tensor) -> Tensor:
    return regex.regex_match(x, _pattern(pattern))


@converts("StaticRegexFullMatch")
def static_full_match(x: Tensor, *, pattern: str) -> Tensor:
    return full_match(x, pattern)


@converts("RegexReplace")
def replace(x: Tensor, pattern: Tensor, rewrite: Tensor, *, replace_global: bool = True) -> Tensor:
    return regex.regex_replace(x, _pattern(pattern), rewrite, every=replace_global)


@converts("StaticRegexReplace")
def static_replace(x: Tensor, *, pattern: str, rewrite: str, replace_global: bool = True) -> Tensor:
    return replace(x, pattern, rewrite, replace_global=replace_global)


@converts("StringToNumber")
def to_number(x: Tensor, *, out_type: DType = FLOAT32) -> Tensor:
    return parse_number(x, dtype=out_type)


@converts("AsString")
def as_string(
    x: Tensor,
    *,
    precision: int = -1,
    scientific: bool = False,
    shortest: bool = False,
    width: int = -1,
    fill: str = "",
) -> Tensor:
    style = "scientific" if scientific else "general" if shortest else "fixed"
    return format_number(
        x, style=style, flag=fill, width=max(width, 0), precision=6 if precision < 0 else precision
    )


@converts("StringFormat")
def formatted(*values: Tensor, template: str = "%s", placeholder: str = "%s", summarize: int = 3) -> Tensor:
    first, *between = template.split(placeholder)
    pairs = zip((format_array(value, edge=summarize) for value in values), between, strict=True)
    return join(as_array(first), *(part for pair in pairs for part in pair))


@converts("EncodeBase64")
def encode_base64(x: Tensor, *, pad: bool = False) -> Tensor:
    return encodings.encode_base64(x, pad=pad)


converts("DecodeBase64")(lambda x: encodings.decode_base64(x))


def _encoding(name: str) -> str:
    try:
        known = codecs.lookup(name).name.replace("iso8859-1", "latin-1")
    except LookupError:
        known = name
    if known not in get_args(encodings.Encoding):
        raise Unsupported(f"the encoding '{name}' is not among {', '.join(get_args(encodings.Encoding))}")
    return known


def _decoded(x: Tensor, node: Node) -> Any:
    return encodings.decode_text(
        x,
        encoding=_encoding(node.attributes["input_encoding"]),
        errors=node.attributes.get("errors", "replace"),
        replacement=node.attributes.get("replacement_char", _REPLACEMENT_CHARACTER),
        controls_are_errors=node.attributes.get("replace_control_characters", False),
    )


@converts("UnicodeDecode", "UnicodeDecodeWithOffsets")
def decode(x: Tensor, *, node: Node, Tsplits: DType = INT64) -> dict[str, Tensor]:
    codes, offsets, lengths = _decoded(ops.reshape(x, -1), node)
    outputs = {"row_splits": splits_of(lengths, Tsplits), "char_values": codes}
    return outputs | ({"char_to_byte_starts": offsets} if node.op.endswith("Offsets") else {})


@converts("UnicodeEncode")
def encode(
    codes: Tensor,
    splits: Tensor,
    *,
    output_encoding: str,
    errors: str = "replace",
    replacement_char: int = _REPLACEMENT_CHARACTER,
) -> Tensor:
    encoding = _encoding(output_encoding)
    return encodings.encode_text(
        codes, with_rank(splits, 1), encoding=encoding, errors=errors, replacement=replacement_char
    )


@converts("UnicodeTranscode")
def transcode(x: Tensor, *, output_encoding: str, node: Node) -> Tensor:
    codes, _, lengths = _decoded(ops.reshape(x, -1), node)
    return ops.reshape_to(encode(codes, splits_of(lengths), output_encoding=output_encoding), ops.shape(x))
