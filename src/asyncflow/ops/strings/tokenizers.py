"""Hugging Face tokenizers, run by the `tokenizers` package; and rows of tokens, padded alone or in groups.

A row of tokens is a string: for each token, its id and its type as little-endian 32-bit words. So rows of any
length are an ordinary vector until something pads them.
"""

import json
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from asyncflow.errors import needs_extra
from asyncflow.ir import BOOL, INT64, STRING, Array, Op, TensorType, Value, dims, tensor
from asyncflow.ops.flow.sequences import sequence_type
from asyncflow.ops.registry import define
from asyncflow.ops.rules import broadcast_rows, require, require_integers, rows_of_first, same_size, scalar_of
from asyncflow.ops.strings.text import array_like, items_of, require_strings

# A text is tokenised whole before it is cut short. The package's older releases also build every
# combination of the parts that are cut from a pair.
MAX_TEXT_BYTES = 2**20
MAX_PAIR_PRODUCT = 2**32
# The package allocates 16 bytes for each id up to the highest, used or not.
MAX_UNUSED_IDS = 2**16
_WORD = np.dtype("<u4")
_TOKEN_BYTES = 2 * _WORD.itemsize

_LOADED: dict[int, Any] = {}


def library() -> Any:
    with needs_extra("text", "A tokenizer"):
        import tokenizers
    return tokenizers


def loaded(definition: Array, parsed: dict[str, Any] | None = None) -> Any:
    """The package's tokenizer for the bytes of a `tokenizer.json`, kept for as long as they are."""
    if id(definition) not in _LOADED:
        text = definition.tobytes().decode()
        _require_bounded(parsed or json.loads(text))
        with _without_panics():
            tokenizer = library().Tokenizer.from_str(text)
            # Since its release 1, a tokenizer is compiled before use.
            _LOADED[id(definition)] = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        weakref.finalize(definition, _LOADED.pop, id(definition), None)
    return _LOADED[id(definition)]


def _require_bounded(settings: dict[str, Any]) -> None:
    """The package allocates by these numbers, and ends the process if it can't."""
    vocabulary = settings["model"].get("vocab") or ()
    ids = [token["id"] for token in settings.get("added_tokens") or ()]
    ids += vocabulary.values() if isinstance(vocabulary, dict) else range(len(vocabulary))
    limit = 2 * len(ids) + MAX_UNUSED_IDS
    require(max(ids, default=0) < limit, f"with {len(ids):,} tokens, an id must be under {limit:,}")
    require(not settings.get("padding"), "a stored tokenizer may not pad")


