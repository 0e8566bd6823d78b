"""The words of the text form, and a cursor over them whose errors give the line and column."""

import bisect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar

from asyncflow.errors import FormatError
from asyncflow.ir.stored import MAX_NESTING

T = TypeVar("T")

WORD = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*+")
_STRING = r'"(?:[^"\\\r\n]++|\\[^\r\n])*+"'
_TOKEN = re.compile(
    rf"""(?:\s++|//[^\r\n]*+)*+ (
        [%\#][A-Za-z0-9_.]++
      | b?{_STRING}
      | nan:0x[0-9a-fA-F]{{16}}
      | {WORD.pattern}
      | [-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)? | -inf
      | [@$](?:{WORD.pattern}|{_STRING})(?:\#[0-9]++)?
      | -> | \.\.\. | \*\* | "[^\r\n]*+ | . | \Z
    )""",
    re.VERBOSE,
)
_WHOLE_STRING = re.compile(f"b?{_STRING}")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_NAMED_ESCAPES = {"\\": "\\", '"': '"', "n": "\n", "r": "\r", "t": "\t"}
_ESCAPED = {character: f"\\{name}" for name, character in _NAMED_ESCAPES.items()}


def decode_text(data: bytes) -> str:
    """A UTF-8 file's text, without its BOM."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        lines = error.object[: error.start].decode().split("\n")
        raise FormatError(
            f"line {len(lines)}, column {len(lines[-1]) + 1}: this is not UTF-8 text. Save the file as UTF-8"
        ) from None


def quoted(text: str | bytes) -> str:
    if isinstance(text, bytes):
        return 'b"' + "".join(_escaped(chr(byte), byte < 128) for byte in text) + '"'
    return '"' + "".join(_escaped(character, True) for character in text) + '"'


def _escaped(character: str, may_be_plain: bool) -> str:
    if character in _ESCAPED:
        return _ESCAPED[character]
    if may_be_plain and character.isprintable():
        return character
    code = ord(character)
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"


def word_or_quoted(name: str) -> str:
    return name if WORD.fullmatch(name) else quoted(name)


def unquoted(token: str) -> str:
    """The characters of a string token. Raises ValueError."""
    if not _WHOLE_STRING.fullmatch(token):
        raise ValueError("this string has no closing quote")
    return _ESCAPE.sub(_unescaped, token[token.index('"') + 1 : -1])


def _unescaped(escape: re.Match[str]) -> str:
    if len(escape[1]) > 1:
        return chr(int(escape[1][1:], 16))
    if escape[1] not in _NAMED_ESCAPES:
        raise ValueError(f"{escape[0]} is not an escape; write a backslash as \\\\")
    return _NAMED_ESCAPES[escape[1]]


class Tokens:
    """Empty tokens stand for the end of the text. Take only a token that you have seen is not one."""

    def __init__(self, text: str) -> None:
        self.text = text.removeprefix("\ufeff")
        self.all: list[str] = [*_TOKEN.findall(self.text), ""]
        self.at = 0
        self.depth = 0
        if not self.text.isascii():
            self._require_plain_spaces()

    def _require_plain_spaces(self) -> None:
        """Web pages and editors swap spaces for others. Between tokens that is harmless, in a string not."""
        gaps = (self.text[match.start() : match.start(1)] for match in _TOKEN.finditer(self.text))
        swapped = {space for gap in gaps for space in gap.partition("//")[0] if not space.isascii()}
        for at, token in enumerate(self.all if swapped else ()):
            if found := swapped.intersection(token):
                raise self.error(
                    f"the file is spaced with U+{ord(min(found)):04X}, so in this string that may stand for "
                    "a plain space. Replace it with one throughout the file",
                    at,
                )

    def peek(self, ahead: int = 0) -> str:
        return self.all[self.at + ahead]

    def take(self) -> str:
        self.at += 1
        return self.all[self.at - 1]

    def accept(self, token: str) -> bool:
        found = self.all[self.at] == token
        self.at += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.expected(f"'{token}'")

    def items(self, opening: str, closing: str, item: Callable[[], T]) -> list[T]:
        """A list in brackets, with commas between the items and optionally after them."""
        if self.depth > 2 * MAX_NESTING + 4:
            raise self.error(f"brackets nest too deeply: the limit is {MAX_NESTING}")
        self.expect(opening)
        self.depth += 1
        found = []
        while not self.accept(closing):
            found.append(item())
            if not self.accept(",") and self.peek() != closing:
                raise self.expected(f"',' or '{closing}'")
        self.depth -= 1
        return found

    def string(self) -> str:
        if not self.peek().startswith('"'):
            raise self.expected("a string")
        try:
            return unquoted(self.take())
        except (ValueError, OverflowError) as error:
            raise self.error(str(error), self.at - 1) from None

    def name(self, what: str = "a name") -> str:
        if self.peek().startswith('"'):
            return self.string()
        if not WORD.fullmatch(self.peek()):
            raise self.expected(what)
        return self.take()

    @contextmanager
    def blame(self) -> Iterator[None]:
        """Puts a bad value down to the token that is next now."""
        at = self.at
        try:
            yield
        except (ValueError, OverflowError) as error:
            raise self.error(str(error), at) from None

    def expected(self, what: str) -> FormatError:
        found = f"{self.peek()[:40]!r}" if self.peek() else "the end of the text"
        return self.error(f"expected {what}, found {found}")

    def error(self, reason: str, at: int | None = None) -> FormatError:
        return FormatError(f"{self.place(self.at if at is None else at)}: {reason}")

    def place(self, at: int) -> str:
        offset = self._offsets[min(at, len(self._offsets) - 1)]
        line = bisect.bisect_right(self._line_starts, offset)
        return f"line {line}, column {offset - self._line_starts[line - 1] + 1}"

    @cached_property
    def _offsets(self) -> list[int]:
        return [match.start(1) for match in _TOKEN.finditer(self.text)]

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer(r"\r\n?|\n", self.text))]
