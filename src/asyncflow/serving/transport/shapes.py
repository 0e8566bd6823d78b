"""The limit on what a request's shapes may describe. A few bytes can stand for a huge tensor."""

import math
from collections.abc import Sequence

from asyncflow.ir.types import MAX_RANK
from asyncflow.serving.refusals import Refusal, too_large


class Allowance:
    """The bytes of tensors that one request may still ask for."""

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
