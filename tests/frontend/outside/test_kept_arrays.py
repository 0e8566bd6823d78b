"""An object that holds an array's memory never silently misses a write to it."""

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.linalg
import scipy.sparse
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_array

import asyncflow as af

X = np.arange(3.0) + 2
PACKAGES = {
    "np": np,
    "pa": pa,
    "pd": pd,
    "scipy": scipy,
    "check_array": check_array,
    "KernelRidge": KernelRidge,
    "Scaler": StandardScaler,
}
TRACED_WRITES = ["v[:] = x", "v[1:][0] = x[0]", "if x[0] > 0: v[:] = 7", "for _ in range(int(x[0])): v += 1"]
KEEPERS = {
    "pd.Series(v, copy=False)": "k.sum()",
    "pd.Series(v[1:], copy=False).to_numpy()": "k.sum()",
    "pd.DataFrame({'a': v}, copy=False)": "k['a'].sum()",
    "pa.array(v)": "sum(k.to_pylist())",
    "scipy.sparse.csr_matrix((v, np.arange(3), np.arange(4)))": "k.sum()",
    "KernelRidge().fit(v[:, None], np.ones(3))": "k.predict(np.ones((1, 1))).sum()",
    "np.ma.array(v)": "k.sum()",
    "v.view(np.recarray)": "k[1]",
    "v.data": "k[1]",
    "np.ctypeslib.as_ctypes(v)": "k[1]",
    "np.nditer(v)": "sum(map(float, k))",
    "np.poly1d(v)": "k(2.0)",
}


@pytest.fixture
def function_of(tmp_path):
    def define(*lines):
        source, scope = tmp_path / "own.py", dict(PACKAGES)
        source.write_text("\n    ".join(["def f(x):", "v = np.ones(3)", *lines]))
        exec(compile(source.read_text(), source, "exec"), scope)
        return scope["f"]

    return define


def assert_as_in_python(f):
    compiled = af.function(f, jit=False)
    for x in X, -X:
        np.testing.assert_array_equal(compiled(x), f(x))


@pytest.mark.parametrize("made", KEEPERS)
def test_a_traced_write_is_refused_and_a_copy_mends_it(function_of, made):
    ending = "v[:] = x", f"return v + {KEEPERS[made]}"
    with pytest.raises(af.TraceError, match=r"own\.py:4: an object made at .*own\.py:3 still holds"):
        af.function(function_of(f"k = {made}", *ending), jit=False)(X)
    assert_as_in_python(function_of("w = v; v = w.copy()", f"k = {made}", "v = w", *ending))


@pytest.mark.parametrize("write", TRACED_WRITES)
def test_each_kind_of_traced_write_is_refused(function_of, write):
    f = function_of("k = pd.Series(v, copy=False)", write, "return v + k.sum()")
    with pytest.raises(af.TraceError, match="still holds this array"):
        af.function(f, jit=False)(X)


@pytest.mark.parametrize("made", KEEPERS)
def test_a_write_of_known_values_is_seen(function_of, made):
    assert_as_in_python(function_of(f"k = {made}", "v[:] = 7", f"return x + {KEEPERS[made]}"))


@pytest.mark.parametrize("write", TRACED_WRITES)
@pytest.mark.parametrize(
    "made",
    [
        "pd.Series(v, copy=False).sum()",
        "scipy.linalg.norm(v)",
        "scipy.sparse.csr_matrix((v, np.arange(3), np.arange(4))).toarray()",
        "Scaler().fit_transform(v[:, None])",
        "check_array(v, ensure_2d=False)",
        "check_array(v[1:, None])",
        "np.frombuffer(v)",
    ],
)
def test_a_call_that_keeps_nothing_or_gives_a_view_leaves_the_array_free(function_of, made, write):
    assert_as_in_python(function_of(f"k = {made}", write, "return v + np.sum(k)"))


def test_a_write_in_the_branch_that_made_the_object_is_refused(function_of):
    branch = "if x[0] > 0: k = pd.Series(v, copy=False); v[0] = 5; total = float(k.sum()); del k"
    with pytest.raises(af.TraceError, match="still holds this array"):
        af.function(function_of("total = 0.0", branch, "return x + total"), jit=False)(X)


@pytest.mark.parametrize(
    ("made", "taken"),
    [
        ("np.ma.array([1.0, 2, 3])", "np.asarray({})"),
        ("pd.Series([1.0, 2, 3])", "np.asarray({}.array)"),
        ("bytearray(24)", "np.frombuffer({})"),
        ("scipy.sparse.eye(1, 3).toarray()", "np.reshape({}, -1)"),
    ],
)
def test_an_array_taken_from_an_object_can_be_written_only_once_that_is_gone(function_of, made, taken):
    f = function_of(f"k = {made}", f"v = {taken.format('k')}", "v[:] = x", "return v + np.sum(k)")
    with pytest.raises(af.TraceError, match=r"own\.py:5: this array shares memory with .*own\.py:4"):
        af.function(f, jit=False)(X)
    assert_as_in_python(function_of(f"v = {taken.format(made)}", "part = v[1:]", "v += x", "return part"))


@pytest.mark.parametrize(
    "change",
    ["k.loc[0, 'a'] = 5", "k['b'] = 5.0", "k.loc[1, 'name'] = 'w'", "k.columns = ['b', 'c']", "s[0] = 5"],
)
def test_a_traced_branch_may_read_a_table_but_not_change_it(function_of, change):
    made = "k = pd.DataFrame({'a': [1.0, 2], 'name': ['u', 'v']})", "s = pd.Series(v, copy=False)"
    with pytest.raises(af.TraceError, match=r"changes a (DataFrame|Series)"):
        af.function(function_of(*made, f"if x[0] > 0: {change}", "return x + v + k.size"), jit=False)(X)
    read = "if x[0] > 0: x = x + k['a'].sum() + len(k.loc[1, 'name']) + k.values.size + s[0]"
    assert_as_in_python(function_of(*made, read, "return x"))


def test_a_loop_may_write_to_the_array_that_it_enumerates(function_of):
    loop = "for (i,), each in np.ndenumerate(v): v[(i + 1) % 3] = each * x[i]"
    assert_as_in_python(function_of(loop, "return v"))


@pytest.mark.parametrize(
    "dtype", ["?", ">f8", "U3", "T", "O", "M8[ns]", "i1,f8", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
)
def test_a_package_gets_the_dtype_and_strides_of_an_array(dtype):
    def f(x):
        own = np.zeros((3, 4), dtype)[::-1, ::2]
        seen = np.ma.array(own)
        return x * (seen.dtype == np.dtype(dtype)) + np.array([*seen.strides, seen.size])

    assert_as_in_python(f)
