"""A cursor over MLIR text."""

import re
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_BLANK = re.compile(r"(?:\s+|//[^\n]*)*")
WORD = re.compile(r"[A-Za-z_][\w$.]*")
STRING = re.compile(r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"')
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_BRACKET_OR_STRING = re.compile(rf'{STRING.pattern}|->|["(\[{{<>}}\])]')


class Malformed(ValueError):
    """The text isn't the MLIR that it should be. The message starts with the line."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def unquoted(literal: str) -> bytes:
    def unescaped(match: re.Match[bytes]) -> bytes:
        code = match[1]
        return bytes([int(code, 16)]) if len(code) == 2 else {b"n": b"\n", b"t": b"\t"}.get(code, code)

    return _ESCAPE.sub(unescaped, literal[1:-1].encode())


class Scanner:
    """Every method skips blanks and comments first."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        self._counted = 0, 1

    @property
    def line(self) -> int:
        self._skip_blanks()
        position, line = self._counted if self._counted[0] <= self.position else (0, 1)
        self._counted = self.position, line + self.text.count("\n", position, self.position)
        return self._counted[1]

    def at_end(self) -> bool:
        self._skip_blanks()
        return self.position == len(self.text)

    def sees(self, literal: str) -> bool:
        self._skip_blanks()
        if literal[-1].isalpha():
            word = WORD.match(self.text, self.position)
            return word is not None and word[0] == literal
        return self.text.startswith(literal, self.position)

    def take(self, literal: str) -> bool:
        found = self.sees(literal)
        self.position += len(literal) * found
        return found

    def expect(self, literal: str) -> None:
        if not self.take(literal):
            raise self.expected(f"'{literal}'")

    def match(self, pattern: re.Pattern[str]) -> str | None:
        self._skip_blanks()
        found = pattern.match(self.text, self.position)
        if found is None:
            return None
        self.position = found.end()
        return found[0]

    def require(self, pattern: re.Pattern[str], what: str) -> str:
        found = self.match(pattern)
        if found is None:
            raise self.expected(what)
        return found

    def name(self) -> str:
        """A bare word, or any text in quotes."""
        return self.match(WORD) or unquoted(self.require(STRING, "a name")).decode("utf-8", "replace")

    def separated(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self.take(","):
            items.append(item())
        return items

    def enclosed(self, opening: str, item: Callable[[], T], closing: str) -> list[T]:
        self.expect(opening)
        items = [] if self.sees(closing) else self.separated(item)
        self.expect(closing)
        return items

    def balanced(self) -> str:
        """The text inside the bracket that opens here."""
        self._skip_blanks()
        start, depth = self.position, 0
        for found in _BRACKET_OR_STRING.finditer(self.text, start):
            if found[0] == '"':
                raise Malformed(self.line, "a string in the bracket that opens here never closes")
            if len(found[0]) == 1:
                depth += 1 if found[0] in "([{<" else -1
                if depth == 0:
                    self.position = found.end()
                    return self.text[start + 1 : found.start()]
        raise Malformed(self.line, "a bracket opens here and never closes")

    def expected(self, what: str) -> Malformed:
        line, rest = self.line, self.text[self.position :][:30].partition("\n")[0]
        return Malformed(line, f"expected {what}, but {f'found {rest!r}' if rest else 'the file ends'}")

    def _skip_blanks(self) -> None:
        blanks = _BLANK.match(self.text, self.position)
        self.position = blanks.end() if blanks else self.position
