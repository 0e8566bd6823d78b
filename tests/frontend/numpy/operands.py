"""The arguments of the cases, by their one-letter names.

a, b: one shape of any rank; c: a mask of that shape. v, w: vectors of length n; u: one of length j.
m, p: n by h; t: n by h by j; s: n by n, positive definite. i: indices below n. k: an int; r: a float.
x, y: n strings. The first array of each pair has one dtype, and the second may have another.
"""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import asyncflow as af

DTYPES = {
    "f": ["float64", "float32"],
    "i": ["int64", "int8", "int16", "int32"],
    "u": ["uint8", "uint16", "uint32", "uint64"],
    "b": ["bool"],
    "c": ["complex128", "complex64"],
    "e": ["float16"],
    "g": [ml_dtypes.bfloat16],
}
AXES = {
    "v": "n",
    "w": "n",
    "u": "j",
    "m": "nh",
    "p": "nh",
    "t": "nhj",
    "s": "nn",
    "i": "j",
    "x": "n",
    "y": "n",
}
NAMES = "abcikmprstuvwxy"
WORDS = ["", "a", "Banana", " a b ", "é", "12", "A\tb", "-7", "ab", "ab "]


def _numbers(rng, shape, dtype, extremes):
    """Small multiples of a quarter, whose sums are exact in any order; and perhaps the hard cases."""
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind == "c":
        array = np.empty(shape, dtype)
        array.real, array.imag = (_numbers(rng, shape, np.dtype(float), False) for _ in range(2))
        return np.where(rng.random(shape) < 0.2 * extremes, dtype.type(np.nan), array)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        usual, hard = rng.integers(max(limits.min, -4), 6, shape), [limits.min, limits.max, limits.max - 1]
    else:
        usual, hard = rng.integers(-12, 13, shape) / 4, [np.nan, np.inf, -np.inf, -0.0]
    chosen = rng.choice(np.array(hard, dtype), shape)
    return np.where(rng.random(shape) < 0.25 * extremes, chosen, np.asarray(usual).astype(dtype))


def make(seed, first, second, sizes, rank, extremes=False):
    """Every argument, and a Spec for it in which all sizes are symbolic."""
    if ml_dtypes.bfloat16 in (first, second):
        second = first  # NumPy has no dtype that it shares with most others.
    rng, axes = np.random.default_rng(seed), {**AXES, **dict.fromkeys("abc", "nhj"[:rank])}
    shapes = {name: tuple(sizes[axis] for axis in own) for name, own in axes.items()}
    values = {
        name: np.asarray(_numbers(rng, shapes[name], np.dtype(second if name in "bwpu" else first), extremes))
        for name in "abvwumpt"
    }
    root = rng.integers(0, 2, shapes["s"])
    values["s"] = (root @ root.T + np.diag(np.arange(sizes["n"]) * 3 + 2)).astype(first)
    values["c"] = np.asarray(rng.random(shapes["c"]) < 0.5)
    values["i"] = rng.integers(-sizes["n"], max(sizes["n"], 1), shapes["i"])
    values["x"], values["y"] = rng.choice(WORDS, (2, sizes["n"]))
    numbers = {"k": int(rng.choice([1, 2, -1, 0, -2, 1])), "r": float(rng.integers(-8, 9) / 4)}
    specs = {name: af.Spec(list(axes[name]), value.dtype) for name, value in values.items()}
    return values | numbers, specs | numbers


def dtypes_of(kinds):
    return [dtype for kind in DTYPES if kind in kinds for dtype in DTYPES[kind]]


def _fortran(array):
    return np.array(array, order="F")


def _strided(array):
    return np.stack([array, array], -1)[..., 0]


def _read_only(array):
    return np.broadcast_to(array, array.shape)


@st.composite
def operands(draw, case):
    dtypes = st.sampled_from(dtypes_of(case.kinds))
    first = draw(dtypes)
    sizes = {axis: draw(st.sampled_from([3, 4, 2, 5, 1, 0])) for axis in "nhj"}
    extremes = case.extremes and draw(st.booleans())
    seed, second, rank = draw(st.integers(0, 2**32)), draw(st.just(first) | dtypes), draw(st.integers(0, 3))
    values, specs = make(seed, first, second, sizes, rank, extremes)
    arranged = draw(st.sampled_from([np.asarray, _fortran, _strided, _read_only]))
    return {name: arranged(x) if isinstance(x, np.ndarray) else x for name, x in values.items()}, specs
