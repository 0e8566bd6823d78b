"""Compiles runs of ops to native code. LLVM is loaded when the first cluster runs."""
