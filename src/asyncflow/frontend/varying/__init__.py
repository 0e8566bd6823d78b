"""Python's own lists, sets, ranges and objects, where traced values decide their length or identity."""
