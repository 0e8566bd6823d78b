"""Ops on strings, and counts of n-grams."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.errors import UnsupportedError
from asyncflow.importers.common import layers
from asyncflow.importers.common.arrays import positions, true_positions
from asyncflow.importers.common.folding import untraced
from asyncflow.importers.common.limits import spend_bytes, spend_steps
from asyncflow.importers.common.operands import astype
from asyncflow.importers.onnx.converters.ml.scores import strings_or_ints
from asyncflow.importers.onnx.registry import MICROSOFT, chosen, converts
from asyncflow.importers.onnx.values import filled, looked_up, part
from asyncflow.ir import INT64, STRING, Array
from asyncflow.ir.dtypes import FLOAT32, as_array
from asyncflow.ops.arrays.indexing import END
from asyncflow.ops.rules import require
from asyncflow.ops.strings import text
from asyncflow.ops.strings.hashing import murmur3
from asyncflow.ops.strings.regex import regex_match, text_tokens

# Each pair of an n-gram's length and its skip is a few ops in the graph.
MAX_NGRAM_PASSES = 1024
_START_MARK, _END_MARK = b"\x02", b"\x03"


def _padded_lists(items: Any, counts: Any, pad: bytes, marks: bool = False) -> Any:
    """A new last axis, which holds each string's items and is as long as the most that any has."""
    flat = ops.reshape(counts, -1)
    starts = ops.reshape(ops.cumsum(flat, axis=0) - flat, *counts.shape, 1)
    longest = layers.longest(flat)
    places, counts = (
        ops.iota(longest + 2 * marks * (longest > 0)) - marks,
        ops.expand_dims(counts, axes=(-1,)),
    )
    picks = np.where(places < counts, starts + places, -1)
    if marks:
        picks = np.where(places < 0, -3, np.where(places == counts, -2, picks))
    return ops.take(
        ops.concatenate(items, as_array(np.array([_START_MARK, _END_MARK, pad], STRING)), axis=0),
        picks,
        axis=0,
    )


@converts("RegexFullMatch")
def full_match(x: Any, *, pattern: str) -> Any:
    return regex_match(x, pattern)


@converts("StringSplit")
def split(x: Any, *, delimiter: str = "", maxsplit: int = -1) -> Any:
    items, counts = text.text_split(x if delimiter else text.text_trim(x), delimiter, limit=maxsplit)
    lists = _padded_lists(items, counts, b"")
    if delimiter:
        return lists, counts
    # Splitting at white space leaves no empty words.
    counts = ops.reduce_sum(astype(lists != b"", INT64), axes=(-1,), keepdims=False)
    return part(lists, 0, layers.longest(ops.reshape(counts, -1))), counts


@converts("Tokenizer", domain=MICROSOFT)
def tokenise(
    x: Any,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: tuple[str, ...] = (),
    tokenexp: str = "",
) -> Any:
    require(separators or tokenexp, "it needs separators or a tokenexp")
    is_by_character = separators == ("",) or (not separators and tokenexp == ".")
    patterns = tuple(as_array(np.array(["(?s:.)"] if is_by_character else separators or [tokenexp], STRING)))
    keep = "gaps" if separators and not is_by_character else "matches"
    items, counts = text_tokens(x, patterns=patterns, keep=keep, shortest=max(mincharnum, 1))
    return _padded_lists(items, counts, as_array(pad_value).item(), bool(mark))


@converts("MurmurHash3", domain=MICROSOFT)
def hashed(x: Any, *, positive: int = 1, seed: int = 0) -> Any:
    return astype(murmur3(x, seed=seed), np.uint32 if positive else np.int32)


def _in_case(x: Any, upper: bool) -> Any:
    return text.text_case(x, upper=upper, unit="character")


