"""Which encoding a text file is in."""

import codecs
import re
from typing import IO

from asyncflow.errors import Error

BLOCK_BYTES = 1 << 20
# UTF-32's come first, because one of them begins like UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_OTHER_FILES = {b"PK\x03\x04": "a zip archive or an Excel workbook", b"\xd0\xcf\x11\xe0": "an Excel workbook"}

# What other code pages look like when they are read as Windows-1252.
_NOT_WESTERN = re.compile(
    r"""[\ufffd\x00]                             # A byte that it doesn't define.
    | [À-ÿ]{3} | [^\x00-\x7f]{4}                 # A word in another script.
    | [ƒˆ˜†‡¤¦¨¯¸]                               # Signs that nobody types.
    | [a-zß-ÿ] [À-ÖØ-ÞŠŒŽŸ]                      # A capital in the middle of a word.
    | [^\W\d] [‚„‰‹›¡¢£¥§©ª¬±³¶¹¼½¾¿] [^\W\d]    # A sign in the middle of a word.
    """,
    re.VERBOSE,
)


def detect_encoding(stream: IO[bytes], stated: str | None) -> tuple[str, int]:
    """The encoding, and the length of the byte-order mark. A mark overrules what is stated.

    Where nothing else fits, the answer is UTF-8, and each row that isn't UTF-8 is a bad row.
    """
    head = stream.read(64)
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding, len(mark)
    if head[:4] in _OTHER_FILES:
        raise Error(f"it is {_OTHER_FILES[head[:4]]}, not text. Save or unpack it as CSV")
    if stated is not None:
        return _without_mark(stated, head), 0
    if 4 * head.count(0) > len(head):
        return _without_mark("utf-32" if b"\0\0\0" in head else "utf-16", head), 0
    stream.seek(0)
    return "cp1252" if _is_windows_1252(stream) else "utf-8", 0


def _without_mark(encoding: str, head: bytes) -> str:
    """Reading may start in the middle of a file, so the codec must not look for a mark."""
    try:
        "".encode(encoding)
        name = codecs.lookup(encoding).name
    except LookupError:
        raise Error(f"there is no encoding {encoding!r}. Try utf-8, cp1251 or shift_jis") from None
    if name in ("utf-16", "utf-32"):
        return f"{name}-be" if head[:1] == b"\0" else f"{name}-le"
    return name.removesuffix("-sig")


def _is_windows_1252(stream: IO[bytes]) -> bool:
    """The whole file counts, because its first accent may be on its last line."""
    valid = invalid = 0
    while block := stream.read(BLOCK_BYTES) + stream.readline(BLOCK_BYTES):
        if block.isascii():
            continue
        text = block.decode("utf-8", "ignore")
        valid += len(text) - len(text.encode("ascii", "ignore"))
        stray = len(block) - len(text.encode())
        if stray and _NOT_WESTERN.search(block.decode("cp1252", "replace")):
            return False
        invalid += stray
    # Windows-1252 is valid UTF-8 only by rare accident.
    return invalid > 100 * valid
