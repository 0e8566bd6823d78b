"""Cutting strings into tokens with regular expressions in RE2's syntax."""

from collections.abc import Iterator
from typing import Literal

from asyncflow.ir import Array, TensorType, Value
from asyncflow.ops.registry import define
from asyncflow.ops.rules import require
from asyncflow.ops.strings.regex import after_character, compiled
from asyncflow.ops.strings.text import flattened, items_of, lists_types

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
