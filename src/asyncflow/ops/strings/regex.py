"""Matching and replacing with regular expressions in RE2's syntax."""

import re
from collections.abc import Callable

from asyncflow.ir import BOOL, Array, TensorType, Value
from asyncflow.ops.registry import define
from asyncflow.ops.rules import require
from asyncflow.ops.strings.re2_syntax import compiled
from asyncflow.ops.strings.text import array_like, items_of, require_strings, text_type

_ESCAPED = ("utf-8", "surrogateescape")


def _match_type(x: Value, pattern: Value) -> TensorType:
    require_strings(pattern)
    return text_type(x, BOOL)


def _match(x: Array, pattern: Array) -> Array:
    matches = compiled(*items_of(pattern)).fullmatch
    return array_like(x, (matches(text.decode(*_ESCAPED)) is not None for text in items_of(x)), BOOL)


# Whether the whole of each string matches.
regex_match = define("regex_match", _match_type, _match, rows=lambda op, index, axis: None if index else axis)


def _replace_type(x: Value, pattern: Value, rewrite: Value, *, every: bool) -> TensorType:
    require_strings(pattern, rewrite)
    return text_type(x)


def _rewriter(rewrite: str, groups: int) -> Callable[[re.Match[str]], str]:
    pieces = re.split(r"\\(.?)", rewrite, flags=re.DOTALL)
    if len(pieces) == 1:
        return lambda found: rewrite
    for escape in pieces[1::2]:
        fits = escape == "\\" or (escape.isdecimal() and int(escape) <= groups)
        require(fits, f"'\\{escape}' in a replacement is neither a backslash nor one of {groups} groups")
    return lambda found: "".join(
        found[int(piece)] or "" if at % 2 and piece != "\\" else piece for at, piece in enumerate(pieces)
    )


def _replaced(
    text: str, pattern: re.Pattern[str], rewritten: Callable[[re.Match[str]], str], every: bool
) -> str:
    """Unlike Python, RE2 skips an empty match right after another match."""
    parts: list[str] = []
    done = start = 0
    while start <= len(text) and (found := pattern.search(text, start)):
        if parts and found.end() == done:
            start += 1
            continue
        parts += text[done : found.start()], rewritten(found)
        done = start = found.end()
        if not every:
            break
    return "".join(parts) + text[done:]


def _replace(x: Array, pattern: Array, rewrite: Array, *, every: bool) -> Array:
    expression, (template,) = compiled(*items_of(pattern)), items_of(rewrite)
    rewritten = _rewriter(template.decode(*_ESCAPED), expression.groups)
    texts = (_replaced(text.decode(*_ESCAPED), expression, rewritten, every) for text in items_of(x))
    return array_like(x, (text.encode(*_ESCAPED) for text in texts))


# Replaces the first match, or every one. In `rewrite`, \0 is the match and \1 to \9 are its groups.
regex_replace = define(
    "regex_replace", _replace_type, _replace, rows=lambda op, index, axis: None if index else axis
)
