"""Control flow, checks, state, sequences and devices."""
