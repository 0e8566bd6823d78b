"""Results that stay on a device, and DLPack."""

import pickle

import numpy as np
import pyarrow
import pytest

import asyncflow as af

X = np.arange(6.0).reshape(2, 3)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_a_kept_result_goes_into_any_other_function(device, second_device):
    kept, text = af.function(lambda x: (x * 2, af.constant("a")), device=device, keep_on_device=True)(X)
    assert (type(kept), kept.device, kept.shape, kept.dtype) == (af.DeviceArray, device, (2, 3), np.float64)
    assert type(text) is np.ndarray
    np.testing.assert_array_equal(np.asarray(kept), X * 2)
    for where in device, second_device, "cpu":
        f = af.function(lambda x, y: x + y * x.shape[0], device=where)
        np.testing.assert_array_equal(f(kept, X), X * 4)
        np.testing.assert_array_equal(f(X, kept), X * 5)
        np.testing.assert_array_equal(f(X, X), X * 3)


def test_a_kept_argument_is_not_copied(device):
    f = af.function(lambda x: x + 1, device=device, keep_on_device=True)
    kept = f(X)
    with af.profile() as profile:
        again = f(kept)
    assert "load" not in profile.summary()
    np.testing.assert_array_equal(again, X + 2)


def test_a_kept_argument_is_checked_like_any_other():
    kept = af.function(lambda x: x + 1, device="stream:0", keep_on_device=True)(X)
    f = af.function(lambda x: x).trace(af.Spec([3], "float64"))
    with pytest.raises(af.SignatureError, match=r"not float64\[2, 3\]"):
        pickle.loads(pickle.dumps(f))(kept)
    with pytest.raises(TypeError, match=r"np\.asarray"):
        pickle.dumps(kept)


@pytest.mark.parametrize("jit", [True, False])
def test_kept_results_share_memory_with_nothing(jit):
    def f(x):
        y = x + 1
        return x, y, y, y.reshape(3, 2), af.constant(X), af.recover(y, x), x.shape[0]

    f = af.function(f, device="stream:0", jit=jit, keep_on_device=True)
    argument = f(X)[0]
    arrays = [np.from_dlpack(each) for each in (argument, *f(argument), *f(argument))]
    assert not [1 for at, a in enumerate(arrays) for b in arrays[:at] if np.shares_memory(a, b)]


def test_dlpack_shares_a_result_and_keeps_it_alive():
    kept = af.function(lambda x: x + 1, device="stream:0", keep_on_device=True)(X)
    shared = np.from_dlpack(kept)
    shared[0, 0] = 7
    assert np.asarray(kept)[0, 0] == 7
    del kept
    np.testing.assert_array_equal(shared[1], X[1] + 1)


def test_a_host_array_comes_in_by_dlpack_without_a_copy():
    @af.op(returns=af.Spec([], "bool"))
    def is_shared(x):
        return np.shares_memory(x, X)

    assert af.function(lambda x: is_shared(x))(OnlyDLPack(X))


def test_an_array_that_dlpack_cannot_describe_is_still_an_argument():
    assert af.function(lambda x: x == "a", jit=False)(pyarrow.array(["a", "b"])).tolist() == [True, False]


async def test_results_are_kept_by_acall_and_start_says_that_it_cannot(device):
    f = af.function(lambda x: x + 1, device=device, keep_on_device=True)
    assert (await f.acall(X)).device == device
    with pytest.raises(af.Error, match=r"use acall\(\)"):
        async with f.start(X):
            pass


@pytest.mark.gpu
def test_cupy_and_a_function_share_arrays():
    import cupy

    x = cupy.asarray(X)
    f = af.function(lambda x: x + 1, device="cuda:0", keep_on_device=True)
    with af.profile() as profile:
        kept = f(x)
    assert "load" not in profile.summary()
    first, second = cupy.from_dlpack(kept), cupy.from_dlpack(kept)
    assert first.data.ptr == second.data.ptr
    np.testing.assert_array_equal(first.get(), X + 1)
    np.testing.assert_array_equal(f(x.T), X.T + 1)
