"""What a call waits for: event loops, limits and users' Python kernels."""
