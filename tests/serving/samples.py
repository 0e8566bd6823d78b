"""The models that the shared daemon serves, and arrays that try each dtype's limits."""

import ml_dtypes
import numpy as np

import asyncflow as af
from asyncflow.ir.dtypes import DTYPES
from tests.serving import kernels
from tests.serving.daemons import adder, put

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
COMMON_DTYPES = ["bool", "string", *INTEGERS, *FLOATS]
ALL_DTYPES = [*COMMON_DTYPES, "complex64", "complex128"]


def sample(name):
    if name == "string":
        return np.array([[b"", "naïve ☃".encode()], [b"a\0", b"null"]], object)
    if name in INTEGERS:
        return np.array([[np.iinfo(name).min, np.iinfo(name).max], [0, 1]], name)
    if name in FLOATS:
        limits = ml_dtypes.finfo(DTYPES[name])
        return np.array([[limits.min, limits.smallest_normal], [0.1, 1 / 3]], DTYPES[name])
    return np.array([[1, 0], [0, 1]], bool) if name == "bool" else np.array([[1 + 2j, -3j], [0.5, 4]], name)


def swap(name):
    return af.function(lambda x: x[:, ::-1]).trace(af.Spec(["n", 2], name))


def fill_repository(folder):
    for name in ALL_DTYPES:
        put(folder, name, 1, swap(name))
    for name, function in kernels.functions().items():
        put(folder, name, 1, function)
    put(folder, "add", 7, adder(7))
    rows = af.Spec(["n", 3], "float32")
    pair = af.function(lambda a, b: {"sum": a + b, "top": np.max(a, axis=1)}).trace(rows, rows)
    put(folder, "pair", 1, {"serving_default": pair, "other": adder(1)})
