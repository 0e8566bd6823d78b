"""Numbers written as text, with a decimal point or a decimal comma."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import cache

from asyncflow.batch.outcomes import BadValue, InDoubt

ENOUGH_VOTES = 500
_WORDS = {"true": "1", "false": "0"}
_SPECIAL = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE)
# Either 1234 or 1.234, and nothing in it says which.
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
_OTHER_MARK = {".": ",", ",": "."}


@cache
def _number_with(mark: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?P<group>[{_OTHER_MARK[mark]} '’])[0-9]{{3}}(?:(?P=group)[0-9]{{3}})*"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class Numerals:
    """How a file writes numbers. With no `mark`, each number must speak for itself."""

    mark: str | None = "."
    # The user gave the mark, or the file's numbers agree on it, so the other one separates thousands.
    is_sure: bool = False
    # "dmy" or "mdy", for the dates that feed numbers. With neither, each must speak for itself too.
    date_order: str | None = None

    @staticmethod
    def judged_from(cells: Iterable[str]) -> Numerals:
        votes: Counter[str] = Counter()
        for cell in cells:
            if ("." in cell or "," in cell) and len(marks := _possible_marks(_tidied(cell))) == 1:
                votes[marks[0]] += 1
                if votes[marks[0]] == ENOUGH_VOTES:
                    break
        if votes["."] == votes[","]:
            return Numerals(None)
        return Numerals(votes.most_common(1)[0][0], is_sure=len(votes) == 1)

    @staticmethod
    def judged_from_columns(columns: Iterable[Sequence[str]]) -> Numerals:
        """By those that hold nothing but numbers, and only if they agree."""
        numeric = (cells for cells in columns if all(is_numeral(cell) for cell in cells if cell.strip()))
        numerals = Numerals.judged_from(cell for cells in numeric for cell in cells)
        return numerals if numerals.is_sure else Numerals(None)

    def parse(self, cell: str) -> Decimal:
        text = _tidied(cell)
        text = _WORDS.get(text.lower(), text)
        if not text:
            raise BadValue("is empty")
        if _SPECIAL.fullmatch(text):
            return Decimal(text)
        either = _EITHER.fullmatch(text)
        if either and not self.is_sure and either[1] != self.mark:
            raise InDoubt(
                f"has {cell!r}, whose '{either[1]}' may separate decimals or thousands. "
                "Give the decimal mark: --decimal . or --decimal ,"
            )
        marks = _possible_marks(text)
        if not marks:
            raise BadValue(f"has {cell!r:.60}, which is not a number")
        mark = self.mark or marks[0]
        if mark not in marks:
            raise BadValue(f"has {cell!r:.60}, but the decimal mark is taken to be '{mark}' (see --decimal)")
        try:
            return Decimal(re.sub(f"[{_OTHER_MARK[mark]} '’]", "", text).replace(mark, "."))
        except InvalidOperation:
            raise BadValue(f"has {cell!r:.60}, whose exponent is out of range") from None


def is_numeral(cell: str) -> bool:
    return cell.isdecimal() or bool(_possible_marks(_tidied(cell)))


def _possible_marks(text: str) -> list[str]:
    return [mark for mark in ".," if _number_with(mark).fullmatch(text)]


def _tidied(cell: str) -> str:
    """With ASCII for full-width characters, no-break spaces and the minus sign. A power stays a power."""
    if cell.isascii():
        return cell.strip()
    wide = (unicodedata.decomposition(each).startswith(("<wide>", "<noBreak>")) for each in cell)
    narrowed = (unicodedata.normalize("NFKC", each) if is_wide else each for each, is_wide in zip(cell, wide))
    return "".join(narrowed).replace("−", "-").replace("\u2009", " ").strip()
