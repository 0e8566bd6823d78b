"""Helpers of the kind that a team keeps in a module of its own."""

import contextlib
import functools
import numbers

import numpy
import numpy.linalg as la
from numpy import asarray, newaxis
from numpy.lib.stride_tricks import as_strided

EPSILON = numpy.finfo(float).eps
LUMA = numpy.array([0.299, 0.587, 0.114])


def check_matrix(x, dtype=float):
    x = numpy.atleast_2d(asarray(x, dtype=dtype))
    if x.ndim != 2:
        raise ValueError(f"expected a matrix, not shape {x.shape}")
    assert numpy.issubdtype(x.dtype, numpy.floating), x.dtype
    return numpy.require(x, requirements="C")


def unit(x, axis=-1):
    return x / numpy.maximum(la.norm(x, axis=axis, keepdims=True), EPSILON)


def pairwise(a, b):
    return numpy.sqrt(((a[:, newaxis] - b[newaxis]) ** 2).sum(-1))


def frames(x, width, hop):
    count = 1 + (x.shape[0] - width) // hop
    return as_strided(x, shape=(count, width), strides=(hop * x.strides[0], x.strides[0]))


def pair(value):
    return tuple(value) if hasattr(value, "__len__") else (value, value)


@functools.lru_cache
def gaussian(radius, sigma=1.0):
    taps = numpy.exp(-0.5 * (numpy.arange(-radius, radius + 1) / sigma) ** 2)
    return taps / taps.sum()


@contextlib.contextmanager
def quietly():
    with numpy.errstate(divide="ignore", invalid="ignore"):
        yield


@functools.singledispatch
def magnitude(value):
    return 0.0


@magnitude.register
def _(value: numpy.ndarray):
    return la.norm(value)


@magnitude.register
def _(value: numbers.Real):
    return abs(value)


def on_columns(function):
    @functools.wraps(function)
    def wrapper(x, *args, **kwargs):
        return numpy.column_stack([function(column, *args, **kwargs) for column in x.T])

    return wrapper
