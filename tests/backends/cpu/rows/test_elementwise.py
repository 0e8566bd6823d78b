"""Elementwise ops against NumPy, on the values where implementations tend to differ."""

import itertools

import numpy as np
import pytest

from asyncflow import ops
from asyncflow.backends.cpu.rows.arithmetic import OPERATIONS
from tests.backends.cpu.native import Native, check, random, spec, spec_of

DTYPES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float32",
    "float64",
]


def edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [
            0,
            info.smallest_subnormal,
            info.smallest_normal,
            0.3,
            0.5,
            1,
            1.5,
            2.5,
            88.5,
            info.max,
            np.inf,
        ]
        return np.array([np.nan, *sizes, *(-size for size in sizes)], dtype)
    info = np.iinfo(dtype)
    numbers = {info.min, info.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, info.bits - 1, info.bits, info.max}
    return np.array(sorted(number for number in numbers if number >= info.min), dtype)


def applicable(dtype):
    for name, operation in OPERATIONS.items():
        ufunc = getattr(np, name, None)
        if isinstance(ufunc, np.ufunc) and np.dtype(dtype).kind in operation.kinds:
            loop = ufunc.resolve_dtypes((np.dtype(dtype),) * ufunc.nin + (None,))
            if set(loop[:-1]) == {np.dtype(dtype)}:
                yield ufunc


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_ufunc_follows_numpy_on_edge_values(dtype):
    a, b = np.array(list(itertools.product(edge_values(dtype), repeat=2)), dtype).T.copy()
    ufuncs = list(applicable(dtype))
    native = Native(lambda a, b: [u(*(a, b)[: u.nin]) for u in ufuncs], spec_of(a), spec_of(b))
    for ufunc, result in zip(ufuncs, native(a, b), strict=True):
        with np.errstate(all="ignore"):
            wanted = ufunc(*(a, b)[: ufunc.nin])
        assert result.dtype == wanted.dtype
        if OPERATIONS[ufunc.__name__].work < 10 or wanted.dtype.kind != "f":
            np.testing.assert_array_equal(result, wanted, err_msg=ufunc.__name__)
        else:
            info = np.finfo(dtype)
            np.testing.assert_allclose(
                result, wanted, 8 * info.eps, info.smallest_subnormal, err_msg=ufunc.__name__
            )


@pytest.mark.parametrize("dtype", DTYPES)
def test_casts_follow_numpy(dtype):
    x = edge_values(dtype) if np.dtype(dtype).kind != "f" else np.array([0, -0.0, 0.9, -0.9, 1, 100.7], dtype)
    Native(lambda x: [ops.cast(x, dtype=np.dtype(to)) for to in DTYPES], spec_of(x)).check(x, tolerance=0)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_float_out_of_range_becomes_the_integer_that_numpy_gives(dtype):
    check(lambda x: x.astype(dtype), edge_values("float32"))


@pytest.mark.parametrize("exponent", [-1, 0, 0.5, 1, 2, 3, 4, 2.5])
def test_constant_powers(exponent):
    check(lambda x: -np.power(x, np.float32(exponent)), np.array([np.nan, np.inf, 0, -2, 0.3, 7], np.float32))


def test_constants_built_into_a_kernel_keep_their_edge_cases():
    check(lambda x: (np.maximum(0, x), np.minimum(x, np.nan)), edge_values("float32"), tolerance=0)
    check(lambda x: (x // -1, x // 0, x % 7, x // -7, x << 40, x >> 3), edge_values("int32"))


def test_every_length_around_a_vector(target):
    def mixed(x, flags, counts):
        return np.where(flags, np.exp(x), counts.astype(np.float32)), x > 0, counts * 3

    native = Native(mixed, spec("n"), spec("n", dtype="bool"), spec("n", dtype="int64"))
    for length in [*range(35), 63, 64, 65, 4095, 4096, 4097, 50_001]:
        native.check_between_guards(random(length), random(length) > 0.3, random(length, dtype="int64"))


@pytest.mark.parametrize("columns", [1, 2, 3, 7, 8, 9, 15, 16, 17, 33])
def test_fixed_row_lengths_with_broadcasting(target, columns):
    native = Native(lambda x, a, b: x * a + b, spec("n", 2, columns), spec(columns), spec("n", 1, 1))
    assert len(native.kernels) <= 2
    native.check_between_guards(random(5, 2, columns), random(columns), random(5, 1, 1), tolerance=0)


def test_a_product_and_a_sum_are_rounded_separately():
    x = random(1000)
    check(lambda x: x * x + x, x, tolerance=0)


def test_a_run_time_size_of_one_broadcasts_natively():
    native = Native(lambda a, b: a * b + 1, spec(None, None), spec(None, None))
    for left, right in [((3, 4), (3, 4)), ((1, 4), (3, 4)), ((3, 1), (1, 4)), ((1, 1), (0, 4))]:
        native.check(random(*left), random(*right))
    assert native(random(3, 4), random(2, 4)) is None


def test_inputs_of_any_layout():
    native = Native(lambda x, scale: x * scale + 1, spec("m", "n"), spec())
    x = random(6, 10)
    unaligned = np.ndarray(x.shape, x.dtype, b"\0" + x.tobytes(), 1)
    for view in (
        x.T,
        x[::-2, 1::3],
        np.broadcast_to(x[0], (4, 10)),
        unaligned,
        x.view(x.dtype.newbyteorder("=")),
    ):
        np.testing.assert_array_equal(native(view, np.float32(2))[0], view * 2 + 1)


def test_inputs_that_contradict_their_types_are_declined():
    native = Native(lambda a, b: a * b + 1, spec("n", 4), spec("n", 4))
    good = random(3, 4)
    for bad in (
        random(2, 4),
        random(3, 5),
        random(12),
        random(3, 4, dtype="float64"),
        random(3, 4).astype(">f4"),
    ):
        assert native(good, bad) is None


def test_results_are_fresh_arrays():
    table = random(4)
    native = Native(lambda x: (y := np.exp(x), y.reshape(2, 2), x + 0, table * 1), spec(4))
    x = random(4)
    results = [*native(x)[:3], *native(x)[:3]]
    assert all(result.flags.writeable for result in results)
    assert not any(np.shares_memory(a, b) for a in results[:3] for b in [*results[3:], x])