@converts("StringNormalizer")
def normalise(
    x: Any,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Any = (),
) -> Any:
    upper = chosen({"NONE": None, "LOWER": False, "UPPER": True}, case_change_action, "case_change_action")
    if stopwords:
        words, listed = ops.reshape(x, x.shape[-1]), as_array(np.array(stopwords, STRING))
        seen = words if is_case_sensitive else _in_case(words, False)
        with untraced():
            listed = listed if is_case_sensitive else _in_case(listed, False)
        kept = true_positions(looked_up(seen, listed, np.zeros(len(listed), bool), True))
        # With every word gone, one empty string stands in.
        words = ops.pad(
            ops.take(words, kept, axis=0), b"", 0, np.maximum(1 - kept.shape[0], 0), mode="constant"
        )
        x = words if x.ndim == 1 else ops.expand_dims(words, axes=(0,))
    return x if upper is None else _in_case(x, upper)


class _Trie:
    """The pool's n-grams. State 0 is the start, and state -1 is a run that begins none of them."""

    def __init__(
        self, pool: Array, starts: tuple[int, ...], columns: tuple[int, ...], spare_column: int
    ) -> None:
        self.words, numbered = np.unique(pool, return_inverse=True)
        self.edges: dict[int, int] = {}
        ends, listed = {}, iter(columns)
        for length, (start, stop) in enumerate(zip(starts, [*starts[1:], len(pool)]), 1):
            spend_steps(0, len(numbered[start:stop]))
            for ngram in numbered[start:stop].reshape(-1, length).tolist():
                state = 0
                for word in ngram:
                    state = self.edges.setdefault(self.key(state, word), len(self.edges) + 1)
                ends[state] = next(listed, spare_column)
        self.columns = np.full(len(self.edges) + 2, spare_column)
        self.columns[list(ends)] = list(ends.values())

    def key(self, state: Any, word: Any) -> Any:
        return state * (len(self.words) + 1) + word


@converts("TfIdfVectorizer")
def count_ngrams(
    x: Any,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: tuple[int, ...],
    ngram_indexes: tuple[int, ...],
    pool_int64s: Any = (),
    pool_strings: Any = (),
    weights: tuple[float, ...] = (),
) -> Any:
    width, longest = max(ngram_indexes) + 1, min(max_gram_length, len(ngram_counts))
    skips = max_skip_count + 1 if longest > 1 else 1
    if skips * longest > MAX_NGRAM_PASSES:
        raise UnsupportedError(f"the n-gram lengths times the skips may be at most {MAX_NGRAM_PASSES}")
    require(min(ngram_indexes) >= 0, "ngram_indexes can't be negative")
    trie = _Trie(strings_or_ints(pool_strings, pool_int64s, "pool"), ngram_counts, ngram_indexes, width)
    rows = ops.expand_dims(x, axes=(0,)) if x.ndim == 1 else x
    words = looked_up(rows, trie.words, np.arange(len(trie.words)), len(trie.words))
    edges = np.array(list(trie.edges), INT64), np.array(list(trie.edges.values()), INT64)

    firsts = looked_up(words, *edges, -1)
    found = [firsts if min_gram_length <= 1 else part(firsts, 0, 0)]
    for step in range(1, skips + 1):
        states = firsts
        for length in range(2, longest + 1):
            following = part(words, (length - 1) * step, END)
            states = looked_up(trie.key(part(states, 0, following.shape[1]), following), *edges, -1)
            found += [states] * (length >= min_gram_length)
    columns = ops.take(trie.columns, ops.concatenate(*found, axis=1), axis=0)
    zeros = filled(0, FLOAT32, [rows.shape[0], width + 1])
    counts = ops.scatter(zeros, np.float32(1), positions(rows.shape[0], 0, 2), columns, combine="add")
    counts = part(counts, 0, width)

    is_capped, is_weighted = chosen({"TF": (0, 0), "IDF": (1, 1), "TFIDF": (0, 1)}, mode, "mode")
    counts = np.minimum(counts, 1) if is_capped else counts
    if is_weighted and weights:
        # The weights are in the pool's order, not the columns'.
        require(len(weights) == len(ngram_indexes), "it needs a weight for each n-gram")
        spend_bytes(4 * width, "the weights of its columns")
        by_column = np.zeros(width, np.float32)
        by_column[list(ngram_indexes)] = weights
        counts = counts * by_column
    return ops.squeeze(counts, axes=(0,)) if x.ndim == 1 else counts
