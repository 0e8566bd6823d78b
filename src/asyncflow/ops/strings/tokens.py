"""Cutting strings into tokens with regular expressions in RE2's syntax."""

import re
from collections.abc import Iterator
from typing import Literal

from asyncflow.ir import Array, TensorType, Value
from asyncflow.ops.registry import define
from asyncflow.ops.rules import require
from asyncflow.ops.strings.re2_syntax import compiled
from asyncflow.ops.strings.text import flattened, items_of, lists_types

Keep = Literal["matches", "gaps"]

# Python takes the first alternative that matches, and as little as a lazy repeat allows.
_MAY_STOP_SHORT = re.compile(rb"\||[*+?}]\?")


def _tokens_types(x: Value, *, patterns: tuple[bytes, ...], keep: Keep, shortest: int) -> list[TensorType]:
    require(patterns, "at least one pattern is needed")
    for pattern in patterns:
        compiled(pattern)
    return lists_types(x)


def _spans(text: str, pattern: bytes, shortest: int) -> Iterator[tuple[int, int]]:
    """The longest match at the earliest place, then the next after it, and so on."""
    expression, at = compiled(pattern), 0
    may_stop_short = _MAY_STOP_SHORT.search(pattern) is not None
    while at < len(text) and (found := expression.search(text, at)):
        start, end = found.span()
        if may_stop_short:
            end = next(
                (far for far in range(len(text), end, -1) if expression.fullmatch(text, start, far)), end
            )
        if end - start >= shortest:
            yield start, end
        at = end if end - start >= max(shortest, 1) else start + 1


def _pieces(text: str, pattern: bytes, keep: Keep, shortest: int) -> list[str]:
    if keep == "matches":
        return [text[start:end] for start, end in _spans(text, pattern, max(shortest, 1))]
    edges = [0, *(edge for span in _spans(text, pattern, 1) for edge in span), len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2]) if end - start >= shortest]


def _tokens(x: Array, *, patterns: tuple[bytes, ...], keep: Keep, shortest: int) -> tuple[Array, Array]:
    def tokens_in(text: bytes) -> list[bytes]:
        tokens = [text.decode()]
        for pattern in patterns:
            tokens = [piece for token in tokens for piece in _pieces(token, pattern, keep, shortest)]
        return [token.encode() for token in tokens]

    return flattened(x, [tokens_in(text) for text in items_of(x)])


# Applies each pattern in turn to UTF-8 text, keeping its matches or the gaps between them, if they have at
# least `shortest` characters. Returns all the tokens, and how many each string has.
text_tokens = define("text_tokens", _tokens_types, _tokens, multiple=True)
