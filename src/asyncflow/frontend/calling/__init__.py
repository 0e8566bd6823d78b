"""From a call's arguments to the trace that fits them."""
