"""Saving, loading, verifying and fingerprinting programs. The format is specified in bytecode/README.md."""

from asyncflow.bytecode.digest import fingerprint
from asyncflow.bytecode.files import decode, encode, from_text, read, to_text, write

__all__ = ["decode", "encode", "fingerprint", "from_text", "read", "to_text", "write"]
