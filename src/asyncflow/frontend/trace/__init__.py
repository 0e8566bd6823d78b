"""Records what a Python function does with stand-ins for its arrays."""
