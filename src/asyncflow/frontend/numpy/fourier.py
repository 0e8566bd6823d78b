"""`np.fft`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.dispatch import (
    as_inexact,
    as_number,
    astype,
    axes_in,
    implements,
    larger,
    one_of,
)
from asyncflow.frontend.numpy.shapes import moveaxis, roll
from asyncflow.frontend.trace.tracer import as_operand
from asyncflow.ops.maths import signals


def _signal(a: Any, length: Any, axis: int, least: Any) -> Any:
    """`a` with `axis` last, cut or padded to `length`, in a dtype at least as wide as `least`."""
    x = as_inexact(a)
    x = moveaxis(astype(x, np.promote_types(x.dtype, least)), axis, -1)
    if length is None or (length == x.shape[-1]) is True:
        return x
    length = as_number(length)
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, larger(length - x.shape[-1], 0))])
    return ops.ensure_shape(padded[..., :length], *x.shape[:-1], length)


def _scaled(x: Any, length: Any, axis: int, norm: str | None, inverse: bool) -> Any:
    one_of("norm", norm, None, "backward", "ortho", "forward")
    if norm in ("ortho", "forward"):
        count = astype(length, np.finfo(x.dtype).dtype)
        factor = np.sqrt(count) if norm == "ortho" else count
        x = x * (factor if inverse else 1 / factor)
    return moveaxis(x, -1, axis)


def _complex_transform(inverse: bool) -> Callable[..., Any]:
    def transform(a: Any, n: Any = None, axis: int = -1, norm: str | None = None) -> Any:
        x = _signal(a, n, axis, np.complex64)
        return _scaled(signals.fft(x, inverse=inverse), x.shape[-1], axis, norm, inverse)

    return transform


fft = implements(np.fft.fft)(_complex_transform(inverse=False))
ifft = implements(np.fft.ifft)(_complex_transform(inverse=True))


@implements(np.fft.rfft)
def rfft(a: Any, n: Any = None, axis: int = -1, norm: str | None = None) -> Any:
    x = _signal(a, n, axis, np.float32)
    return _scaled(signals.rfft(x), x.shape[-1], axis, norm, inverse=False)


@implements(np.fft.irfft)
def irfft(a: Any, n: Any = None, axis: int = -1, norm: str | None = None) -> Any:
    a = as_inexact(a)
    length = larger(2 * (a.shape[axis] - 1), 0) if n is None else as_number(n)
    x = _signal(a, None if n is None else length // 2 + 1, axis, np.complex64)
    result = _scaled(signals.irfft(x, length), length, axis, norm, inverse=True)
    return astype(result, a.real.dtype)


def _swapped(norm: str | None) -> str | None:
    return {None: "forward", "backward": "forward", "forward": "backward"}.get(norm, norm)


implements(np.fft.hfft)(lambda a, n=None, axis=-1, norm=None: irfft(np.conjugate(a), n, axis, _swapped(norm)))
implements(np.fft.ihfft)(lambda a, n=None, axis=-1, norm=None: np.conjugate(rfft(a, n, axis, _swapped(norm))))


def _several_axes(last: Callable[..., Any], others: Callable[..., Any], default: Any) -> Callable[..., Any]:
    def transform(a: Any, s: Any = None, axes: Any = default, norm: str | None = None) -> Any:
        a = as_operand(a)
        axes = range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes
        lengths = [None] * len(axes) if s is None else s
        steps = [
            (others, a.shape[at] if (n == -1) is True else n, at) for n, at in zip(lengths, axes, strict=True)
        ]
        steps[-1:] = [(last, *step[1:]) for step in steps[-1:]]
        for function, length, axis in steps if last is irfft else steps[::-1]:
            a = function(a, length, axis, norm)
        return a

    return transform


for _name, _last, _others in [
    ("fft", fft, fft),
    ("ifft", ifft, ifft),
    ("rfft", rfft, fft),
    ("irfft", irfft, ifft),
]:
    implements(getattr(np.fft, f"{_name}2"))(_several_axes(_last, _others, (-2, -1)))
    implements(getattr(np.fft, f"{_name}n"))(_several_axes(_last, _others, None))


def _shift(sign: int) -> Callable[..., Any]:
    def shift(x: Any, axes: Any = None) -> Any:
        x = as_operand(x)
        for axis in axes_in(x, axes):
            x = roll(x, sign * (x.shape[axis] // 2), axis)
        return x

    return shift


implements(np.fft.fftshift)(_shift(1))
implements(np.fft.ifftshift)(_shift(-1))


@implements(np.fft.fftfreq)
def fftfreq(n: Any, d: Any = 1.0) -> Any:
    steps = ops.iota(n)
    return np.where(steps > (n - 1) // 2, steps - n, steps) * (1.0 / (n * d))


implements(np.fft.rfftfreq)(lambda n, d=1.0: ops.iota(n // 2 + 1) * (1.0 / (n * d)))