@contextmanager
def _without_panics() -> Iterator[None]:
    """Rust's are not `Exception`s, so they would stop a server."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        raise ValueError(f"the tokenizer failed: {error}") from None


def _require_definition(definition: Array) -> None:
    require(definition.dtype == np.uint8 and definition.ndim == 1, "a tokenizer's definition is bytes")
    library()


def _takes_a_thread(op: Op) -> int:
    return 10**7


def _tokenize_type(*texts: Value, definition: Array) -> TensorType:
    _require_definition(definition)
    require_strings(*texts)
    require(len(texts) in (1, 2) and all(x.ndim == 1 for x in texts), "expected a vector of texts, or two")
    return TensorType((same_size(texts[0].shape[0], texts[-1].shape[0]),), STRING)


def _text(data: bytes) -> str:
    require(
        len(data) <= MAX_TEXT_BYTES, f"a text has {len(data):,} bytes, and the limit is {MAX_TEXT_BYTES:,}"
    )
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"the text that starts {data[:20]!r} is not UTF-8, at byte {error.start}") from None


def _tokenize(*texts: Array, definition: Array) -> Array:
    require(len(texts[0]) == len(texts[-1]), f"{len(texts[0])} texts can't pair with {len(texts[-1])}")
    inputs: list[Any] = list(map(_text, texts[0]))
    if len(texts) == 2:
        inputs = list(zip(inputs, map(_text, texts[1])))
        fit = all(len(first) * len(second) <= MAX_PAIR_PRODUCT for first, second in inputs)
        require(fit, f"the lengths of a pair of texts may multiply to at most {MAX_PAIR_PRODUCT:,}")
    with _without_panics():
        encodings = loaded(definition).encode_batch(inputs)
    return array_like(texts[0], (np.array([e.ids, e.type_ids], _WORD).T.tobytes() for e in encodings))


# A row of tokens for each text or pair, as the definition says: with its special tokens and its truncation.
tokenize = define(
    "tokenize", _tokenize_type, _tokenize, rows=broadcast_rows, cost=_takes_a_thread, warm_up=loaded
)


def _detokenize_type(ids: Value, *, definition: Array) -> TensorType:
    _require_definition(definition)
    require_integers(ids)
    require(ids.ndim > 0, "ids need an axis of tokens")
    return TensorType(ids.shape[:-1], STRING)


def _detokenize(ids: Array, *, definition: Array) -> Array:
    tokenizer, texts = loaded(definition), np.empty(ids.shape[:-1], STRING)
    for id in np.unique(ids).tolist():
        require(0 <= id < 2**32 and tokenizer.id_to_token(id) is not None, f"there is no token {id}")
    with _without_panics():
        for at in np.ndindex(texts.shape):
            texts[at] = tokenizer.decode(ids[at].tolist()).encode()
    return texts


# The text of the ids along the last axis, without special tokens.
detokenize = define(
    "detokenize", _detokenize_type, _detokenize, rows=rows_of_first, cost=_takes_a_thread, warm_up=loaded
)


def lengths_of(rows: Array) -> Array:
    return np.fromiter((len(row) // _TOKEN_BYTES for row in items_of(rows)), INT64)


def _require_rows(rows: Value) -> None:
    require_strings(rows)
    require(rows.ndim == 1, f"expected a vector of rows of tokens, not {rows.type}")


def _padded(rows: Array, width: int, pad_id: int) -> tuple[Array, Array, Array]:
    mask = np.arange(width) < lengths_of(rows)[:, None]
    ids, types = np.full(mask.shape, pad_id, INT64), np.zeros(mask.shape, INT64)
    ids[mask], types[mask] = np.frombuffer(b"".join(rows), _WORD).reshape(-1, 2).T
    return ids, mask.astype(INT64), types


def _pad_types(rows: Value, *, pad_id: int) -> list[TensorType]:
    _require_rows(rows)
    return [tensor([rows.shape[0], None], INT64)] * 3


def _pad(rows: Array, *, pad_id: int) -> tuple[Array, Array, Array]:
    return _padded(rows, lengths_of(rows).max(initial=0), pad_id)


# The ids, the mask and the types, as long as the longest row.
pad_tokens = define("pad_tokens", _pad_types, _pad, multiple=True)


def _groups_type(rows: Value, *, multiple: int, longest: int, most_tokens: int) -> TensorType:
    _require_rows(rows)
    require(0 < multiple <= 1024 and longest >= 0 and most_tokens > 0, "the sizes of groups must be positive")
    return tensor([rows.shape[0], 2], INT64)


def _groups(rows: Array, *, multiple: int, longest: int, most_tokens: int) -> Array:
    lengths = lengths_of(rows)
    widths = -(-np.maximum(lengths, 1) // multiple) * multiple
    widths = np.maximum(np.minimum(widths, longest), lengths) if longest else widths
    numbers, count = np.empty_like(widths), 0
    for width in np.unique(widths).tolist():
        (members,) = np.nonzero(widths == width)
        numbers[members] = count + np.arange(len(members)) // max(most_tokens // width, 1)
        count = numbers[members[-1]] + 1
    return np.stack([numbers, widths], axis=1)


# Each row's group, counted from 0, and its padded width. That is its length, rounded up to a `multiple` but
# not past `longest` if that isn't 0. A group has one width, and at most `most_tokens` or else one row.
group_tokens = define("group_tokens", _groups_type, _groups)


def _group_types(rows: Value, groups: Value, number: Value, *, pad_id: int) -> list[TensorType]:
    _require_rows(rows)
    require_integers(groups)
    scalar_of(number)
    return [*[tensor([dims.symbol(), dims.symbol()], INT64)] * 3, TensorType((), BOOL)]


def _group(rows: Array, groups: Array, number: Array, *, pad_id: int) -> tuple[Any, ...]:
    if not len(rows):
        # Few models take no rows, so they get one token whose result is then left out.
        return (*_padded(np.array([bytes(_TOKEN_BYTES)], STRING), 1, pad_id), np.False_)
    members = groups[:, 0] == number
    return (*_padded(rows[members], groups[members, 1][0], pad_id), number < groups[:, 0].max())


# The ids, the mask and the types of one group; and whether there is another after it.
tokens_of_group = define("tokens_of_group", _group_types, _group, multiple=True)


def _ungroup_type(pieces: Value, groups: Value) -> TensorType:
    require_integers(groups)
    item = Value(sequence_type(pieces).item)
    if not item.ranked:
        return item.tensor
    require(item.ndim > 0 and groups.ndim == 2, "each piece needs an axis of rows")
    return tensor([groups.shape[0], *(n if isinstance(n, int) else None for n in item.shape[1:])], item.dtype)


def _ungroup(pieces: Sequence[Array], groups: Array) -> Array:
    if not len(groups):
        return pieces[0][:0]
    counts = np.bincount(groups[:, 0]).tolist()
    require(counts == list(map(len, pieces)), "the function must give one row of results for each text")
    require(len({piece.shape[1:] for piece in pieces}) == 1, "the results' sizes differ between groups")
    places = np.argsort(np.argsort(groups[:, 0], kind="stable"))
    return np.concatenate(pieces)[places]


# The groups' results, in the order of their rows.
ungroup = define("ungroup", _ungroup_type, _ungroup)
