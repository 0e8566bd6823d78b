"""Writes LLVM IR, and turns it into code that this process can call."""
