"""The bound on the memory that all of a server's requests hold at once."""

from asyncflow.serving.refusals import Code, Refusal

# Bodies and input tensors may add up to this many times the largest request, but no less than the floor.
REQUESTS_AT_ONCE = 8
FLOOR_BYTES = 256 * 2**20


class Budget:
    def __init__(self, max_request_bytes: int) -> None:
        self._free = max(REQUESTS_AT_ONCE * max_request_bytes, FLOOR_BYTES)

    def take(self, size: int) -> None:
        if size > self._free:
            raise Refusal("the server holds too many large requests. Try later", Code.UNAVAILABLE)
        self._free -= size

    def give_back(self, size: int) -> None:
        self._free += size
