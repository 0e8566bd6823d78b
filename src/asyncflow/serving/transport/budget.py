"""The bounds on the memory that a server's requests and replies hold at once, and that one asks for."""

import math
from collections.abc import Sequence

from asyncflow.ir.types import MAX_RANK
from asyncflow.serving.refusals import Code, Refusal, too_large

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


class Allowance:
    """The bytes of tensors that one request may still ask for. A few bytes can stand for a huge tensor."""

    def __init__(self, limit: int) -> None:
        self._limit = self._left = limit

    def spend(self, name: str, shape: Sequence[int], item_bytes: int) -> None:
        if len(shape) > MAX_RANK:
            raise Refusal(f"input {name!r:.80} has more than {MAX_RANK} axes")
        if shape and min(shape) < 0:
            raise Refusal(f"input {name!r:.80} has a negative size in its shape {list(shape)}")
        # An empty tensor is charged for its other axes, which still size the results.
        self._left -= math.prod(size or 1 for size in shape) * item_bytes
        if self._left < 0:
            raise too_large(f"with input {name!r:.80} of shape {list(shape)}, the request", self._limit)
