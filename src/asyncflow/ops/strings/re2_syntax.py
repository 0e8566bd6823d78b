"""Translates RE2's regular expressions to Python's, which reads many of them differently.

In RE2, `\\d`, `\\w`, `\\s` and `\\b` are ASCII, `$` is the very end, flags may be set anywhere, and there
are POSIX and Unicode classes. Invalid bytes in the text are escaped as surrogates, which nothing matches.
"""

import re
import sys
import unicodedata
from functools import cache, lru_cache
from itertools import groupby

Ranges = list[tuple[int, int]]

_SURROGATES = (0xD800, 0xDFFF)
_ASCII_CLASSES = {
    "alnum": "09AZaz", "alpha": "AZaz", "ascii": "\0\x7f", "blank": "\t\t  ", "cntrl": "\0\x1f\x7f\x7f",
    "digit": "09", "graph": "!~", "lower": "az", "print": " ~", "punct": "!/:@[`{~", "space": "\t\r  ",
    "upper": "AZ", "word": "09AZ__az", "xdigit": "09AFaf", "d": "09", "s": "\t\n\f\r  ", "w": "09AZ__az",
}  # fmt: skip
_CONTROLS = {"a": "\a", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_ANCHORS = {r"\A": r"\A", r"\z": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?!(?a:\b))"}

_ESCAPE = r"\\(?:[pPx]\{[^}]*\}|[pP].|x[0-9A-Fa-f]{2}|0[0-7]{0,2}|[1-7][0-7]{1,2}|.)"
_MEMBER = rf"\[:\^?[a-z]+:\]|{_ESCAPE}|[^\\]"
_MEMBERS = re.compile(_MEMBER, re.DOTALL)
_TOKENS = re.compile(
    rf"""(?P<quoted>\\Q(?P<literal>.*?)(?:\\E|\Z))
    |(?P<set>\[(?P<negated>\^?+)(?P<members>(?>{_MEMBER})(?:(?!\])(?>{_MEMBER}))*)\])
    |(?P<flags>\(\?(?P<on>[imsU]*)(?:-(?P<off>[imsU]+))?(?P<opens>[:)]))
    |(?P<group>\((?:\?P?<\w+>|(?!\?)))
    |(?P<repeat>(?P<count>[*+?]|\{{\d+(?:,\d*)?\}})(?P<lazy>\??))
    |(?P<other>{_ESCAPE}|.)""",
    re.DOTALL | re.VERBOSE,
)


@lru_cache(maxsize=256)
def compiled(pattern: bytes) -> re.Pattern[str]:
    """Raises ValueError for a pattern that is invalid, or that needs Unicode's scripts."""
    try:
        return re.compile(_translated(pattern.decode()))
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"can't use the regular expression {pattern!r:.200}: {error}") from None


def _translated(pattern: str) -> str:
    parts: list[str] = []
    scopes: list[set[str]] = [set()]  # The flags of each open group.
    previous = None
    for token in _TOKENS.finditer(pattern):
        flags, kind, text = scopes[-1], token.lastgroup, token[0]
        if kind == "flags":
            changed = (flags | set(token["on"])) - set(token["off"] or "")
            scopes[-1:] = [flags, changed] if token["opens"] == ":" else [changed]
            parts += ["(?:"] * (token["opens"] == ":")
        elif kind == "group":
            scopes.append(flags)
            parts.append("(")
        elif kind == "repeat":
            if previous == "repeat":
                raise ValueError("a repetition is repeated")
            parts.append(token["count"] + "?" * (bool(token["lazy"]) != ("U" in flags)))
        elif kind == "quoted":
            parts += (_cased(re.escape(character), flags) for character in token["literal"])
        elif kind == "set":
            parts.append(_cased(_set(_listed(token["members"]), bool(token["negated"])), flags))
        elif text == ")" and len(scopes) > 1:
            scopes.pop()
            parts.append(")")
        else:
            parts.append(_single(text, flags))
        previous = kind
    return "".join(parts)


def _single(text: str, flags: set[str]) -> str:
    if text in ("(", ")", "[", "\\"):
        raise ValueError(f"'{text}' is unmatched, or starts something that RE2 lacks")
    if text == "|":
        return text
    if text in ("^", "$"):
        return f"(?m:{text})" if "m" in flags else r"(?:\A)" if text == "^" else r"(?:\Z)"
    if text == ".":
        return _set([] if "s" in flags else [(10, 10)], negated=True)
    return _ANCHORS.get(text) or _cased(_set(_member(text), negated=False), flags)


def _cased(atom: str, flags: set[str]) -> str:
    return f"(?i:{atom})" if "i" in flags else atom


def _set(ranges: Ranges, negated: bool) -> str:
    listed = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges + [_SURROGATES] * negated)
    return f"[{'^' * negated}{listed}]" if listed else "(?!)"


def _listed(members: str) -> Ranges:
    tokens, ranges = _MEMBERS.findall(members), []
    while tokens:
        first = _member(tokens.pop(0))
        if len(tokens) > 1 and tokens[0] == "-" and len(first) == 1 and first[0][0] == first[0][1]:
            (_, high), *_ = _member(tokens[1])
            first, tokens = [(first[0][0], high)], tokens[2:]
        ranges += first
    return ranges


def _member(text: str) -> Ranges:
    """The characters that a literal, an escape or a named class stands for."""
    if text.startswith("[:"):
        return _named(text.strip("[:^]"), negated="^" in text)
    letter = text[1:2]
    if letter in ("d", "s", "w", "D", "S", "W"):
        return _named(letter.lower(), negated=letter.isupper())
    if letter in ("p", "P"):
        ranges = _category(text[2:].strip("{^}"))
        return _complement(ranges) if (letter == "P") != ("^" in text) else ranges
    if letter == "x":
        code = int(text[2:].strip("{}"), 16)
    elif letter == "0" or (letter.isdigit() and len(text) > 2):
        code = int(text[1:], 8)
    elif letter.isalnum() and letter not in _CONTROLS:
        raise ValueError(f"'{text}' is not an escape that is supported")
    else:
        code = ord(_CONTROLS.get(letter, text[-1]))
    return [(code, code)]


def _named(name: str, negated: bool) -> Ranges:
    if name not in _ASCII_CLASSES:
        raise ValueError(f"there is no class '{name}'")
    codes = list(map(ord, _ASCII_CLASSES[name]))
    ranges = list(zip(codes[::2], codes[1::2]))
    return _complement(ranges) if negated else ranges


def _complement(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for low, high in sorted([*ranges, _SURROGATES, (sys.maxunicode + 1, 0)]):
        gaps += [(start, low - 1)] * (low > start)
        start = max(start, high + 1)
    return gaps


def _category(name: str) -> Ranges:
    if name == "Any":
        return _complement([])
    ranges = [span for category, span in _categories() if name in (category, category[0])]
    if not ranges:
        raise ValueError(f"the Unicode class '{name}' is not supported; general categories, such as 'L', are")
    return ranges


@cache
def _categories() -> list[tuple[str, tuple[int, int]]]:
    spans, start = [], 0
    for category, run in groupby(map(unicodedata.category, map(chr, range(sys.maxunicode + 1)))):
        stop = start + len(list(run))
        spans += [(category, (start, stop - 1))] * (category not in ("Cn", "Cs"))
        start = stop
    return spans
