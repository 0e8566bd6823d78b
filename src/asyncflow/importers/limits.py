"""Bounds on the work that a few bytes of a file can ask of an importer."""

# Of one node's results, or the taps of a window.
MAX_COUNT = 2**16


def bounded(count: int, what: str, limit: int = MAX_COUNT) -> int:
    """A number from the file that sizes the importer's own work. A damaged file may hold any."""
    if not 0 <= count <= limit:
        raise ValueError(f"{what} is {count}, and must be from 0 to {limit}")
    return count
