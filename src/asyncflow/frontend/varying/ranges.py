"""A range whose bounds are traced."""

from typing import Any

import numpy as np

from asyncflow.frontend.numpy.calls import ArrayLike
from asyncflow.frontend.numpy.dispatch import as_number, astype, check, dtype_of
from asyncflow.frontend.trace.forwarding import FUNCTIONS
from asyncflow.frontend.trace.tracer import weakened


class TracedRange(ArrayLike):
    """`range(len(x))`. As an index or an array it stays traced; anything else needs its bounds."""

    def __init__(self, bounds: tuple[Any, ...]) -> None:
        self.bounds = bounds

    def as_array(self) -> Any:
        return FUNCTIONS[np.arange](*self.bounds)

    def parts(self) -> tuple[Any, Any, Any]:
        start, stop, step = map(
            as_number, (0, *self.bounds, 1) if len(self.bounds) == 1 else (*self.bounds, 1)[:3]
        )
        check(step != 0, "the step of a range can't be zero")
        return start, stop, step

    def has(self, x: Any) -> Any:
        start, stop, step = self.parts()
        x = astype(x, np.result_type(dtype_of(x), np.int64))
        is_inside = np.where(step > 0, (start <= x) & (x < stop), (stop < x) & (x <= start))
        return weakened(np.any(is_inside & (x % step == start % step)))

    def __getattr__(self, name: str) -> Any:
        return getattr(range(*self.bounds), name)

    def __iter__(self) -> Any:
        return iter(range(*self.bounds))

    def __len__(self) -> int:
        return len(range(*self.bounds))

    def __getitem__(self, key: Any) -> Any:
        return range(*self.bounds)[key]

    def __eq__(self, other: object) -> bool:
        return range(*self.bounds) == other
