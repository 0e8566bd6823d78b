"""Patterns of ops and their replacements, for graphs from any front end. `rewriter` applies them."""
