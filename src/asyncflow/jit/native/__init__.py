"""What stands between generated code and the machine: LLVM, the cache, the thread pool."""
