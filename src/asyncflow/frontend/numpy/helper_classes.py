"""The traced forms of NumPy's small classes, which its dispatch hooks don't cover."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from asyncflow.frontend.numpy.dispatch import as_strong, product
from asyncflow.frontend.numpy.shapes import broadcast_shapes


class Polynomial:
    """`np.poly1d`, as far as evaluating it goes: NumPy's would drop leading zeros, which are unknown."""

    def __init__(self, coefficients: Any) -> None:
        self._coefficients = np.atleast_1d(as_strong(coefficients))

    def __call__(self, x: Any) -> Any:
        return np.polyval(self._coefficients, x)

    def deriv(self, m: int = 1) -> "Polynomial":
        return Polynomial(np.polyder(self._coefficients, m))


class Broadcast:
    def __init__(self, *arrays: Any) -> None:
        self.shape = broadcast_shapes(*(as_strong(x).shape for x in arrays))
        self.ndim, self.size = len(self.shape), product(self.shape)


def _enumerated(arr: Any) -> Iterator[tuple[tuple[int, ...], Any]]:
    arr = as_strong(arr)
    return ((index, arr[index]) for index in np.ndindex(*arr.shape))


CLASSES: dict[type, Callable[..., Any]] = {
    np.broadcast: Broadcast,
    np.ndenumerate: _enumerated,
    np.poly1d: Polynomial,
}
