"""The bounds on the memory that all of a server's requests, and all of its replies, hold at once."""

from asyncflow.serving.refusals import Code, Refusal

# Each may add up to this many times the largest one, but no less than the floor.
REQUESTS_AT_ONCE = 8
REPLIES_AT_ONCE = 4
FLOOR_BYTES = 256 * 2**20


class Budget:
    def __init__(self, largest: int, at_once: int) -> None:
        self._free = max(at_once * largest, FLOOR_BYTES)

    def take(self, size: int) -> None:
        if size > self._free:
            raise Refusal("the server holds too many large requests. Try later", Code.UNAVAILABLE)
        self._free -= size

    def give_back(self, size: int) -> None:
        self._free += size
