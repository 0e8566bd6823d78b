"""Matching, replacing and tokenising with RE2, whose time is linear in the text whatever the pattern."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, Literal

from asyncflow.ir import BOOL, Array, TensorType, Value
from asyncflow.ops.registry import define
from asyncflow.ops.rules import require, rows_of_first
from asyncflow.ops.strings.text import (
    array_like,
    flattened,
    items_of,
    lists_types,
    require_strings,
    text_type,
)


@lru_cache(maxsize=256)
def compiled(pattern: bytes, longest: bool = False) -> Any:
    """An expression over UTF-8 bytes. `longest` prefers the longest match to the first alternative."""
    import re2  # Few programs need it, and it takes time to import.

    options = re2.Options()
    options.longest_match, options.log_errors = longest, False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(f"can't use the regular expression {pattern!r:.200}: {error!s:.200}") from None


def after_character(text: bytes, at: int) -> int:
    """Where the next character starts. A byte that is not UTF-8 counts as one."""
    first = text[at : at + 4].decode("utf-8", "surrogateescape")[:1]
    return at + (len(first.encode("utf-8", "surrogateescape")) or 1)


def _match_type(x: Value, pattern: Value) -> TensorType:
    require_strings(pattern)
    return text_type(x, BOOL)


def _match(x: Array, pattern: Array) -> Array:
    matches = compiled(*items_of(pattern)).fullmatch
    return array_like(x, (matches(text) is not None for text in items_of(x)), BOOL)


# Whether the whole of each string matches.
regex_match = define("regex_match", _match_type, _match, rows=rows_of_first)


def _replace_type(x: Value, pattern: Value, rewrite: Value, *, every: bool) -> TensorType:
    require_strings(pattern, rewrite)
    return text_type(x)


def _rewriter(rewrite: bytes, groups: int) -> Callable[[Any], bytes]:
    pieces = re.split(rb"\\(.?)", rewrite, flags=re.DOTALL)
    if len(pieces) == 1:
        return lambda found: rewrite
    for escape in pieces[1::2]:
        fits = escape == b"\\" or (escape.isdigit() and int(escape) <= groups)
        shown = escape.decode(errors="replace")
        require(fits, f"'\\{shown}' in a replacement is neither a backslash nor one of {groups} groups")
    return lambda found: b"".join(
        found[int(piece)] or b"" if at % 2 and piece != b"\\" else piece for at, piece in enumerate(pieces)
    )


def _matches(text: bytes, expression: Any) -> Iterator[Any]:
    """Those that RE2 replaces. Unlike `finditer`, it skips an empty one right after another."""
    start, last_end = 0, None
    while start <= len(text):
        for found in expression.finditer(text, start):
            first, end = found.span()
            if end != last_end:
                yield found
            last_end = end
            if first == end:
                # `finditer` would go on from the middle of a character.
                start = after_character(text, end)
                break
        else:
            return


def _replace(x: Array, pattern: Array, rewrite: Array, *, every: bool) -> Array:
    expression, (template,) = compiled(*items_of(pattern)), items_of(rewrite)
    rewritten = _rewriter(template, expression.groups)

    def replaced(text: bytes) -> bytes:
        parts: list[bytes] = []
        done = 0
        for found in islice(_matches(text, expression), None if every else 1):
            start, end = found.span()
            parts += text[done:start], rewritten(found)
            done = end
        return b"".join([*parts, text[done:]])

    return array_like(x, map(replaced, items_of(x)))


# Replaces the first match, or every one. In `rewrite`, \0 is the match and \1 to \9 are its groups.
regex_replace = define("regex_replace", _replace_type, _replace, rows=rows_of_first)


Keep = Literal["matches", "gaps"]


def _tokens_types(x: Value, *, patterns: tuple[bytes, ...], keep: Keep, shortest: int) -> list[TensorType]:
    require(patterns, "at least one pattern is needed")
    for pattern in patterns:
        compiled(pattern, longest=True)
    return lists_types(x)


def _spans(text: bytes, pattern: bytes, shortest: int) -> Iterator[tuple[int, int]]:
    """The longest match at the earliest place, then the next after it, and so on."""
    expression, at = compiled(pattern, longest=True), 0
    while at < len(text):
        for found in expression.finditer(text, at):
            start, end = found.span()
            if _length(text[start:end]) < shortest:
                at = after_character(text, start)
                break
            yield start, end
        else:
            return


def _length(text: bytes) -> int:
    return len(text.decode())


def _pieces(text: bytes, pattern: bytes, keep: Keep, shortest: int) -> list[bytes]:
    if keep == "matches":
        return [text[start:end] for start, end in _spans(text, pattern, max(shortest, 1))]
    edges = [0, *(edge for span in _spans(text, pattern, 1) for edge in span), len(text)]
    gaps = (text[start:end] for start, end in zip(edges[::2], edges[1::2]))
    return [gap for gap in gaps if _length(gap) >= shortest]


def _tokens(x: Array, *, patterns: tuple[bytes, ...], keep: Keep, shortest: int) -> tuple[Array, Array]:
    def tokens_in(text: bytes) -> list[bytes]:
        text.decode()  # It is an error for text not to be UTF-8, even outside the tokens.
        tokens = [text]
        for pattern in patterns:
            tokens = [piece for token in tokens for piece in _pieces(token, pattern, keep, shortest)]
        return tokens

    return flattened(x, [tokens_in(text) for text in items_of(x)])


# Applies each pattern in turn to UTF-8 text, keeping its matches or the gaps between them, if they have at
# least `shortest` characters. Returns all the tokens, and how many each string has.
text_tokens = define("text_tokens", _tokens_types, _tokens, multiple=True)
