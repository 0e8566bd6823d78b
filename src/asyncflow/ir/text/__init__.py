"""The `.aft` text form of a program. Its grammar is in bytecode/text.md."""

from asyncflow.ir.text.parser import parse
from asyncflow.ir.text.printer import text_lines
from asyncflow.ir.text.tokens import decode_text

__all__ = ["decode_text", "parse", "text_lines"]
